"""Draws the cudagraph tree."""

from jointscope.model.records import CudaGraphs
from jointscope.view import dot
from jointscope.view.colours import BLUE, GREEN, NEUTRAL, ORANGE
from jointscope.view.text import count

_STYLES = {
    "forward": {"shape": "box", "style": "rounded,filled", "fillcolor": BLUE},
    "backward": {"shape": "box", "style": "filled", "fillcolor": ORANGE},
    "inference": {"shape": "box", "style": "rounded,filled", "fillcolor": GREEN},
}


def tree_to_dot(tree: CudaGraphs) -> str:
    drawing = dot.new_graph(f"cudagraph tree: {count(len(tree.nodes), 'recording')}")
    drawing.attr(rankdir="LR", ranksep="0.4")
    start = "start of a step" if tree.nodes else "no CUDA graph was recorded"
    hint = "" if tree.nodes else 'that takes a GPU, mode="reduce-overhead" and two steps'
    drawing.node(
        "start", dot.label(start, hint, longest=80), shape="box", style="dotted,filled", fillcolor=NEUTRAL
    )
    recorded_in = {event.recording: event.step for event in tree.events if event.kind == "record"}
    for node in tree.nodes:
        text = dot.label(
            f"#{node.id} {node.phase}",
            f"region {node.compile_id}",
            f"recorded in step {recorded_in[node.id]}" if node.id in recorded_in else "",
            count(node.replays, "replay"),
        )
        drawing.node(f"r{node.id}", text, **_STYLES[node.phase])
        drawing.edge("start" if node.parent is None else f"r{node.parent}", f"r{node.id}")
    return str(drawing.source)
