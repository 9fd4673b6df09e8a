"""Liger-Kernel's Functions: real kernels, written by other people."""

import importlib

import pytest
import torch

import jointscope as js

pytestmark = pytest.mark.gpu
ROWS, WIDTH = 16, 128


def liger(module, name):
    return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name)


def matrix(new):
    return new(ROWS, WIDTH)


def rope_arguments(new):
    angles = new(1, 8, 16).detach().repeat(1, 1, 2)
    return new(2, 4, 8, 32), new(2, 2, 8, 32), angles.cos(), angles.sin()


# module: class, and its arguments from a maker of random leaves
FUNCTIONS = {
    "rms_norm": ("LigerRMSNormFunction", lambda new: (matrix(new), new(WIDTH), 1e-6)),
    "layer_norm": ("LigerLayerNormFunction", lambda new: (matrix(new), new(WIDTH), new(WIDTH), 1e-6)),
    "swiglu": ("LigerSiLUMulFunction", lambda new: (matrix(new), matrix(new))),
    "geglu": ("LigerGELUMulFunction", lambda new: (matrix(new), matrix(new))),
    "softmax": ("LigerSoftmaxFunction", lambda new: (matrix(new),)),
    "rope": ("LigerRopeFunction", rope_arguments),
    "fused_add_rms_norm": (
        "LigerFusedAddRMSNormFunction",
        lambda new: (matrix(new), matrix(new), new(WIDTH), 1e-6),
    ),
    "poly_norm": ("LigerPolyNormFunction", lambda new: (matrix(new), new(3), new(), 1e-6)),
    "relu_squared": ("LigerReLUSquaredFunction", lambda new: (matrix(new),)),
}


def overwrites_saved_tensors(function, args):
    """By autograd's own hooks, with no help from jointscope."""
    saved = []

    def pack(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = function.apply(*args)
    outputs = output if isinstance(output, tuple) else (output,)
    before = [tensor.clone() for tensor in saved]
    torch.autograd.backward(outputs, [torch.randn_like(each) for each in outputs])
    return not all(map(torch.equal, before, saved))


def overwrites_its_gradient(function, args):
    output = function.apply(*args)
    outputs = output if isinstance(output, tuple) else (output,)
    gradients = [torch.randn(each.shape, device="cuda", dtype=each.dtype) for each in outputs]
    before = [each.clone() for each in gradients]
    torch.autograd.backward(outputs, gradients)
    return not all(map(torch.equal, before, gradients))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
@pytest.mark.parametrize("module", FUNCTIONS)
def test_it_is_stepped_through_and_checked_with_no_false_alarm(module, dtype):
    name, arguments = FUNCTIONS[module]
    function = liger(module, name)

    def new(*shape):
        return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)

    def step(*args):
        return function.apply(*(each.clone() if isinstance(each, torch.Tensor) else each for each in args))

    run = js.check(step, arguments(new))
    print(run)
    overwrites = overwrites_saved_tensors(function, arguments(new))
    assert overwrites == (module in ("swiglu", "geglu"))
    expected = [("backward-mutates-saved", "warning")] * overwrites
    notes = [found for found in run.findings if found.code == "backward-mutates-gradient"]
    assert [found.severity for found in notes] == ["info"] * overwrites_its_gradient(function, arguments(new))
    assert [(found.code, found.severity) for found in run.findings if found not in notes] == expected
    assert all("only to within" in gap for gap in run.unchecked)
    (call,) = run.functions
    assert (call.name, call.captured) == (name, True)
    assert {kernel.phase for kernel in call.kernels} == {"forward", "backward"}
    assert all(kernel.binary for kernel in call.kernels)
    assert call.show().steps[-1].html.count(".run(") >= 2


def test_cross_entropy_is_not_captured_and_the_line_is_given():
    function = liger("cross_entropy", "LigerCrossEntropyFunction")
    logits, target = (
        torch.randn(ROWS, WIDTH, device="cuda", requires_grad=True),
        torch.arange(ROWS, device="cuda"),
    )
    run = js.check(lambda logits: function.apply(2 * logits, target, None)[0], (logits,))
    print(run)
    stopped = run.functions[0]
    assert (stopped.name, stopped.captured) == ("LigerCrossEntropyFunction", False)
    assert stopped.source.file.endswith("cross_entropy.py")
    assert stopped.source in [found.source for found in run.findings if found.code == "graph-break"]
    assert not {"gradient-wrong", "gradient-mismatch", "gradient-layout"} & {
        found.code for found in run.findings
    }
