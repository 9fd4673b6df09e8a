"""Draws the cudagraph tree."""

from collections.abc import Collection

from jointscope.model.cudagraphs import CudaGraphs
from jointscope.model.text import count
from jointscope.view import dot
from jointscope.view.colours import NEUTRAL
from jointscope.view.tree_text import PHASES, box_lines, folded

_LIT = {"penwidth": "3.5", "color": "#000000"}


def tree_to_dot(tree: CudaGraphs, lit: Collection[int | None] = ()) -> str:
    """`lit` has the ids of the recordings that a step went through."""
    drawing = dot.new_graph(f"cudagraph tree: {count(len(tree.nodes), 'recording')}")
    drawing.attr(rankdir="LR", ranksep="0.4")
    start = "start of a step" if tree.nodes else "no CUDA graph was recorded"
    hint = "" if tree.nodes or tree.events else 'that takes a GPU, mode="reduce-overhead" and two steps'
    drawing.node(
        "start", dot.label(start, hint, longest=80), shape="box", style="dotted,filled", fillcolor=NEUTRAL
    )
    for parent, group in folded(tree):
        first, emphasis = group[0], _LIT if any(node.id in lit for node in group) else {}
        stacked = {"peripheries": "2"} if group[1:] else {}
        drawing.node(
            f"r{first.id}",
            dot.label(*box_lines(group), longest=80),
            shape="box",
            tooltip=dot.tooltip(first.reason or " "),
            style="filled" if first.phase == "backward" else "rounded,filled",
            fillcolor=PHASES[first.phase],
            **emphasis,
            **stacked,
        )
        drawing.edge("start" if parent is None else f"r{parent}", f"r{first.id}", **emphasis)
    return str(drawing.source)
