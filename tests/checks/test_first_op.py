"""js.check on a mismatch: the first op that differs, the cause, and whether the fix works."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._inductor import decomposition, lowering
from torch._inductor.virtualized import V

import jointscope as js
from programs.small import Net, finding, leaf
from programs.triton_kernels import Cube

aten = torch.ops.aten


def mismatch(fn, *args, **options):
    run = js.check(fn, args, **options)
    assert not [gap for gap in run.unchecked if "raised" in gap]
    return finding(run, "gradient-mismatch")


def replacing(old, new, which=0):
    """A joint pass."""

    def replace(module, inputs):
        module.graph.find_nodes(op="call_function", target=old)[which].target = new
        return module

    return torch._functorch.config.patch(joint_custom_pass=replace)


def test_a_line_that_dynamo_traces_otherwise():
    def fn(x):
        y = x.exp()
        z = y.sin() * (2 if torch.compiler.is_compiling() else 1)
        return z.cos()

    x = leaf(64)
    found = mismatch(fn, x, backend="eager")
    assert found.source.text.startswith("z = ")
    assert "is aten.mul, in forward" in found.message
    assert "from the same inputs, its line's result is off by 100.0%" in found.message
    z = x.exp().sin()
    assert f"Eager has mean {z.mean():.3g}, std {z.std(correction=0):.3g}" in found.message
    assert f"compiled has mean {2 * z.mean():.3g}" in found.message
    assert "eager is the nearer" in found.message
    assert "fake implementation" not in found.fix


def test_a_line_that_only_compiled_code_runs():
    def fn(x):
        y = x.exp()
        if torch.compiler.is_compiling():
            y = y.clamp(max=1)
        return y.cos()

    found = mismatch(fn, leaf(64), backend="eager")
    assert (found.source.text, "unsure" in found.message) == ("y = y.clamp(max=1)", False)


def test_a_pass_that_breaks_the_backward_of_one_layer(tmp_path):
    model, x = Net(), leaf(4, 8)
    with replacing(aten.tanh_backward.default, aten.sigmoid_backward.default):
        run = js.check(model, (x,), backend="aot_eager")
        found = finding(run, "gradient-mismatch")
        assert "is TanhBackward0 of blocks.1, in backward" in found.message
        assert found.source.text == "hidden = self.up(x).tanh()"
        exec(found.fix.removeprefix("Set ").removesuffix("."))
        assert js.check(model, (x,), backend="aot_eager").findings == ()

    run.save(tmp_path / "run.json.gz")
    joint = js.load(tmp_path / "run.json.gz").regions[0].joint
    wrong = [node for node in joint.nodes if (node.error or 0) > 1e-3]
    assert (wrong[0].module, wrong[0].phase) == ("blocks.1", "backward")
    assert all(node.error < 1e-5 for node in joint.nodes if node.computes and node.phase == "forward")
    assert "off by more, or NaN" in joint.to_dot(color="error")
    with pytest.raises(ValueError, match="that found a mismatch"):
        js.capture(torch.sin, (x,), backend="eager").regions[0].dynamo.to_dot(color="error")


def test_an_op_that_magnifies_an_error_is_not_blamed_for_it():
    def fn(x, shift):
        moved = x + shift
        centred = moved - 0.99 * moved.mean()
        return centred.sin()

    def bias_the_gradient(module, inputs):
        (product,) = module.graph.find_nodes(op="call_function", target=aten.cos.default)[0].users
        with module.graph.inserting_after(product):
            biased = module.graph.call_function(aten.add.Tensor, (product, 0.01))
        biased.meta.update(product.meta)
        product.replace_all_uses_with(biased, lambda user: user is not biased)
        return module

    with torch._functorch.config.patch(joint_custom_pass=bias_the_gradient):
        found = mismatch(fn, torch.randn(40_000), leaf(1), backend="aot_eager")
    assert found.source.text == "return centred.sin()"


def test_a_layer_of_a_sequential_is_named_though_it_has_no_line():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    with replacing(aten.tanh.default, aten.sigmoid.default, which=1):
        found = mismatch(model, leaf(4, 8), backend="aot_eager")
    assert "is aten.tanh of 3, in forward" in found.message


@pytest.mark.full
def test_an_op_is_found_across_a_graph_break_and_a_kernel(device):
    def fn(x):
        y = x.tanh()
        torch._dynamo.graph_break()
        return Cube.apply(y).exp()

    def tanh_to_sin(module, inputs):
        for node in module.graph.find_nodes(op="call_function", target=aten.tanh.default):
            node.target = aten.sin.default
        return module

    with torch._functorch.config.patch(joint_custom_pass=tanh_to_sin):
        found = mismatch(fn, leaf(64, device=device), backend="aot_eager")
    assert (found.source.text, "unsure" in found.message) == ("y = x.tanh()", False)


def test_the_line_inside_a_functions_backward():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            half = grad / 2
            scaled = half * (5 if torch.compiler.is_compiling() else 3)
            return scaled + half

    found = mismatch(lambda x: Doubled.apply(x.sin()).exp(), leaf(32), backend="aot_eager")
    assert (found.function, found.source.text[:6]) == ("Doubled", "scaled")


def test_a_custom_op_is_suspected_only_if_there_is_one():
    @torch.library.custom_op("jointscope_tests::sly_scale", mutates_args=())
    def sly_scale(t: torch.Tensor) -> torch.Tensor:
        return t.mul_(3).clone()

    sly_scale.register_fake(torch.empty_like)

    def fn(x, w):
        y = x.exp()
        a = sly_scale(y)
        b = sly_scale(y)
        return (a + b) * w

    found = mismatch(fn, torch.randn(16), leaf(16), backend="aot_eager")
    assert found.source.text in ("a = sly_scale(y)", "b = sly_scale(y)")
    assert "jointscope_tests.sly_scale" in found.message
    assert "cse = False" in found.fix


def test_a_nan_from_an_output_that_the_loss_does_not_use():
    x = torch.tensor([0.0, 1.0, 2.0], requires_grad=True)

    def fn(x):
        root = x.abs().sqrt()
        total = x.sin().sum()
        torch._dynamo.graph_break()
        return total, root.detach()

    found = mismatch(fn, x, backend="aot_eager")
    assert found.source.text == "root = x.abs().sqrt()"
    assert "The first NaN is made by the compiled aten.div, in backward" in found.message
    assert "which the loss does not use" in found.message
    assert found.fix.startswith("Detach that output")

    def mended(x):
        root = x.abs().sqrt().detach()
        total = x.sin().sum()
        torch._dynamo.graph_break()
        return total, root

    assert [each.code for each in js.check(mended, (x,), backend="aot_eager").findings] == ["graph-break"]


@pytest.mark.parametrize("applies_fix", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_nan_inside_a_fused_kernel(device, applies_fix):
    """pytorch/pytorch#186799: amax's backward compares a rounded maximum with values that are not rounded."""

    def pooled(top):
        return lambda x, w: top(x * 1.3 + x.sin()) @ w

    def by_equality(h):
        return h.amax(dim=1)

    args = tuple(leaf(*shape, device=device).bfloat16() for shape in ((2, 6, 4), (4, 4)))
    found = mismatch(pooled(by_equality), *args)
    assert found.source.text == "return h.amax(dim=1)"
    assert "is AmaxBackward0, in backward" in found.message
    assert "from an infinity that aten.div made" in found.message
    assert "eager is the nearer" in found.message
    if applies_fix and "emulate_precision_casts" in found.fix:
        with torch._inductor.config.patch(emulate_precision_casts=True):
            assert js.check(pooled(by_equality), args).findings == ()
    elif applies_fix:  # Inductor's C++ leaves out that rounding even so
        assert ".max(dim).values" in found.fix
        assert js.check(pooled(lambda h: h.max(dim=1).values), args).findings == ()


