"""Faults planted in correct Functions are found, and the correct ones are left in peace."""

import pytest
import torch
from torch.nn import functional

import jointscope as js
from options import share
from programs.small import leaf
from programs.triton_kernels import rms_norm


def function(forward, backward):
    """`backward` gets the incoming gradient, the output and the inputs."""

    class Planted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            output = forward(*inputs)
            ctx.save_for_backward(output, *inputs)
            return output

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Planted


def dense(grad):
    return grad.as_strided(grad.shape, (grad.shape[1], 1))


MATRIX, ROW, SQUARE = (12, 20), (20,), (20, 20)
# name: forward, input shapes, the right backward, wrong ones
FAMILIES = {
    "product": (
        torch.mul,
        [MATRIX, MATRIX],
        lambda g, _, a, b: (g * b, g * a),
        {
            "swapped": lambda g, _, a, b: (g * a, g * b),
            "sign": lambda g, _, a, b: (g * b, -g * a),
            "dropped": lambda g, _, a, b: (g * b, None),
            "last row missed": lambda g, _, a, b: (g * b, functional.pad((g * a)[:-1], (0, 0, 0, 1))),
            "assumed stride": lambda g, _, a, b: (dense(g) * b, g * a),
        },
    ),
    "bias": (
        torch.add,
        [MATRIX, ROW],
        lambda g, *_: (g, g.sum(0)),
        {"no reduction": lambda g, *_: (g, g[0]), "mean for sum": lambda g, *_: (g, g.mean(0))},
    ),
    "relu": (
        torch.relu,
        [MATRIX],
        lambda g, _, x: g * (x > 0),
        {"no mask": lambda g, *_: g, "inverted mask": lambda g, _, x: g * (x < 0)},
    ),
    "clamp": (
        lambda x: x.clamp(-1, 1),
        [MATRIX],
        lambda g, _, x: g * (x.abs() < 1),
        {"half a mask": lambda g, _, x: g * (x < 1)},
    ),
    "tanh": (
        torch.tanh,
        [MATRIX],
        lambda g, y, _: g * (1 - y * y),
        {
            "input for output": lambda g, _, x: g * (1 - x * x),
            "a fifth more": lambda g, y, _: 1.2 * g * (1 - y * y),
        },
    ),
    "softmax": (
        lambda x: x.softmax(1),
        [MATRIX],
        lambda g, y, _: y * (g - (g * y).sum(1, keepdim=True)),
        {
            "no reduction": lambda g, y, _: y * (g - g * y),
            "wrong axis": lambda g, y, _: y * (g - (g * y).sum(0)),
        },
    ),
    "matmul": (
        torch.matmul,
        [MATRIX, SQUARE],
        lambda g, _, x, w: (g @ w.T, x.T @ g),
        {"no transpose": lambda g, _, x, w: (g @ w, x.T @ g)},
    ),
    "mean square": (
        lambda x: x.square().mean(),
        [MATRIX],
        lambda g, _, x: 2 * g * x / x.numel(),
        {"no two": lambda g, _, x: g * x / x.numel(), "ignores gradient": lambda g, _, x: 2 * x / x.numel()},
    ),
    "log": (lambda x: x.abs().log(), [MATRIX], lambda g, _, x: g / x, {"nan": lambda g, _, x: g / x.sqrt()}),
    "maximum": (torch.maximum, [MATRIX, MATRIX], lambda g, _, a, b: (g * (a > b), g * (a <= b)), {}),
    "threshold": (lambda x: x * (x > 1), [MATRIX], lambda g, _, x: g * (x > 1), {}),
    "floor": (torch.floor, [MATRIX], lambda g, *_: 0 * g, {}),
    "saturated": (lambda x: (50 * x).sigmoid(), [MATRIX], lambda g, y, _: 50 * g * y * (1 - y), {}),
    "wavy": (
        lambda x: (100 * x.float()).sin(),
        [MATRIX],
        lambda g, _, x: 100 * g * (100 * x.float()).cos(),
        {},
    ),
    "offset": (lambda x: 1000 + x / 1000, [MATRIX], lambda g, *_: g / 1000, {}),
    "cancelling": (lambda x: (x.float() + 1000) - 1000, [MATRIX], lambda g, *_: g, {}),
    "scalar": (torch.mul, [MATRIX, ()], lambda g, _, a, b: (g * b, (g * a).sum()), {}),
    "causal": (
        lambda x: x.masked_fill(torch.ones_like(x).triu(1).bool(), -torch.inf),
        [SQUARE],
        lambda g, *_: g.tril(),
        {},
    ),
    "dropout": (
        functional.dropout,
        [MATRIX],
        lambda g, y, _: 2 * g * (y != 0),
        {"no rescale": lambda g, y, _: g * (y != 0)},
    ),
    "rounds inside": (lambda x: x.bfloat16().exp().float(), [MATRIX], lambda g, y, _: g * y, {}),
}
KERNEL_FAULTS = ["sign", "count", "mask", "reduction", "first row", "mean", "dense", "row stride"]
LAYOUT_FAULTS = ("assumed stride", "dense", "row stride")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])


