import re

import pytest
import torch

import jointscope as js
from programs.small import leaf, ops


def two_streams(device):
    left, right = torch.Stream(device=device), torch.Stream(device=device)

    def fn(x, y):
        with left:
            doubled = 2 * x
        with right:
            return doubled + y

    return fn


def test_each_stream_has_its_label_and_colour(device, backend):
    run = js.capture(two_streams(device), (leaf(4, device=device), leaf(4, device=device)), backend=backend)
    joint = run.regions[0].joint
    assert (joint.node("mul").stream, joint.node("add").stream) == ("left", "right")
    assert {node.stream for node in ops(joint) if node.phase == "backward" and "mul" in node.op} == {"left"}
    fills = [re.search(rf"<b>{name}</b>.*fillcolor=\"(#\w+)", joint.to_dot())[1] for name in ("mul", "add")]
    assert len({*fills, "#FFFFFF"}) == 3
    assert all(fill.lower() in joint.to_svg() for fill in fills)


def test_a_label_holds_across_frames(device):
    streams = [torch.Stream(device=device), torch.Stream(device=device)]

    def fn(x):
        with streams[0]:
            x = x.sin()
        torch._dynamo.graph_break()
        with streams[1]:
            x = x.cos()
        with streams[0]:
            return x.exp()

    first, second = js.capture(fn, (torch.randn(4, device=device),), backend="aot_eager").regions
    assert first.forward.node("sin").stream == second.forward.node("exp").stream == "streams[0]"
    assert second.forward.node("cos").stream == "streams[1]"


def test_annotations_by_hand_count_as_streams():
    def fn(x):
        with torch.fx.traceback.annotate({"stream": 1}):
            doubled = 2 * x
        return doubled.sin()

    joint = js.capture(fn, (leaf(4),), backend="aot_eager").regions[0].joint
    assert (joint.node("mul").stream, joint.node("sin").stream) == ("stream 1", None)


@pytest.mark.gpu
def test_events_are_edges_from_producer_to_consumer():
    left, right, done = torch.Stream(), torch.Stream(), torch.Event()

    def fn(x, y):
        with left:
            doubled = 2 * x
            done.record()
        with right:
            done.wait()
            return doubled + y

    joint = (
        js.capture(fn, (leaf(4, device="cuda"), leaf(4, device="cuda")), backend="aot_eager").regions[0].joint
    )
    chain = [joint.node("add")]
    for _ in range(3):
        chain.append(joint.node(chain[-1].waits_for[0]))
    assert [(node.op.split(".")[1], node.stream) for node in reversed(chain)] == [
        ("mul", "left"),
        ("record_event", "left"),
        ("wait_event", "right"),
        ("add", "right"),
    ]
    assert "event edge" in joint.to_svg()
