"""Breaks and recompiles inside installed packages. Each row of the table of known ones is applied."""

import importlib.util
import re

import pytest
import torch

import jointscope as js
from jointscope.analysis.findings.libraries import KNOWN

LIBRARY = """
import functools

def filtered(fn):
    @functools.wraps(fn)
    def wrapper(x, **options):
        for _ in range(1):
            x = fn(x, **{name: value for name, value in options.items() if value})
        return x
    return wrapper

@filtered
def normalize(x, scale=1):
    return x / x.sum().item()
"""


def test_a_break_in_a_package_is_one_finding_at_the_calling_line(tmp_path):
    file = tmp_path / "site-packages" / "norms" / "core.py"
    file.parent.mkdir(parents=True)
    file.write_text(LIBRARY)
    spec = importlib.util.spec_from_file_location("norms_core", file)
    spec.loader.exec_module(norms := importlib.util.module_from_spec(spec))

    def step(x):
        return norms.normalize(x.sin(), scale=2).cos()

    run = js.capture(step, (torch.ones(3),), backend="eager")
    (found,) = run.findings
    assert (found.source.text[:22], found.inside.text) == (
        "return norms.normalize",
        "return x / x.sum().item()",
    )
    assert "code of norms" in found.message
    assert all("inside core.py:14" in each for each in (str(found), run._repr_html_()))
    run.assert_clean(ignore=re.search(r'ignore=\["(.*)"', found.fix)[1])
    assert "capture_scalar_outputs = True" in found.fix
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert js.capture(step, (torch.ones(3),), backend="eager").findings == ()
    assert "call this part of norms outside" in found.fix
    with js.watch() as mended:
        before, after = (torch.compile(each, backend="eager") for each in (torch.sin, torch.cos))
        after(norms.normalize(before(torch.ones(3)), scale=2))
    assert mended.regions
    assert "graph-break" not in {each.code for each in mended.findings}


IDS = torch.arange(1, 9).view(2, 4)


def causal_lm(name="Llama", layers=1, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_key_value_heads": 2}
    config = getattr(transformers, f"{name}Config")(
        num_hidden_layers=layers, num_attention_heads=2, pad_token_id=0, **sizes, **options
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def call(model, blocks=None, **options):
    for each in blocks or [model]:
        each.compile(backend="eager")
    model(input_ids=IDS, labels=IDS, **options)


def cache(way):
    model = causal_lm(layers=2)
    model.config.use_cache = way != "config"
    call(model, model.model.layers, **{"use_cache": False} if way == "argument" else {})


def frozen_embeddings(way):
    model = causal_lm(layers=2, use_cache=False)
    model.model.embed_tokens.requires_grad_(False)
    if way:
        model.enable_input_require_grads()
    call(model, model.model.layers)


def checkpointed(use_cache=False):
    model = causal_lm(use_cache=use_cache)
    model.gradient_checkpointing_enable()
    return model


def cache_warning(way):
    call(checkpointed(use_cache=not way))


def loss_type(way):
    model = causal_lm("GPT2")
    if way:
        model.loss_type = "ForCausalLM"
    call(model)


def lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))


def input_hook(way):
    model = lora(causal_lm(use_cache=False))
    model.gradient_checkpointing_enable()
    if way:
        model.disable_input_require_grads()
    call(model)


def hub_kernels(way):
    pytest.importorskip("kernels")
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=bool(way)):
        call(checkpointed())


def rope(way):
    kind = {"rope_type": "default"} if way == "default" else {"rope_type": "dynamic", "factor": 2.0}
    model = causal_lm(rope_parameters={"rope_theta": 1e4, **kind})
    call(model, model.model.layers if way == "blocks" else None)


def experts(way):
    model = causal_lm("Mixtral", num_local_experts=2, experts_implementation="eager")
    if way:
        model.set_experts_implementation(way)
    call(model.bfloat16() if way == "grouped_mm" else model)


def layerdrop(way):
    model = causal_lm("OPT", ffn_dim=16, layerdrop=0.0 if way == "zero" else 1e-9)
    call(model, model.model.decoder.layers if way == "blocks" else None)


def adapters(way):
    model = lora(causal_lm()).eval()
    model.set_adapter("default")
    call(model, **{} if way else {"adapter_names": ["default", "__base__"]})


def logging(way):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            loss = self.net(input_ids=batch, labels=batch).loss
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    module = Module()
    module.net = causal_lm()
    if way:
        module.net.compile(backend="eager")
    trainer = lightning.Trainer(accelerator="cpu", max_steps=2, logger=False, enable_checkpointing=False)
    trainer.fit(module if way else torch.compile(module, backend="eager"), iter([IDS, IDS]))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("program", "words", "ways"),
    [
        (cache, "layer_idx", "argument config"),
        (frozen_embeddings, "enable_input_require_grads", "fix"),
        (cache_warning, "use_cache does not go", "fix"),
        (loss_type, "loss_type", "fix"),
        (input_hook, "disable_input_require_grads", "fix"),
        (hub_kernels, "Hub kernels", "fix"),
        (rope, "RoPE", "default blocks"),
        (experts, "set_experts_implementation", "grouped_mm batched_mm"),
        (layerdrop, "LayerDrop", "zero blocks"),
        (adapters, "set_adapter", "fix"),
        (logging, "self.log", "fix"),
    ],
)
def test_a_librarys_setting_ends_its_finding(program, words, ways):
    with js.watch() as run:
        program(None)
    found = [each for each in run.findings if words in each.message + each.fix]
    assert {each.source.file for each in found} == {__file__}
    assert all(bool(each.inside) != (program is frozen_embeddings) for each in found)
    assert all(each.fix in {row.fix for row in KNOWN} for each in run.findings if each not in found)
    for way in ways.split():
        torch.compiler.reset()
        with js.watch() as mended:
            program(way)
        assert mended.regions
        others = {each.fix for each in run.findings if each not in found}
        assert [str(each) for each in mended.findings if each.fix not in others] == [], way
