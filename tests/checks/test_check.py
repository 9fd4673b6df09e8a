"""js.check on whole steps: which stage disagrees, and why."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jointscope as js
from programs.real_models import gpt2, small_resnet
from programs.small import Net, codes, finding, leaf
from programs.triton_kernels import add, rms_norm, strided_double


class Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return add(x, y)

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return x * grad, y * grad


class AddAndEcho(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.first, ctx.second = x, y
        return add(x, y), x

    @staticmethod
    def backward(ctx, grad, grad_of_echo):
        return ctx.first * grad, ctx.second * grad


@pytest.mark.parametrize("function", [Add, AddAndEcho])
def test_a_wrong_backward_matches_eager_and_is_still_caught(function, device):
    compiled = torch.compile(lambda x, y: function.apply(x, y), fullgraph=True)
    run = js.check(compiled, (leaf(100, device=device), leaf(100, device=device)))
    (call,) = run.functions
    assert call.captured
    assert [kernel.name for kernel in call.kernels] == ["add_kernel"]
    assert run.regions[0].backend == ("inductor" if device == "cuda" else "aot_eager")
    assert codes(run) == ["gradient-wrong"] * 2
    for found, argument in zip(run.findings, "xy", strict=True):
        assert (found.severity, found.function) == ("error", function.__name__)
        assert f"returns for {argument}" in found.message
        assert found.source.text.endswith("* grad")
    assert not any("compared" in gap for gap in run.unchecked)


@torch.library.custom_op("jointscope_tests::flat_triple", mutates_args=())
def flat_triple(t: torch.Tensor) -> torch.Tensor:
    return (3 * t.as_strided([t.numel()], [1])).view(t.shape)


flat_triple.register_fake(lambda t: t.new_empty(t.shape))


def triple(prepare):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return flat_triple(x)

        @staticmethod
        def backward(ctx, grad):
            return flat_triple(prepare(grad))

    return Triple


def before_cat(function):
    return lambda x, *rest: torch.cat([function.apply(x, *rest), x.detach()], 1).sin().sum()


def test_an_op_that_assumes_a_dense_gradient(backend):
    # as_strided checks its bounds, so a probe with too small a buffer would raise here.
    run = js.check(before_cat(triple(lambda grad: grad)), (leaf(4, 6),), backend=backend)
    found = finding(run, "gradient-layout")
    assert (found.severity, found.source.text) == ("error", "return flat_triple(prepare(grad))")
    assert all(word in found.message for word in ("sliced", "transposed", "stride-0", "Eager is wrong"))
    assert ".contiguous()" in found.fix
    assert {found.function for found in run.findings} == {"Triple"}
    mended = js.check(before_cat(triple(torch.Tensor.contiguous)), (leaf(4, 6),), backend=backend)
    assert (mended.findings, mended.unchecked) == ((), ())


def test_a_kernel_that_assumes_a_dense_gradient(device):
    args = leaf(4, 12, device=device), leaf(12, device=device)
    found = finding(js.check(before_cat(rms_norm("dense")), args), "gradient-layout")
    assert "rms_backward assumes dense" in found.message
    assert found.source.text.startswith("rms_backward[")
    assert js.check(before_cat(rms_norm()), args).findings == ()


def double(prepare=lambda grad: grad, read=lambda grad: grad.stride()):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            grad, out = prepare(grad), grad.new_empty(grad.shape)
            strided_double[(len(grad),)](grad, *read(grad), out, grad.shape[1], BLOCK=8)
            return out

    return Double


def unnoticed_strides(grad):
    return torch.Tensor.stride(grad)


@pytest.mark.parametrize(
    "step", [before_cat, lambda function: lambda x: function.apply(x)], ids=["cat", "dense"]
)
def test_strides_that_were_guessed_while_tracing(step):
    x = leaf(4, 6)
    (found,) = js.check(step(double(read=unnoticed_strides)), (x,)).findings
    assert (found.code, found.source.text) == ("gradient-mismatch", "return torch.Tensor.stride(grad)")
    assert "guessed layout" in found.message
    assert js.check(step(double(torch.Tensor.contiguous, unnoticed_strides)), (x,)).findings == ()


def test_strides_that_dynamo_notices_are_no_alarm(device):
    # It then makes the gradient dense, as it guessed.
    assert js.check(before_cat(double()), (leaf(4, 6, device=device),)).findings == ()


def shifted(how):
    class Shifted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = 3 * x
            if how == "result.sub_(1)":
                result.sub_(1)
            elif how == "result = result.to(x.dtype)":
                result = result.to(x.dtype)
            else:
                result = result - 1
            return result

        @staticmethod
        def backward(ctx, grad):
            return 3 * grad

    return lambda x: Shifted.apply(x.exp()).cos().sum()


@pytest.mark.parametrize("line", ["result.sub_(1)", "result = result.to(x.dtype)", "out of place"])
def test_a_result_that_has_an_alias(line):
    x, fn = leaf(5), shifted(line)
    eager, compiled = (
        torch.autograd.grad(each(x), x)[0] for each in (fn, torch.compile(fn, backend="eager"))
    )
    is_right = torch.allclose(eager, compiled)
    if torch.__version__.startswith("2.11"):
        assert is_right == (line == "out of place")
    run = js.check(fn, (x,), backend="aot_eager")
    if is_right:
        assert run.findings == ()
    else:
        (found,) = run.findings
        assert (found.code, found.function, found.source.text) == ("gradient-mismatch", "Shifted", line)
        assert found.message.startswith("Dynamo alone is the first stage")
        assert "out of place" in found.fix


def test_one_tensor_passed_twice():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return x * y

        @staticmethod
        def backward(ctx, grad):
            x, y = ctx.saved_tensors
            return grad * y, grad * x

    def fn(x):
        return Product.apply(x, x).sum()

    x = leaf(5)
    is_right = torch.allclose(torch.autograd.grad(torch.compile(fn, backend="eager")(x), x)[0], 2 * x)
    run = js.check(fn, (x,), backend="aot_eager")
    if is_right:  # torch has mended it, or declines to capture the call
        assert "gradient-mismatch" not in codes(run)
    else:
        assert "Product is given one tensor twice" in finding(run, "gradient-mismatch").message
    assert js.check(lambda x: Product.apply(x, x.view_as(x)), (x,), backend="aot_eager").findings == ()


def cos_to_tanh(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
        node.target = torch.ops.aten.tanh.default


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_fault_in_inductor_alone_is_laid_at_its_door(dropout):
    def fn(x):
        return nn.functional.dropout(x, dropout).sin()

    with torch._inductor.config.patch(post_grad_custom_post_pass=cos_to_tanh):
        (found,) = js.check(fn, (leaf(64),)).findings
    assert found.message.startswith(
        "Inductor is the first stage that disagrees with eager: the gradient of x"
    )
    assert (found.function, found.source.file) == (None, __file__)
    assert "The first op that differs is SinBackward0" in found.message
    assert found.fix == "Set torch._inductor.config.post_grad_custom_post_pass = None."


def test_an_undeclared_write_shows_from_aot_autograd_on():
    @torch.library.custom_op("jointscope_tests::sly_double", mutates_args=())
    def sly_double(t: torch.Tensor) -> None:
        t.mul_(2)

    sly_double.register_fake(lambda t: None)

    class Sly(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            grad = grad.clone()
            sly_double(grad)
            return grad

    cause, found = js.check(lambda x: Sly.apply(x), (leaf(5),), backend="aot_eager").findings
    assert cause.code == "op-declaration"
    assert found.fix.startswith("Fix the op-declaration finding first")
    assert (found.code, found.function) == ("gradient-mismatch", "Sly")
    assert found.message.startswith("AOTAutograd")


def test_a_backward_that_overwrites_what_was_saved(device):
    x, w = leaf(4, 12, device=device), leaf(12, device=device)
    before = x.clone()
    function = rms_norm("overwrite")
    run = js.check(lambda x, w: function.apply(x * 1.5, w), (x, w))
    (found,) = run.findings
    assert (found.code, found.severity) == ("backward-mutates-saved", "warning")
    assert "with rms_backward: its input x." in found.message
    assert torch.equal(x, before)
    run.assert_clean(ignore="backward-mutates-saved:RMSNorm")


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "build",
    [lambda device: gpt2(device, layers=1, width=64, batch=2, length=16), small_resnet],
    ids=["gpt2 with dropout", "resnet"],
)
def test_real_models_raise_no_alarm(build, dtype, device):
    model, args, kwargs = build(device)
    args = tuple(each.to(dtype) if each.is_floating_point() else each for each in args)
    is_quick = device == "cpu" or build is small_resnet or dtype == torch.float32
    run = js.check(model.to(dtype), args, kwargs, backend="aot_eager" if is_quick else "inductor")
    print(run)
    assert run.findings == ()


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        *(pytest.param(each, marks=pytest.mark.full) for each in (torch.float32, torch.float16)),
    ],
)
def test_dropout_and_autocast_raise_no_alarm_under_inductor(dtype, device):
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(), nn.ReLU(), nn.Linear(32, 8), nn.Softmax(-1)).to(
        device
    )
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        run = js.check(model, (leaf(16, 8, device=device),))
    assert run.findings == ()
    assert not any("not compared" in gap for gap in run.unchecked)


def test_check_leaves_everything_as_it_was():
    model, function = Net(), rms_norm()
    model.blocks[0].up.weight.grad = gradient = torch.ones(32, 8)
    x, w = leaf(4, 8), leaf(8)
    before = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    forward = vars(function)["forward"]
    js.check(lambda x: model(function.apply(x, w)), (x,), backend="aot_eager").assert_clean()
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert (x.grad, w.grad, gradient.sum()) == (None, None, 256)
    assert vars(function)["forward"] is forward


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_function_is_found_wherever_it_runs(reentrant):
    alias = Add.apply

    @torch.compiler.disable
    def hidden(x):
        return checkpoint(lambda x: alias(x, 2 * x), x, use_reentrant=reentrant)

    run = js.check(lambda x: hidden(x.sin()), (leaf(5),), backend="aot_eager")
    assert "gradient-wrong" in codes(run)
    assert [(function.name, function.captured) for function in run.functions] == [("Add", False)]


def test_what_could_not_be_checked_is_said():
    class Drifting(torch.autograd.Function):
        calls = 0

        @staticmethod
        def forward(ctx, x):
            Drifting.calls += 1
            return x * Drifting.calls

        @staticmethod
        def backward(ctx, grad):
            return grad

    run = js.check(torch.compiler.disable(lambda x: Drifting.apply(Drifting.apply(x))), (leaf(5),))
    assert "gradient-wrong" not in codes(run)
    assert any("Drifting's gradient was not checked" in gap for gap in run.unchecked)
    assert any("leaves out 1 of its calls" in gap for gap in run.unchecked)
    assert any(
        "no gradient" in gap for gap in js.check(torch.sin, (torch.ones(3),), backend="eager").unchecked
    )


def test_a_step_with_cond_is_checked():
    def fn(x):
        return torch.cond(x.sum() > 0, torch.cos, torch.exp, (x.sin(),))

    assert not js.check(fn, (torch.randn(4, requires_grad=True),), backend="aot_eager").findings