def check(planted, shapes, dtype, device="cpu"):
    args = tuple(leaf(shape, device=device).detach().to(dtype).requires_grad_() for shape in shapes)
    return js.check(lambda *args: planted.apply(*args), args, backend="eager")


def assert_found(run, fault):
    code = "gradient-layout" if fault in LAYOUT_FAULTS else "gradient-wrong"
    assert (code, "error") in {(found.code, found.severity) for found in run.findings}


@DTYPES
@pytest.mark.parametrize(
    ("family", "fault"), [(name, fault) for name in FAMILIES for fault in FAMILIES[name][3]]
)
def test_a_planted_fault_is_found(family, fault, dtype):
    forward, shapes, _, wrong = FAMILIES[family]
    assert_found(check(function(forward, wrong[fault]), shapes, dtype), fault)


@DTYPES
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", share(range(3), 1))
def test_the_correct_function_is_clean(family, dtype, seed):
    forward, shapes, right, wrong = FAMILIES[family]
    torch.manual_seed(seed)
    run = check(function(forward, right), shapes, dtype)
    assert run.findings == ()
    assert not (wrong and any("Planted" in gap for gap in run.unchecked))


@pytest.mark.parametrize("fault", share(KERNEL_FAULTS, 4))
def test_a_fault_in_a_kernel_is_found(fault, device):
    assert_found(check(rms_norm(fault), [(3, 12), (12,)], torch.float32, device), fault)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_correct_kernel_is_clean_at_size(dtype):
    run = check(rms_norm(), [(512, 1000), (1000,)], dtype, "cuda")
    assert run.findings == ()
    assert not any("RMSNorm" in gap for gap in run.unchecked)


def test_a_factor_is_named():
    (found,) = check(function(torch.exp, lambda g, y, _: -0.5 * g * y), [MATRIX], torch.float32).findings
    assert "-0.5 times the true one" in found.message


@DTYPES
@pytest.mark.parametrize("shape", [(5,), (256, 256)])
@pytest.mark.parametrize(
    "forward", [torch.round, torch.sign, lambda x: (8 * x).round() / 8], ids=["round", "sign", "grid"]
)
def test_a_straight_through_estimator_is_a_warning_that_can_be_ignored(forward, shape, dtype):
    run = check(function(forward, lambda g, *_: g), [shape], dtype)
    assert [(found.code, found.severity) for found in run.findings] == [("gradient-wrong", "warning")]
    run.assert_clean(ignore=["gradient-wrong:Planted"])


def test_gradient_reversal_is_an_error_because_intent_is_not_guessed():
    assert_found(check(function(torch.clone, lambda g, *_: -g), [MATRIX], torch.float32), "sign")


def test_a_nan_at_a_padding_row_is_found():
    planted = function(lambda x: x.norm(dim=1), lambda g, y, x: (g / y)[:, None] * x)
    x = torch.randn(4, 8).index_fill(0, torch.tensor(3), 0).requires_grad_()
    (found,) = js.check(lambda x: planted.apply(x), (x,), backend="eager").findings
    assert (found.code, found.severity) == ("gradient-wrong", "error")
    assert "NaN" in found.message


def test_an_output_that_backward_ignores_is_named():
    class WithLogSum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin(), x.logsumexp(1)

        @staticmethod
        def backward(ctx, grad, _):
            return grad * ctx.saved_tensors[0].cos()

    (found,) = js.check(lambda x: WithLogSum.apply(x)[0], (leaf(4, 8),), backend="eager").findings
    assert "leaves out differentiable output 1" in found.message
    assert "mark_non_differentiable" in found.fix
