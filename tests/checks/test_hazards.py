"""Steps that are wrong although their arithmetic is right. Each fault stands beside its fix."""

import re

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.utils.checkpoint import checkpoint

import jointscope as js
from programs.small import leaf

full = pytest.mark.full


def check(fn, *args, backend="aot_eager"):
    return js.check(fn, args, backend=backend)


def only(run, code):
    (found,) = (each for each in run.findings if each.code == code)
    return found


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, write, in_place):
        ctx.write, ctx.in_place = write, in_place
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous() if ctx.in_place else grad.clone(memory_format=torch.contiguous_format)
        if ctx.write == "view":
            grad.view(-1)[:] = grad.view(-1) * 3
        else:
            grad.data.mul_(3)
        return grad, None, None


@pytest.mark.parametrize(("write", "line"), [("view", "[:] ="), pytest.param("data", "mul_", marks=full)])
def test_an_overwritten_gradient_is_an_error_only_where_it_is_shared(write, line):
    def shared(x, z, in_place):
        return z.sin() + Triple.apply(x, write, in_place)

    x, z = leaf(4, 8), leaf(4, 8)
    shared(x, z, True).backward(torch.ones(4, 8))
    assert not torch.allclose(z.grad, z.cos())
    found = only(check(shared, x, z, True, backend="eager"), "backward-mutates-gradient")
    assert (found.severity, found.function, found.fix) == ("error", "Triple", "Pass in_place=False.")
    assert line in found.source.text
    assert "the gradient of z" in found.message
    assert check(shared, x, z, False, backend="eager").findings == ()
    alone = check(lambda x: Triple.apply(x, write, True), x, backend="eager")
    assert only(alone, "backward-mutates-gradient").severity == "info"
    alone.assert_clean()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ligers_rms_norm_spoils_a_shared_gradient_until_in_place_is_off(dtype):
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    def step(x, z, weight, in_place):
        return z.sin() + LigerRMSNormFunction.apply(x * 5, weight, 1e-6, 0.0, "llama", in_place)

    args = [
        torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)
        for shape in [(16, 128)] * 2 + [128]
    ]
    found = only(check(step, *args, True), "backward-mutates-gradient")
    assert (found.severity, found.fix) == ("error", "Pass in_place=False.")
    assert "rms_norm_backward_kernel" in found.message
    assert check(step, *args, False).findings == ()


