"""js.compile against eager. The CPU runs the same pieces, in order."""

import contextlib
import itertools

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import jointscope as js
from jointscope.analysis.happens_before import races
from jointscope.passes.streams import sync
from options import share
from programs.small import leaf
from programs.streams import (
    annotated,
    new_streams,
    random_program,
    results,
)

NO_STREAMS = [contextlib.nullcontext()] * 2


@pytest.mark.parametrize(
    ("backend", "seed"),
    share([("aot_eager", seed) for seed in range(20)], 5) + share([("inductor", 0), ("inductor", 1)], 1),
)
def test_random_programs_match_eager(device, backend, seed):
    args = (leaf(4, 4, device=device), leaf(4, 4, device=device))
    compiled = annotated(random_program(seed, new_streams(device, 3)), backend)
    assert_close(results(compiled, args), results(random_program(seed, [None] * 3), args))


@pytest.mark.parametrize("first", share(range(0, 20, 5), 1))
def test_no_wait_of_the_sync_pass_can_go(first, monkeypatch):
    synchronise, removed = sync.synchronise, []

    def then_remove_each(module, phase):
        synchronise(module, phase)
        commands = sync.commands_of(module, phase)
        assert not races(commands)
        for wait in (each for each in commands if each.action == "wait"):
            removed.append(bool(races([each for each in commands if each is not wait])))

    monkeypatch.setattr(sync, "synchronise", then_remove_each)
    for seed in range(first, first + 5):
        torch.compiler.reset()
        results(annotated(random_program(seed, new_streams("cpu", 3))), (leaf(4, 4), leaf(4, 4)))
    assert len(removed) > 25
    assert all(removed)


def test_each_saved_view_of_one_tensor_is_kept_for_its_reader():
    maker, *readers = new_streams("cpu", 3)

    def fn(x, weight):
        with maker:
            graphs = (x.t() @ x).chunk(2, -1)
        total = 0
        for half, reader in zip(graphs, readers, strict=True):
            with reader:
                product = half @ weight
            total = total + product
        return total

    backward = js.capture(annotated(fn), (leaf(4, 8), leaf(4, 4))).regions[0].backward
    kept = {(name, node.stream) for node in backward.nodes if node.op == "keep_alive" for name in node.inputs}

    def base(node):
        return (
            base(backward.node(node.inputs[0]))
            if node.op in ("aten.t.default", "aten.split.Tensor", "getitem")
            else node
        )

    products = [node for node in backward.nodes if "mm" in node.op]
    read = {
        (base(backward.node(name)).name, node.stream)
        for node in products
        for name in node.inputs
        if node.stream != "maker"
    }
    assert len(read) == 6
    assert read <= kept


def test_ops_that_can_fuse_share_a_segment():
    sides, weight = new_streams("cpu", 3), leaf(4, 4)

    def fn(x, total):
        with sides[0]:
            first = x @ weight
            total.add_(first.detach())
            positive = first > 0
        with sides[1]:
            second = first.t() @ weight
        with sides[2]:
            third = first @ x
        return second + third + first + x @ x, positive

    forward = js.capture(annotated(fn), (leaf(4, 4), torch.zeros(4, 4))).regions[0].forward
    ops = [node for node in forward.nodes if node.op.startswith("aten.") and node.computes]
    segments = [
        " ".join(node.op.split(".")[1] for node in run)
        for _, run in itertools.groupby(ops, lambda node: node.stream)
    ]
    assert set(segments[0].split()) >= {"add", "copy_", "gt", "mm"}
    assert any(each.endswith("add add add") for each in segments)


def test_a_result_is_kept_for_the_caller():
    (side,) = new_streams("cpu", 1)

    def fn(x):
        with side:
            return (x @ x).sin()

    forward = js.capture(annotated(fn), (leaf(4, 4),)).regions[0].forward
    assert [(node.inputs, node.stream) for node in forward.nodes if node.op == "keep_alive"] == [
        (("sin",), None)
    ]


@triton.jit
def double_kernel(source, target, SIZE: tl.constexpr):
    tl.store(target + tl.arange(0, SIZE), 2 * tl.load(source + tl.arange(0, SIZE)))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        doubled = torch.empty_like(x)
        double_kernel[(1,)](x.contiguous(), doubled, 16)
        return doubled

    @staticmethod
    def backward(ctx, grad):
        return Double.forward(ctx, grad.contiguous())


