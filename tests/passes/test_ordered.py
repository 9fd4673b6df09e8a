import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import default_partition
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

import jointscope as js
from options import share
from programs.partition import random_program, results, selective
from programs.real_models import gpt2
from programs.small import Net, leaf, ops, probe_saved_bytes

aten = torch.ops.aten


@pytest.fixture
def eagers_random_numbers():
    with torch._inductor.config.patch(fallback_random=True):
        yield


def ordered(fn, *args, backend="aot_eager", **options):
    run = js.capture(js.compile(fn, backend=backend, partition="ordered", fullgraph=True, **options), args)
    run.assert_clean()
    return run.regions[0]


def op_names(graph):
    return [node.op.split(".")[1] for node in ops(graph) if node.op.startswith("aten.")]


def agrees_with_eager(seed, backend, device="cpu"):
    program, text = random_program(seed)
    is_dynamic = seed % 4 == 0
    compiled = js.compile(program, backend=backend, partition="ordered", dynamic=is_dynamic, fullgraph=True)
    for rows in (5, 7) if is_dynamic else (5,):
        got, expected = results(compiled, rows, device), results(program, rows, device)
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4, msg=lambda said: f"{text}\n{said}")


@pytest.mark.parametrize("seed", share(range(200), 12))
def test_random_programs_give_eagers_gradients(seed):
    agrees_with_eager(seed, "aot_eager")


@pytest.mark.usefixtures("eagers_random_numbers")
@pytest.mark.parametrize(
    ("seed", "device"),
    share([(seed, "cpu") for seed in range(4)], 1)
    + [pytest.param(seed, "cuda", marks=pytest.mark.gpu) for seed in range(16)],
)
def test_a_sample_of_them_does_under_inductor(seed, device):
    agrees_with_eager(seed, "inductor", device)


@pytest.mark.usefixtures("eagers_random_numbers")
@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cuda", "aot_eager", marks=pytest.mark.gpu),
        pytest.param("cuda", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_gpt2_with_checkpoints_and_dropout_gets_eagers_gradients(device, backend):
    model, args, kwargs = gpt2(device, layers=2, width=64, batch=2, length=16)
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def gradients(step):
        torch.manual_seed(1)
        return torch.autograd.grad(step(*args, **kwargs).loss, list(model.parameters()))

    with js.watch() as run:
        got = gradients(js.compile(model, backend=backend, partition="ordered"))
    torch.testing.assert_close(got, gradients(model), rtol=1e-3, atol=1e-5)
    in_blocks = [
        each for each in run.regions[0].saved if each.kind == "activation" and ".mlp" in (each.module or "")
    ]
    assert run.regions[0].recomputed
    assert all(each.dtype == "uint8" for each in in_blocks)  # random states


def test_in_place_ops_keep_their_graph_and_order_without_functionalisation():
    class Mutating(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            y = x.cos()
            y.mul_(2)
            ctx.save_for_backward(y, count)
            return y.clone()

        @staticmethod
        def backward(ctx, gradient):
            y, count = ctx.saved_tensors
            count.add_(1)  # nothing in the graph reads it afterwards
            slope = y.sigmoid()
            before = slope * 3
            slope.sub_(1)
            return gradient * slope * before, None

    def fn(x, count):
        return Mutating.apply(x, count).sin_().clone()

    graphs = []

    def keep(module, inputs):
        graphs.append([node.target for node in module.graph.nodes if "_." in str(node.target)])
        return boxed_nop(module, inputs)

    backend = aot_autograd(
        fw_compiler=keep, partition_fn=js.ordered_partition, disable_functionalization=True
    )
    x, count = leaf(4), torch.zeros(())
    output = torch.compile(fn, backend=backend, fullgraph=True)(x, count)
    assert count == 0
    got = torch.autograd.grad(output.sum(), x)
    assert count == 1
    torch.testing.assert_close(got, torch.autograd.grad(fn(x, count).sum(), x))
    assert graphs == [[aten.mul_.Tensor, aten.sin_.default], [aten.add_.Tensor, aten.sub_.Tensor]]


def test_an_op_stays_in_its_phase_where_min_cut_moves_it():
    def fn(x, w):
        return (x @ w).cos().cos().cos()

    ours, torchs = (
        ordered(fn, leaf(4, 4), leaf(4, 4)),
        js.capture(fn, (leaf(4, 4), leaf(4, 4)), backend="aot_eager"),
    )
    assert "cos" in op_names(torchs.regions[0].backward)
    for phase in ("forward", "backward"):
        tagged = [node.name for node in ops(ours.joint) if node.phase == phase]
        assert [node.name for node in ops(getattr(ours, phase))] == tagged


def test_it_saves_as_much_as_eager_does():
    model, x = Net(), torch.randn(16, 8)
    assert ordered(model, x).activation_bytes == probe_saved_bytes(lambda: model(x), [x, *model.parameters()])


def test_only_sizes_are_saved_where_only_sizes_are_read():
    class Flat(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sum()

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return torch.ones_like(x) * gradient * x.shape[0]

    def fn(x):
        return Flat.apply(torch.cat([x, x]) + 1)

    assert ordered(fn, leaf(5, 3), dynamic=True).saved == ()
    compiled = js.compile(fn, backend="aot_eager", partition="ordered", dynamic=True)
    for x in (leaf(5, 3), leaf(6, 4)):
        torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(fn(x), x))


def test_of_a_tuple_only_the_members_that_backward_reads_are_saved():
    region = ordered(lambda x: x.sort(1).values + 1, leaf(4, 6))
    assert [(each.dtype, each.shape) for each in region.saved] == [("int64", (4, 6))]


def test_a_checkpoint_saves_its_inputs_and_recomputes_just_before_use():
    def block(x, w):
        return (x @ w).sin().exp()

    def fn(x, w):
        for _ in range(3):
            x = checkpoint(block, x, w, use_reentrant=False)
        return x.sum()

    region = ordered(fn, leaf(4, 4), leaf(4, 4))
    assert [each.node for each in region.saved if each.kind == "activation"] == ["exp", "exp_1"]
    order = [node.name for node in ops(region.backward) if node.name.startswith(("sin", "cos"))]
    assert order[:2] == ["sin_2", "cos"]
    again = [
        node.name
        for node in ops(region.backward)
        if node.name in ("mm", "mm_1", "mm_2", "cos", "cos_1", "cos_2")
    ]
    assert again == ["mm_2", "cos", "mm_1", "cos_1", "mm", "cos_2"]


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE])
def test_a_selective_checkpoint_saves_what_its_policy_names(policy):
    contexts = selective(policy, [aten.mm.default])

    def fn(x, w):
        return checkpoint(lambda x: (x.cos() @ w).sin().sin(), x, use_reentrant=False, context_fn=contexts)

    region = ordered(fn, leaf(4, 4), leaf(4, 4))
    assert [each.node for each in region.saved if each.kind == "activation"] == ["mm"]
    assert {each.node for each in region.recomputed} == {"cos", "sin"}


