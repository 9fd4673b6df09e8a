"""Which stream backward's nodes get, against torch's pass and against eager autograd."""

import pytest
import torch
from torch._functorch._aot_autograd import graph_capture
from torch.utils._python_dispatch import TorchDispatchMode

import jointscope as js
from jointscope.internals import fx_meta
from jointscope.internals.streams import stream_of
from jointscope.passes.streams.assign import assign_backward
from options import share
from programs.small import Cubed, leaf, ops
from programs.streams import random_program, twice


def sums(graph):
    labels = {output.node: output.label for output in graph.outputs}
    return {labels.get(node.name): node for node in graph.nodes if node.kind == "accumulation"}


@pytest.mark.parametrize("ours", [False, True])
def test_two_streams_that_compute_the_same_sum(device, ours):
    fn, args = twice(device)
    compiled = (
        js.compile(fn, backend="aot_eager", streams="annotated")
        if ours
        else torch.compile(fn, backend="aot_eager")
    )
    joint = js.capture(compiled, args).regions[0].joint
    products = [node for node in ops(joint) if node.phase == "backward" and "mul" in node.op]
    assert [(node.stream, node.stream_rule) for node in products] == [
        ("second", "forward op"),
        ("first", "forward op"),
    ]
    assert [joint.node(node.partner).stream for node in products] == ["second", "first"]
    of_x, of_y = sorted(
        (node for node in joint.nodes if node.kind == "accumulation"), key=lambda node: not node.stream
    )
    assert (of_x.stream, of_x.stream_rule) == (joint.node(of_x.inputs[0]).stream, "first argument")
    assert (of_y.stream, of_y.stream_rule) == (None, "unassigned")
    assert (of_x.eager_stream, of_y.eager_stream) == ("first", "first")
    for text in ("as its forward op", "as its first argument", "no stream assigned", "eager: on first"):
        assert text in joint.to_dot()


class Compared(Exception):
    pass


@pytest.mark.parametrize("batch", share(range(10), 1))
def test_our_assignment_equals_torchs(batch, monkeypatch):
    torchs_pass, rules = graph_capture.assign_backward_streams, set()

    def compare(joint):
        torchs_pass(joint)
        backward = [
            node
            for node in joint.graph.nodes
            if node.op == "call_function" and fx_meta.tagged_phase(node) == "backward"
        ]
        theirs = list(map(stream_of, backward))
        for node in backward:
            node.meta.pop("custom", None)
        assign_backward(joint.graph)
        assert list(map(stream_of, backward)) == theirs, seed
        rules.update(node.meta["jointscope_rule"] for node in backward)
        raise Compared

    monkeypatch.setattr(graph_capture, "assign_backward_streams", compare)
    streams = [torch.Stream(device="cpu") for _ in range(3)]
    for seed in range(20 * batch, 20 * (batch + 1)):
        torch.compiler.reset()
        with pytest.raises(Exception, match="Compared"):
            torch.compile(random_program(seed, streams), backend="aot_eager", fullgraph=True)(
                leaf(4, 4), leaf(4, 4)
            )
    assert rules == {"forward op", "first user", "first argument", "unassigned"}


def test_a_functions_backward_takes_the_stream_of_its_call(device):
    side = torch.Stream(device=device)

    def fn(x):
        with side:
            cubed = Cubed.apply(x)
        return cubed.sin()

    run = js.capture(js.compile(fn, backend="aot_eager", streams="annotated"), (leaf(4, device=device),))
    body = [node for node in ops(run.regions[0].joint) if node.phase == "backward" and node.functions]
    assert [node.stream for node in body] == ["side"] * 3


def handed_on(left, middle, right):
    """`shifted` gets two gradients, and passes their sum on without an op of its own."""

    def fn(x):
        with left:
            wave = x.sin()
        with middle:
            shifted = wave + 1
        with right:
            return shifted.cos() * shifted.exp()

    return fn


def eager_stream_of_the_sum(device):
    streams = [torch.Stream(device=device) for _ in range(3)]
    fn, x = handed_on(*streams), leaf(4, device=device)
    run = js.capture(js.compile(fn, backend="aot_eager", streams="annotated"), (x,))
    (total,) = sums(run.regions[0].joint).values()
    assert (total.stream, total.stream_rule) == ("left", "first user")
    return total.eager_stream, dict(zip(("left", "middle", "right"), streams, strict=True)), fn, x


def test_eager_adds_on_the_stream_of_an_op_that_backward_skips():
    assert eager_stream_of_the_sum("cpu")[0] == "middle"


@pytest.mark.gpu
def test_eager_autograd_really_uses_that_stream():
    label, streams, fn, x = eager_stream_of_the_sum("cuda")
    added_on = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "add" in str(op):
                added_on.append(torch.accelerator.current_stream().stream_id)
            return op(*args, **(kwargs or {}))

    loss = fn(x).sum()
    with Spy():
        loss.backward()
    assert added_on == [streams[label].stream_id]