def views(left, right, x, state):
    with left:
        top, bottom = (x @ x).t().chunk(2)
    with right:
        return (top * bottom).flatten(), top[0], x.t()


def several_results(left, right, x, state):
    with left:
        largest, where = x.max(0)
    with right:
        return torch.nn.functional.layer_norm(x * largest, (4,)), where + 1


def mutation(left, right, x, state):
    with left:
        before = (x @ state).sin()
    with right:
        after = state.mul_(0.5) + 1
    return before * after


def checkpointed(left, right, x, state):
    def block(x):
        with left:
            wave = (x @ x).sin()
        with right:
            return (wave @ x).cos()

    return checkpoint(block, x, use_reentrant=False)


def convolution(left, right, x, state):
    with left:
        image = torch.nn.functional.conv2d(x[None, :, :, None].expand(2, 4, 4, 4), state[..., None, None])
    with right:
        return image.relu().flatten(1).sum(1)


def shapes_only(left, right, x, state):
    with left:
        state = state.sin()
    with right:
        wave = (x @ state).cos()
    with left:
        return torch.ones_like(wave) * state, wave


def mutation_of_own_input(left, right, x, state):
    with right:
        state.add_(state.t().clone())
    return x * 2


@pytest.mark.parametrize(
    "program", [views, several_results, checkpointed, convolution, shapes_only, mutation_of_own_input]
)
def test_programs_match_eager(device, backend, program):
    args, streams = (leaf(4, 4, device=device), torch.randn(4, 4, device=device)), new_streams(device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        expected = results(lambda *args: program(*NO_STREAMS, *args), args)
        assert_close(
            results(annotated(lambda *args: program(*streams, *args), backend), args),
            expected,
            rtol=1e-4,
            atol=1e-4,
        )


def test_a_write_back_follows_the_readers_of_other_streams(device, backend):
    args, streams = (torch.randn(4, 4, device=device), torch.randn(4, 4, device=device)), new_streams(device)
    compiled = annotated(lambda *args: mutation(*streams, *args), backend)
    assert_close(results(compiled, args), results(lambda *args: mutation(*NO_STREAMS, *args), args))


@pytest.mark.gpu
def test_a_triton_function_runs_on_its_stream(backend):
    (side,) = new_streams("cuda", 1)

    def fn(x):
        with side:
            doubled = Double.apply(x)
        return doubled.sin()

    x = leaf(16, device="cuda")
    assert_close(results(annotated(fn, backend), (x,)), results(lambda x: (2 * x).sin(), (x,)))
    kernels = js.capture(annotated(fn, backend), (x,)).streams.kernels
    assert [kernel.stream for kernel in kernels if "double_kernel" in kernel.name] == ["side", "side"]


def test_dynamic_shapes_compile_once(device, backend):
    def fn(left, right, x):
        with left:
            doubled = torch.cat([x, x.sin()])
        with right:
            return (doubled.view(-1) * x.shape[0]).cos()

    streams = new_streams(device)
    compiled = annotated(fn, backend, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (5, 7):
            args = (leaf(rows, 3, device=device),)
            assert_close(
                results(lambda x: compiled(*streams, x), args), results(lambda x: fn(*NO_STREAMS, x), args)
            )


def test_random_numbers_are_drawn_in_the_order_of_the_code(device):
    def fn(left, right, x):
        with left:
            first = torch.rand_like(x)
        with right:
            second = torch.rand_like(x)
        with left:
            third = torch.rand_like(x)
        return first, second, third

    x = torch.ones(4, device=device)
    compiled = annotated(fn)
    compiled(*new_streams(device), x)
    torch.manual_seed(1)
    drawn = compiled(*new_streams(device), x)
    torch.manual_seed(1)
    assert_close(drawn, fn(*NO_STREAMS, x))


def test_dropouts_backward_uses_its_forwards_mask(device, backend):
    def fn(left, right, x):
        with left:
            first = torch.nn.functional.dropout(x)
        with right:
            return first + 2 * torch.nn.functional.dropout(x)

    x = torch.ones(256, device=device, requires_grad=True)
    output = annotated(fn, backend)(*new_streams(device), x)
    output.sum().backward()
    assert_close(x.grad, output.detach())
    assert output.unique().tolist() == [0, 2, 4, 6]


def test_backward_can_run_twice_and_after_other_calls(device, backend):
    def fn(x):
        with torch.Stream(device=device):
            wave = (x @ x).sin()
        return (wave @ x).sum()

    x, compiled = leaf(4, 4, device=device), annotated(fn, backend)
    first, _ = compiled(x), compiled(leaf(4, 4, device=device))
    torch.compile(torch.cos, backend="eager")(x)  # this empties torch's table of streams
    expected = torch.autograd.grad(((x @ x).sin() @ x).sum(), x)
    for _ in range(2):
        assert_close(torch.autograd.grad(first, x, retain_graph=True), expected, rtol=1e-4, atol=1e-4)


def test_plain_torch_compile_never_gets_our_graph_nor_we_its():
    (side,) = new_streams("cpu", 1)

    def fn(x):
        with side:
            return x.sin()

    with js.watch() as run:
        for compiled in (torch.compile(fn, backend="aot_eager"), annotated(fn), annotated(fn)):
            compiled(torch.ones(4))
    assert [(region.schedule.by_jointscope, region.calls) for region in run.regions] == [
        (False, 1),
        (True, 2),
    ]


def test_inductors_kernels_are_linked_in_every_piece(device):
    streams = new_streams(device)
    run = js.capture(
        annotated(lambda x: checkpointed(*streams, x, None), "inductor"), (leaf(4, 4, device=device),)
    )
    region = run.regions[0]
    working = [
        node
        for graph in (region.forward, region.backward)
        for node in graph.nodes
        if node.op.split(".")[-2:-1] in (["mm"], ["sin"], ["cos"])
    ]
    assert {node.stream for node in working} == {"streams[0]", "streams[1]"}
    assert all(node.kernels and node.kernels[0] in region.code for node in working)
    for node in working:
        code = region.forward_code if node in region.forward.nodes else region.backward_code
        assert node.kernels[0] in code.split("\n")[node.kernel_lines[0] - 1]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"fn": 3}, TypeError, "not 3"),
        ({"fn": torch.compile(lambda x: x)}, ValueError, "compiled already"),
        ({"backend": "eager"}, ValueError, '"inductor" or "aot_eager"'),
        ({"streams": 8}, ValueError, '"annotated", "auto" or None'),
        ({"backend": "aot_eager", "mode": "max-autotune"}, ValueError, "Inductor's"),
        ({"mode": "fastest"}, RuntimeError, "fastest"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        js.compile(**{"fn": torch.sin} | arguments)


@pytest.mark.parametrize("tensors", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_stream_of_another_device_is_refused(tensors):
    def fn(x):
        with torch.Stream(device="cpu"):
            return x.sin()

    with pytest.raises(
        Exception, match=rf"at test_stream_executor.py:\d+ belongs to cpu, but the tensors are on {tensors}"
    ):
        annotated(fn)(torch.ones(4, device=tensors))


def test_a_graph_that_cannot_be_cut_is_refused_but_runs_on_one_stream(device):
    (side,) = new_streams(device, 1)

    def fn(x):
        with side:
            return x.nonzero().sum()

    x = torch.ones(4, device=device)
    with pytest.raises(Exception, match=r"depends on the values in a tensor.*streams=None"):
        annotated(fn)(x)
    assert js.compile(fn, backend="aot_eager", fullgraph=True)(x) == 6


def test_under_trees_backward_gets_the_layouts_that_the_segments_save(device):
    """Compiled whole, these convolutions would be channels-last."""
    side = torch.Stream(device=device)
    first, second, third = layers = [torch.nn.Conv2d(64, 64, 3, padding=1).to(device) for _ in range(3)]

    def fn(x, stream):
        x = first(x).tanh()
        with stream:
            x = second(x).tanh()
        return third(x).square().mean()

    x, weights = torch.randn(2, 64, 8, 8, device=device), [each.weight for each in layers]
    compiled = annotated(lambda x: fn(x, side), "inductor", mode="reduce-overhead")
    found, expected = (torch.autograd.grad(each, weights) for each in (compiled(x), fn(x, NO_STREAMS[0])))
    assert_close(found, expected, atol=1e-4, rtol=1e-2)
