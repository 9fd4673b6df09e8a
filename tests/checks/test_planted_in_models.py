"""Faults planted at random ops of real models. js.check has to name their lines, and stay quiet otherwise."""

import random
import re
from contextlib import nullcontext

import pytest
import torch
import torchvision
import transformers

import jointscope as js
from programs.real_models import gpt2, llama

aten = torch.ops.aten


def resnet18():
    return torchvision.models.resnet18(num_classes=10), (torch.randn(2, 3, 64, 64),), {}


def t5():
    config = transformers.T5Config(vocab_size=256, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    config.decoder_start_token_id, config.use_cache = 0, False
    tokens = torch.randint(1, 256, (2, 12))
    return transformers.T5ForConditionalGeneration(config), (tokens,), {"labels": tokens}


def vit():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "image_size": 32, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=4, num_labels=5, **sizes)
    labels = torch.tensor([0, 3])
    return transformers.ViTForImageClassification(config), (torch.randn(2, 3, 32, 32),), {"labels": labels}


MODELS = {
    "gpt2": lambda: gpt2("cpu", layers=2, width=64, batch=2, length=12),
    "llama": lambda: llama("cpu", layers=2, width=64, batch=2, length=12),
    "resnet18": resnet18,
}
# A wrong factor, a wrong sign, and half of the elements lost.
FAULTS = [(aten.mul.Tensor, 1.5), (aten.mul.Tensor, -1.0), (aten.clamp_min.default, 0.0)]


def line_of(node):
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    others = (each for each in reversed(frames) if not each[0].startswith(f"{torch.__path__[0]}/"))
    return next(((file, int(line)) for file, line in others), None)


class Plant:
    """Spoils the result of one random op, the same one in each compile. `line` is that op's."""

    def __init__(self, seed, phase):
        self.seed, self.phase, self.line = seed, phase, None

    def in_stage(self, stage):
        """A backend, and the setting to use it under."""
        if stage == "joint":
            return "aot_eager", torch._functorch.config.patch(joint_custom_pass=self.joint_pass)
        if stage == "inductor":
            return "inductor", torch._inductor.config.patch(post_grad_custom_post_pass=self.post_grad_pass)
        return self.backend, nullcontext()

    def in_aten_graph(self, graph):
        def is_in_phase(node):
            return node.meta.get("partitioner_tag") == f"is_{self.phase}" and not node.meta.get(
                "is_gradient_acc"
            )

        self._spoil(
            graph, "val", is_in_phase, lambda node, op, number: graph.call_function(op, (node, number))
        )

    def joint_pass(self, module, inputs):
        self.in_aten_graph(module.graph)
        return module

    def post_grad_pass(self, graph):
        if any("tangents" in node.name for node in graph.nodes) == (self.phase == "backward"):
            self.in_aten_graph(graph)

    def backend(self, module, inputs):
        def spoil(node, op, number):
            if self.phase == "forward":
                return module.graph.call_function(op, (node, number))
            detached = module.graph.call_function(torch.detach, (node,))
            # The same value, with `number` times the gradient.
            return module.graph.call_function(torch.lerp, (detached, node, number))

        self._spoil(
            module.graph, "example_value", lambda node: node.meta["example_value"].requires_grad, spoil
        )
        module.recompile()
        return module

    def _spoil(self, graph, key, suits, make):
        nodes = [
            node
            for node in graph.nodes
            if node.op.startswith("call") and node.users and line_of(node)
            if torch.is_tensor(node.meta.get(key)) and node.meta[key].is_floating_point() and suits(node)
        ]
        if nodes:
            chance = random.Random(self.seed)
            node = chance.choice(nodes)
            users = set(node.users)
            with graph.inserting_before(node.next):
                spoiled = make(node, *chance.choice(FAULTS))
            # Some passes copy the metadata of the node that they replace, and some do not.
            kept = node.meta if chance.random() < 0.5 else node.meta.keys() & {key, "partitioner_tag"}
            spoiled.meta.update({name: node.meta[name] for name in kept})
            node.replace_all_uses_with(spoiled, lambda user: user in users)
            self.line = line_of(node)


def outcome(seed, name, phase, stage):
    """Whether check named the line, and whether it was sure."""
    for attempt in range(10):
        torch.manual_seed(seed)
        plant = Plant(100 * seed + attempt, phase)
        backend, setting = plant.in_stage(stage)
        with setting:
            run = js.check(*MODELS[name](), backend=backend)
        assert not [gap for gap in run.unchecked if "raised" in gap]
        if any("other random numbers than eager" in gap for gap in run.unchecked):
            return False, False
        # Some faults change nothing, such as a lost negative half after a ReLU.
        for found in (each for each in run.findings if each.code == "gradient-mismatch"):
            is_right = (found.source.file, found.source.line) == plant.line
            is_sure = "The first op that differs is " in found.message
            print(
                seed, attempt, name, phase, stage, plant.line, is_right, is_sure, found, sep="|", flush=True
            )
            return is_right, is_sure
    raise AssertionError("Ten faults in a row went unnoticed.")


STAGES = dict(enumerate(["joint", "backend", "joint", "backend", "joint"] * 6))
STAGES |= dict.fromkeys([4, 9, 29], "inductor")  # one for each model, since each takes minutes
CASES = [(at, list(MODELS)[at % 3], ("forward", "backward")[at % 2], stage) for at, stage in STAGES.items()]


@pytest.mark.parametrize("case", [CASES[16]], ids=str)
def test_a_planted_fault_is_named(case):
    assert outcome(*case) == (True, True)


@pytest.mark.full
def test_thirty_planted_faults():
    outcomes = [outcome(*case) for case in CASES]
    print(f"named {sum(right for right, _ in outcomes)}, and surely {outcomes.count((True, True))}")
    assert (False, True) not in outcomes
    assert sum(is_right for is_right, _ in outcomes) >= 27


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("build", [*MODELS.values(), t5, vit], ids=[*MODELS, "t5", "vit"])
def test_a_model_without_a_fault_raises_no_alarm(build, dtype, device):
    model, args, kwargs = build()
    args = tuple(each.to(device, dtype if each.is_floating_point() else each.dtype) for each in args)
    run = js.check(model.to(device, dtype), args, {name: each.to(device) for name, each in kwargs.items()})
    print(*run.unchecked, sep="\n")
    assert [each for each in run.findings if each.severity == "error"] == []
    assert not [gap for gap in run.unchecked if "not compared" in gap]
