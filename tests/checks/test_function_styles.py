"""Every ordinary way to write a Function can be stepped through and checked."""

import re
from xml.etree import ElementTree

import pytest
import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import jointscope as js
from programs.small import FusedLoss, codes, leaf
from programs.triton_kernels import Cube, add, add_kernel, rms_norm


class WithSetup(torch.autograd.Function):
    @staticmethod
    def forward(x, power=2):
        return x**power

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.power = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.power * ctx.saved_tensors[0] ** (ctx.power - 1), None


class SortedAndEcho(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        values, ctx.order = x.sort()
        ctx.mark_non_differentiable(ctx.order)
        return values, ctx.order, x

    @staticmethod
    def backward(ctx, grad, _, grad_of_echo):
        return grad_of_echo.scatter_add(-1, ctx.order, grad)


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.mul_(3)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return add(x, x)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return 2 * grad


class Cast(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Outer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return Cube.apply(x)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * WithSetup.apply(ctx.saved_tensors[0], 2)


guessing_add = triton.heuristics({"BLOCK": lambda given: triton.next_power_of_2(given["n"])})(add_kernel)


class Heuristic(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        guessing_add[(1,)](x, x, out, x.numel())
        return out

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@torch.library.triton_op("jointscope_tests::add", mutates_args=())
def add_op(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(add_kernel)[(1,)](x, y, out, x.numel(), BLOCK=64)
    return out


add_op.register_autograd(lambda ctx, grad: (add_op(grad.contiguous(), torch.zeros_like(grad)), grad))
cube = Cube.apply


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return Cast.apply(x)


# The step, and the kernels of the first Function that it lists.
STYLES = {
    "setup_context": (lambda x: WithSetup.apply(x, 3), []),
    "alias": (lambda x: cube(x), ["cube_kernel", "slope_kernel"]),
    "several outputs": (lambda x: SortedAndEcho.apply(x), []),
    "mark_dirty": (lambda x: Dirty.apply(x.sin()), []),
    "once_differentiable": (lambda x: Once.apply(x), ["add_kernel"]),
    "custom_fwd": (under_autocast, []),
    "nested": (lambda x: Outer.apply(x), ["cube_kernel"]),
    "heuristics": (lambda x: Heuristic.apply(x), ["add_kernel"]),
    "triton_op": (lambda x: add_op(x, x.sin()), ["add_kernel", "add_kernel"]),
    "checkpoint": (
        lambda x: checkpoint(lambda x: cube(x.sin()), x, use_reentrant=False),
        ["cube_kernel", "slope_kernel"],
    ),
}


def text_of(html):
    closed = re.sub(r"(<img [^>]*)>", r"\1/>", html)
    return " ".join(ElementTree.fromstring(f"<div>{closed}</div>").itertext())


@pytest.mark.parametrize("style", STYLES)
def test_it_is_listed_stepped_through_and_checked(style, device, tmp_path):
    fn, kernels = STYLES[style]
    run = js.check(fn, (leaf(4, 6, device=device),), backend="inductor" if device == "cuda" else "aot_eager")
    first = run.functions[0]
    if style == "mark_dirty" and not first.captured:  # older torch cannot trace it
        assert (codes(run), first.source.text) == (["graph-break"], "ctx.mark_dirty(x)")
        return
    assert run.findings == ()
    assert not [gap for gap in run.unchecked if "interpreter" not in gap]
    assert all(function.captured for function in run.functions)
    assert [kernel.name for kernel in first.kernels] == kernels
    assert all((kernel.binary is not None) == (device == "cuda") for kernel in first.kernels)
    run.save(tmp_path / "run")
    for function, loaded in zip(run.functions, js.load(tmp_path / "run").functions, strict=True):
        assert len(function.show().steps) == 8
        assert loaded.show().to_html() == function.show().to_html()


def pages(function):
    return {step.title: text_of(step.html) for step in function.show().steps}


def test_what_crosses_ctx_is_shown():
    (powered,) = js.capture(STYLES["setup_context"][0], (leaf(3),), backend="aot_eager").functions
    assert powered.ctx_values == {"power": "3"}
    assert "def setup_context(ctx, inputs, output):" in pages(powered)["class"]
    (ordered,) = js.capture(STYLES["several outputs"][0], (leaf(3),), backend="aot_eager").functions
    assert "i64[3] set as ctx.order" in pages(ordered)["ctx"]
    assert "non-differentiable" in pages(ordered)["ctx"]


def test_the_steps_lead_from_the_class_to_the_launch(device):
    function = rms_norm()
    args = leaf(4, 12, device=device), leaf(12, device=device)
    run = js.capture(lambda x, w: function.apply(x.sin(), w).cos(), args)
    shown = pages(run.functions[0])
    assert "def backward(ctx, dy):" in shown["class"]
    assert "rms_forward" in shown["forward"]
    assert shown["ctx"].count("save_for_backward") == 3
    assert "rms_backward" in shown["backward"]
    assert "autograd_function_apply(fwd_body_0, bwd_body_0" in shown["apply"]
    assert shown["joint graph"].count("triton_kernel_wrapper_functional(") == 2
    assert "aten.cos" not in shown["joint graph"]
    assert "f32[4] activation 16 B saved" in shown["saved"]
    assert "w f32[12] input 48 B saved" in shown["saved"]
    for kernel in (
        ("rms_forward_0.run(", "rms_backward_0.run(") if device == "cuda" else ("no Inductor code",)
    ):
        assert kernel in shown["launch"]


def test_the_partitioner_may_keep_something_else_than_forward_saved():
    (function,) = js.capture(STYLES["checkpoint"][0], (leaf(4, 6),)).functions
    assert [saved.kind for saved in function.saved] == ["activation"]
    assert "x f32[4, 6] input 96 B saved" in pages(function)["saved"]
    assert "sin f32[4, 6] activation 96 B recomputed" in pages(function)["saved"]


def test_a_function_without_kernels_shows_inductors_own():
    (function,) = js.capture(STYLES["setup_context"][0], (leaf(3),)).functions
    assert pages(function)["launch"].count("cpp_fused_") == 2


def test_an_uncaptured_function_shows_the_line_that_stopped_it():
    (function,) = js.capture(lambda x: FusedLoss.apply(x), (leaf(3),), backend="eager").functions
    assert "if scale == 1:" in pages(function)["not captured"]
    assert "errors.sign()" in pages(function)["class"]


def test_each_form_of_the_stepper_has_every_page():
    stepper = js.capture(lambda x: cube(x), (leaf(3),)).functions[0].show()
    for html in (stepper._repr_mimebundle_()["text/html"], stepper.to_html(), stepper.widget.value):
        assert all(step.html in html for step in stepper.steps)


@pytest.mark.parametrize("has_kernel", [False, True])
def test_only_a_function_with_a_kernel_is_said_to_write_to_a_copy(has_kernel):
    fn = (lambda x: cube(x)) if has_kernel else STYLES["setup_context"][0]
    (function,) = js.capture(fn, (leaf(3),), backend="aot_eager").functions
    assert ("writes to a copy" in pages(function)["joint graph"]) == has_kernel


def test_a_card_has_configs_accesses_and_copies(device):
    forward, backward = js.capture(lambda x: cube(x), (leaf(1000, device=device),)).functions[0].kernels
    assert (forward.read, forward.written, forward.configs) == (("x",), ("out",), ())
    assert (backward.read, [config[:8] for config in backward.configs]) == (
        ("x", "grad"),
        ["BLOCK=16", "BLOCK=64"],
    )
    assert [(copy.argument, copy.removed) for copy in backward.copies] == [("out", device == "cuda")]
    card = text_of(backward._repr_html_())
    if device == "cuda":
        binary = backward.binary
        assert binary.config in backward.configs
        assert "tt.store" in binary.ttir
        assert ".entry slope_kernel" in binary.ptx
        assert (binary.registers > 0, binary.spills, binary.microseconds > 0) == (True, 0, True)
        assert all(word in card for word in ("removed by Inductor", "µs", "PTX"))
    else:
        assert "not measured" in card


def test_a_copy_that_inductor_must_keep(device):
    def fn(x):
        doubled = x.clone()
        add_kernel[(1,)](doubled, doubled, doubled, 8, BLOCK=8)
        tripled = doubled.clone()
        add_kernel[(1,)](x, doubled, tripled, 8, BLOCK=8)
        return doubled, tripled

    first, _ = js.capture(fn, (torch.ones(8, device=device),)).regions[0].kernels
    assert [(copy.argument, copy.removed) for copy in first.copies] == [("out", False)]


@triton.jit
def opaque(x, out, BLOCK: tl.constexpr):
    value = tl.load(x + tl.arange(0, BLOCK))
    value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.float32, is_pure=False, pack=1)
    tl.store(out + tl.arange(0, BLOCK), value)


def test_a_failed_mutation_analysis_is_declared():
    def fn(x):
        out = torch.empty_like(x)
        opaque[(1,)](x, out, BLOCK=8)
        return out

    # The interpreter cannot run assembly, but by then the kernel has been analysed.
    with pytest.raises(Exception, match="inline_asm"), js.watch() as run:
        torch.compile(fn, backend="aot_eager")(torch.ones(8))
    (kernel,) = run.regions[0].kernels
    assert (kernel.analysis_failed, kernel.written, kernel.read) == (True, ("x", "out"), None)
    assert "assumed that every argument is written" in kernel._repr_html_()
