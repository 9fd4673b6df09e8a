import pytest
import torch
import triton
import triton.language as tl

import jointscope as js
from programs.small import leaf, ops
from programs.triton_kernels import Cube


def test_both_bodies_and_both_kernels_are_shown(device, backend):
    x, gradients = leaf(100, device=device), []
    x.register_hook(lambda gradient: gradients.append(gradient.clone()))
    run = js.capture(lambda x: Cube.apply(x), (x,), backend=backend)
    run.assert_clean()
    # On a GPU, a second step times the kernels.
    torch.testing.assert_close(gradients, [3 * x**2] * (2 if device == "cuda" else 1))

    (function,), (region,) = run.functions, run.regions
    assert (function.name, function.captured) == ("Cube", True)
    assert region.dynamo.node(function.node).op == "autograd_function_apply"
    assert [(saved.name, saved.kind, saved.reason) for saved in function.saved] == [
        ("x", "input", "save_for_backward")
    ]
    forward, backward = function.kernels
    assert (forward.name, forward.phase, forward.grid) == ("cube_kernel", "forward", (4, 1, 1))
    assert (forward.constants, forward.tensors, forward.written) == (
        {"n": 100, "BLOCK": 32},
        ("x", "out"),
        ("out",),
    )
    assert "value * squared(value)" in forward.source
    assert (backward.name, backward.phase, backward.written) == ("slope_kernel", "backward", ("out",))
    assert "cube_kernel" in function.forward.to_svg()
    assert "slope_kernel" in function.backward.to_svg()

    launches = [node for node in region.joint.nodes if node.launch]
    assert [(node.phase, node.origin) for node in launches] == [
        ("forward", function.node),
        ("backward", function.node),
    ]
    assert launches[1].partner == launches[0].name
    assert launches[1].source.text.startswith("slope_kernel[")
    if device == "cpu":
        assert region.backend == "aot_eager"
        assert sum("interpreter" in gap for gap in run.unchecked) == 2
    else:
        assert run.unchecked == ()
        assert backend != "inductor" or all(node.launch.name in node.kernels[0] for node in launches)


def test_kernels_with_dynamic_sizes(device):
    (function,) = js.capture(Cube.apply, (leaf(100, device=device),), dynamic=True).functions
    assert isinstance(function.kernels[0].grid[0], str)


def test_without_gradients_a_function_has_forward_only(device):
    run = js.capture(lambda x: Cube.apply(x.sin()), (torch.randn(10, device=device),))
    (function,) = run.functions
    assert function.backward is None
    assert [kernel.name for kernel in function.kernels] == ["cube_kernel"]
    assert "sin" not in [node.op for node in ops(function.forward)]
    assert "cube_kernel" in function.forward.to_svg()


def test_the_interpreter_leaves_triton_and_the_users_module_alone():
    before = dict(globals()), dict(vars(tl))
    js.capture(Cube.apply, (leaf(10),))
    assert before[1].items() <= vars(tl).items()
    assert not [name for name in globals() if name not in before[0] and not name.startswith("_")]


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.gate = weight.sigmoid()
        ctx.save_for_backward(weight)
        return x * ctx.gate

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gate, ctx.saved_tensors[0].sign() * 0


@pytest.mark.parametrize("calls", [1, 2])
def test_each_call_is_listed_once_with_what_crosses_ctx(calls):
    weight = torch.nn.Parameter(torch.randn(3))

    def fn(x):
        for _ in range(calls):
            x = Gate.apply(x, weight)
        torch._dynamo.graph_break()  # makes Dynamo trace the calls a second time
        return x

    functions = js.capture(fn, (leaf(3),), backend="aot_eager").functions
    assert len({function.node for function in functions}) == len(functions) == calls
    assert {(saved.kind, saved.reason) for saved in functions[0].saved} == {
        ("activation", "set as ctx.gate"),
        ("parameter", "save_for_backward"),
    }
    assert {node.phase for node in functions[0].backward.nodes} == {"backward"}


@triton.jit
def running_sum(x, out, n):
    total = 0.0
    for at in range(n):
        total += tl.load(x + at)
        tl.store(out + at, total)


def test_the_interpreter_runs_a_loop_whose_bound_is_an_argument():
    x, out = torch.randn(5), torch.empty(5)
    with js.watch():
        running_sum[(1,)](x, out, 5)
    torch.testing.assert_close(out, x.cumsum(0))