def test_inductors_own_random_numbers_are_drawn_again(device):
    def fn(x):
        return checkpoint(lambda x: F.dropout(x * x, 0.5), x, use_reentrant=False)

    x = leaf(64, device=device)
    output = js.compile(fn, partition="ordered")(x)
    assert 0 < output.count_nonzero() < 64
    torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0], 2 * output / x)


def test_an_input_that_forward_changes_is_recomputed_from_its_old_value(backend):
    def fn(x, scale):
        y = checkpoint(lambda x: (x + scale).sin(), x, use_reentrant=False)
        scale.add_(1)
        return y

    x, scale = leaf(4), torch.full((4,), 2.0)
    js.compile(fn, backend=backend, partition="ordered")(x, scale).sum().backward()
    torch.testing.assert_close((x.grad, scale), ((x + 2).cos(), torch.full((4,), 3.0)))


def test_a_checkpoint_around_an_in_place_op_is_refused_with_its_line():
    def fn(x):
        return checkpoint(lambda x: x.cos().mul_(2).sin(), x, use_reentrant=False)

    backend = aot_autograd(
        fw_compiler=boxed_nop, partition_fn=js.ordered_partition, disable_functionalization=True
    )
    with pytest.raises(
        Exception, match=r"aten.mul_.Tensor at test_ordered.py:\d+ has a side effect.*Move it out"
    ):
        torch.compile(fn, backend=backend)(leaf(4))


def test_the_result_of_an_op_with_an_effect_is_saved(backend):
    calls = []

    @torch.library.custom_op(f"jointscope_tests::noted_{backend}", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + 1

    noted.register_fake(torch.empty_like)
    noted.register_effect(torch._library.effects.EffectType.ORDERED)

    def fn(x, y):
        return x * noted(y)

    x, y = leaf(4), torch.randn(4)
    js.compile(fn, backend=backend, partition="ordered", fullgraph=True)(x, y).sum().backward()
    torch.testing.assert_close(x.grad, y + 1)
    assert len(calls) == 1


def test_the_users_function_cuts_the_graph_and_no_other_compile_gets_its_cut(backend):
    def fn(x):
        return x.cos().cos().cos()

    seen = []

    def mine(joint, inputs, *, num_fwd_outputs, **rest):
        seen.append(num_fwd_outputs)
        return default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **rest)

    x = leaf(4)
    steps = [js.compile(fn, backend=backend, partition=each) for each in ("min-cut", mine, "min-cut")]
    sizes = [
        probe_saved_bytes(lambda step=step: step(x), [x])
        for step in (*steps, torch.compile(fn, backend=backend))
    ]
    assert (sizes, seen) == ([0, 32, 0, 0], [1])


def test_a_bad_partition_says_what_is_wrong():
    with pytest.raises(ValueError, match='partition must be "min-cut", "ordered" or a function'):
        js.compile(torch.sin, partition="mincut")
    with pytest.raises(Exception, match=r"returned None\. Return two fx\.GraphModules"):
        js.compile(lambda x: x.sin(), backend="aot_eager", partition=lambda *args, **kwargs: None)(leaf(2))


def test_inductors_cache_of_graphs_stays_in_use():
    hits = []
    for _ in range(2):
        torch.compiler.reset()
        js.compile(torch.sin, partition="ordered")(leaf(4))
        hits.append(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
    assert hits[1] == hits[0] + 1