@triton.jit
def triple_in_place(pointer, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(pointer + offsets, 3 * tl.load(pointer + offsets))


class KernelTriple(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 3 * x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous()
        triple_in_place[(1,)](grad, 8)
        return grad


@full
def test_a_triton_kernel_that_writes_to_its_gradient_is_named(device):
    x, z = leaf(8, device=device), leaf(8, device=device)
    found = only(check(lambda x, z: z.sin() + KernelTriple.apply(x), x, z), "backward-mutates-gradient")
    assert (found.severity, found.source.text) == ("error", "triple_in_place[(1,)](grad, 8)")
    assert "with triple_in_place" in found.message


def tracker(name, mutates_args):
    @torch.library.custom_op(f"hazards::{name}", mutates_args=mutates_args)
    def track(mean: torch.Tensor, x: torch.Tensor) -> None:
        mean.lerp_(x.mean(), 0.001)

    return track


HIDDEN, DECLARED = tracker("hidden", ()), tracker("declared", ["mean"])
HIDDEN.register_fake(lambda mean, x: None)


class Tracked(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.mean = nn.Buffer(torch.ones(2))

    def forward(self, x):
        self.update(self, x.detach())
        return x.sin()


def test_an_undeclared_write_names_the_op_and_the_buffer():
    def model(op):
        return nn.Sequential(nn.Linear(4, 4), Tracked(lambda self, x: op(self.mean[1], x)))

    run = check(model(HIDDEN), leaf(3, 4))
    declaration, state = run.findings
    assert (declaration.code, declaration.function) == ("op-declaration", "hazards::hidden")
    assert "argument mean" in declaration.message
    assert declaration.source.text.startswith("@torch.library.custom_op")
    assert (state.code, state.fix) == ("state-mismatch", declaration.fix)
    assert "Eager changes 1.mean" in state.message
    assert "op(self.mean[1], x)" in state.source.text
    fixed = check(model(DECLARED), leaf(3, 4))
    assert (fixed.findings, fixed.unchecked) == ((), ())


def skips(self, x):
    if not torch.compiler.is_compiling():
        self.mean.add_(1e-4)


def rebinds(self, x):
    self.mean = self.mean + (1e-3 if torch.compiler.is_compiling() else 2e-3)


def writes_its_input(self, x):
    if torch.compiler.is_compiling():
        x[0].mul_(-1).add_(torch.pi)  # which has the same sine


@pytest.mark.parametrize(
    ("update", "says"),
    [
        pytest.param(skips, "Eager changes mean", marks=full),
        (rebinds, "leaves other values in mean"),
        pytest.param(writes_its_input, "changes x, and eager does not", marks=full),
    ],
)
def test_state_that_differs_is_named(update, says):
    x = leaf(3, 4) * 1
    assert says in only(check(Tracked(update), x, backend="eager"), "state-mismatch").message
    fixed = check(Tracked(torch.compiler.disable(update)), x, backend="eager")
    assert {each.code for each in fixed.findings} == {"graph-break"}


@full
def test_a_checkpoint_that_updates_statistics_twice_in_eager():
    norm, x = nn.BatchNorm1d(4), leaf(8, 4)
    found = only(check(lambda x: checkpoint(norm, x, use_reentrant=False), x), "state-mismatch")
    assert "writes twice" in found.message
    assert check(lambda x: checkpoint(torch.sin, norm(x), use_reentrant=False), x).findings == ()


class TwoHeads(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.main, self.extra, self.finish = nn.Linear(4, 1), nn.Linear(4, 1), finish

    def forward(self, x):
        extra = self.finish(self.extra(x))
        return {"loss": self.main(x).sum(), "extra": extra}


@pytest.mark.parametrize(
    ("finish", "severity"),
    [(lambda y: y.tanh(), "warning"), pytest.param(lambda y: (0 * y).sqrt(), "error", marks=full)],
    ids=["zero", "NaN"],
)
def test_a_gradient_that_eager_leaves_none_is_traced_to_the_unused_output(finish, severity):
    found = only(check(TwoHeads(finish), torch.randn(3, 4)), "unused-output")
    assert found.severity == severity
    assert "extra.weight" in found.message
    assert "lambda y" in found.source.text
    assert check(TwoHeads(lambda y: finish(y).detach()), torch.randn(3, 4)).findings == ()


@full
def test_a_gradient_that_only_eager_makes():
    def step(x, w):
        return x.sin() if torch.compiler.is_compiling() else x.sin() + 0 * w

    found = only(check(step, leaf(4), leaf(4), backend="eager"), "state-mismatch")
    assert "The .grad of w is None under Dynamo alone, and zero in eager" in found.message
    assert check(step, leaf(4), leaf(4).requires_grad_(False), backend="eager").findings == ()


def test_backward_runs_outside_autocast():
    seen = []
    x = leaf(4)
    x.register_hook(lambda gradient: seen.append(torch.is_autocast_enabled("cpu")))
    with torch.autocast("cpu", torch.bfloat16):
        js.capture(torch.sin, (x,), backend="eager")
        assert torch.is_autocast_enabled("cpu")
    assert seen == [False]


def test_a_float32_island_whose_backward_was_traced_under_autocast():
    def island(x, w):
        with torch.autocast("cpu", enabled=False):
            return (x @ w).square().sum()

    args = 200 * torch.randn(4, 8), leaf(8, 8)
    with torch.autocast("cpu", torch.float16):
        found = only(check(island, *args), "gradient-mismatch")
        assert "x @ w" in found.source.text
        assert found.fix == "Set torch._functorch.config.backward_pass_autocast = 'off'."
        with torch._functorch.config.patch(backward_pass_autocast="off"):
            assert check(island, *args).findings == ()


def with_fake(name, fake):
    """The op is called in backward only."""

    @torch.library.custom_op(f"hazards::{name}", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return (2 * x).T.contiguous().T

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: double(grad))

    double.register_fake(fake)
    return lambda x: Double.apply(x)


FAKES = {
    "strides (1, 3), and the fake says (4, 1)": with_fake("strides", lambda x: x.new_empty(x.shape)),
    "dtype torch.float32, and the fake says torch.float64": with_fake("dtype", lambda x: x.double()),
    None: with_fake("right", lambda x: x.new_empty_strided(x.shape, (1, x.shape[0]))),
}


@pytest.mark.parametrize("says", FAKES)
def test_a_wrong_fake_is_reported_at_its_own_line(says):
    run = check(FAKES[says], leaf(3, 4), backend="eager")
    if says is None:
        assert run.findings == ()
    else:
        assert says in only(run, "op-declaration").message
        assert says in only(run, "op-declaration").source.text


@full
@pytest.mark.parametrize("tool", [js.capture, js.check])
def test_inductors_stride_assertion_leads_to_the_fake(tool):
    (found,) = tool(next(iter(FAKES.values())), (leaf(3, 4),)).findings
    assert (found.code, found.function) == ("op-declaration", "hazards::strides")
    assert "x.new_empty(x.shape)" in found.source.text
    assert tool(FAKES[None], (leaf(3, 4),)).findings == ()


LIBRARY = torch.library.Library("hazards", "FRAGMENT")
for name, kernel in {
    "aliases": lambda x: x.view_as(x),
    "copies": lambda x: x.detach().clone(),
    "differentiates": lambda x: x.sin(),
    "registered": lambda x: x.sin(),
}.items():
    LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")


@full
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_ops_of_a_library_are_checked_too():
    ops, x = torch.ops.hazards, leaf(4)
    found = only(check(lambda x: x * ops.aliases(x.detach()), x), "op-declaration")
    assert "shares memory" in found.message
    assert "ops.aliases" in found.source.text
    assert check(lambda x: x * ops.copies(x.detach()), x).findings == ()
    assert "no autograd kernel" in only(check(lambda x: ops.differentiates(x), x), "op-declaration").message
    torch.library.register_autograd(
        "hazards::registered",
        lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        lib=LIBRARY,
    )
    assert check(lambda x: ops.registered(x), x).findings == ()


@full
def test_a_size_that_depends_on_data_is_no_fault():
    @torch.library.custom_op("hazards::positive", mutates_args=())
    def positive(x: torch.Tensor) -> torch.Tensor:
        return x[x > 0]

    positive.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    run = check(lambda x: x * positive(x.detach()).sum(), leaf(8))
    assert ({each.code for each in run.findings} - {"graph-break"}, run.unchecked) == (set(), ())


def real_model(name):
    import torchvision
    import transformers

    from programs import real_models

    tokens, images = torch.randint(0, 64, (2, 16)), torch.randn(4, 3, 64, 64)
    if name == "resnet18":
        return torchvision.models.resnet18(num_classes=10), (images,), {}
    if name == "t5":
        config = transformers.T5Config(
            vocab_size=64, d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=4, decoder_start_token_id=0
        )
        return (
            transformers.T5ForConditionalGeneration(config),
            (tokens,),
            {"labels": tokens, "use_cache": False},
        )
    if name == "vit":
        sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1, "image_size": 64}
        config = transformers.ViTConfig(**sizes, hidden_dropout_prob=0.1)
        return transformers.ViTForImageClassification(config), (images,), {"labels": torch.arange(4) % 2}
    return getattr(real_models, name)("cpu", layers=1, width=64, batch=2, length=16)


@full
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet18", "t5", "vit"])
def test_real_models_raise_no_alarm(name, precision):
    model, args, kwargs = real_model(name)
    if precision == "bfloat16":
        model, args = model.bfloat16(), tuple(x.bfloat16() if x.is_floating_point() else x for x in args)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        run = js.check(model.train(), args, kwargs, backend="aot_eager")
    assert [each for each in run.findings if each.code not in ("graph-break", "saved-overridden")] == []
    assert [line for line in run.unchecked if "raised" in line] == []


def test_a_fake_that_takes_other_arguments_is_named():
    @torch.library.custom_op("hazards::repeated", mutates_args=())
    def repeated(x: torch.Tensor, times: int) -> torch.Tensor:
        return x.repeat(times)

    def findings():
        return js.check(lambda x: repeated(x, 2).sin(), (torch.ones(3),), backend="eager").findings

    repeated.register_fake(lambda x: x.clone())
    (found,) = (each for each in findings() if each.code == "op-declaration")
    assert "the fake raises TypeError" in found.message
    assert "register_fake" in found.source.text
    repeated.register_fake(lambda x, times: x.repeat(times))
    assert not findings()


def test_a_hook_on_a_tensor_that_its_region_has_used_must_move_up():
    def late(x):
        y = x * x
        z = y * x
        torch._dynamo.graph_break()
        y.register_hook(lambda grad: grad if grad is None else 3 * grad)
        return z

    def early(x):
        y = x * x
        torch._dynamo.graph_break()
        y.register_hook(lambda grad: grad if grad is None else 3 * grad)
        return y * x

    def fixes(fn):
        findings = js.check(fn, (leaf(8),), backend="aot_eager").findings
        return [each.fix for each in findings if each.code == "gradient-mismatch"]

    assert ["Move this line up" in each for each in fixes(late)] == [True]
    assert not fixes(early)


def test_a_comparison_that_rounding_blunts_says_by_how_much():
    def unchecked(dtype):
        x = leaf(256).to(dtype).detach().requires_grad_()
        return " ".join(js.check(lambda x: (16 * x).sin(), (x,), backend="eager").unchecked)

    assert re.search(r"an error below about [1-4]\d% would pass", unchecked(torch.bfloat16))
    assert "would pass" not in unchecked(torch.float32)


@pytest.mark.parametrize("returns", [True, pytest.param(False, marks=full)])
def test_a_hook_that_overwrites_a_shared_gradient(returns):
    def in_place(grad):
        grad.mul_(3)
        return grad if returns else None

    def step(x, z, hook):
        other, hooked = z.sin(), x.sin()
        hooked.register_hook(hook)
        return (hooked + other).square()

    x, z = leaf(4, 8), leaf(4, 8)
    wrong, right = (
        torch.autograd.grad(step(x, z, each).sum(), [x, z])[1] for each in (in_place, lambda g: g * 3)
    )
    assert not torch.allclose(wrong, right)
    found = only(check(step, x, z, in_place, backend="eager"), "backward-mutates-gradient")
    assert (found.severity, found.source.function) == ("error", "in_place")
    assert "the gradient of z" in found.message
    assert check(step, x, z, lambda g: g * 3, backend="eager").findings == ()


@pytest.mark.parametrize("error", [ValueError("no such kernel"), torch.OutOfMemoryError("full")], ids=repr)
def test_a_stage_that_raises_in_the_comparison_is_an_error_unless_the_machine_is_the_cause(error):
    compiles = []

    def works_once(graph, inputs):
        compiles.append(graph)
        if len(compiles) > 1:
            raise error
        return graph

    run = check(lambda x: x.sin(), leaf(4), backend=works_once)
    assert any("works_once backend was not compared" in each for each in run.unchecked)
    if isinstance(error, ValueError):
        assert "ValueError: no such kernel" in only(run, "compile-error").message
    else:
        run.assert_clean()