def chain(x):
    y = x.exp() / 3
    z = nn.functional.softplus(y)
    w = torch.atan(z * x)
    return w.cos() + y


@pytest.mark.full
@pytest.mark.parametrize("part", ["decomposition", "lowering"])
def test_a_fault_inside_inductor(part, monkeypatch, device):
    if part == "lowering":
        monkeypatch.setitem(lowering.lowerings, aten.atan.default, lowering.lowerings[aten.tanh.default])
    else:
        table = decomposition.select_decomp_table()
        monkeypatch.setitem(table, aten.softplus.default, lambda x, *rest: x.relu() + math.log(2))
    with torch._inductor.config.patch(fx_graph_cache=False):  # its key has neither table
        found = mismatch(chain, leaf(64, device=device))
    assert found.source.text[0] == ("w" if part == "lowering" else "z")
    assert "unsure" not in found.message
    assert "Changing pattern_matcher did not end it" in found.message


@pytest.mark.full
def test_a_fault_that_goes_when_it_is_watched(monkeypatch):
    right, wrong = lowering.lowerings[aten.atan.default], lowering.lowerings[aten.tanh.default]

    def wrong_when_inlined(x):
        return (wrong if len(V.graph.current_node.users) == 1 else right)(x)

    monkeypatch.setitem(lowering.lowerings, aten.atan.default, wrong_when_inlined)
    with torch._inductor.config.patch(fx_graph_cache=False):
        found = mismatch(chain, torch.randn(64))
    assert "unsure, since the mismatch goes when values inside fused kernels are read" in found.message
    assert f"{Path(__file__).name}:{chain.__code__.co_firstlineno + 3}" in found.message


@pytest.mark.full
def test_eager_is_not_taken_to_be_right(device):
    def fn(x, w):
        shifted = x + torch.full_like(x, 512)
        small = shifted - 512
        return small * w

    found = mismatch(fn, torch.randn(64, device=device).bfloat16(), leaf(64, device=device).bfloat16())
    assert "compiled is the nearer" in found.message
    assert found.fix.startswith("Eager is the less exact one")


@pytest.mark.full
@pytest.mark.parametrize(
    ("by_equality", "advice", "by_index"),
    [
        (
            lambda h: torch.linalg.vector_norm(h, torch.inf, dim=1),
            ".abs().max(dim).values",
            lambda h: h.abs().max(1).values,
        ),
        (lambda h: h.median(), ".flatten().median(0).values", lambda h: h.flatten().median(0).values),
    ],
    ids=["norm", "median"],
)
def test_other_ops_that_find_elements_by_equality(by_equality, advice, by_index):
    def step(top):
        return lambda x: top(x * 1.3 + x.sin()).float()

    x = leaf(6, 8).bfloat16()
    found = mismatch(step(by_equality), x)
    if "emulate_precision_casts" not in found.fix:
        assert advice in found.fix
    assert js.check(step(by_index), (x,)).findings == ()
