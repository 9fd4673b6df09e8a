"""Draws the cudagraph tree."""

from collections import Counter, defaultdict
from collections.abc import Collection

from jointscope.model.cudagraphs import CudaGraphs, Recording
from jointscope.model.text import byte_size, count
from jointscope.view import dot
from jointscope.view.colours import BLUE, GREEN, NEUTRAL, ORANGE, PINK

_STYLES = {
    "forward": {"style": "rounded,filled", "fillcolor": BLUE},
    "backward": {"style": "filled", "fillcolor": ORANGE},
    "inference": {"style": "rounded,filled", "fillcolor": GREEN},
    "step": {"style": "rounded,filled", "fillcolor": PINK},
}
_LIT = {"penwidth": "3.5", "color": "#000000"}
_MAX_LIKE_SIBLINGS = 3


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
            _label(group),
            shape="box",
            tooltip=dot.tooltip(first.reason or " "),
            **_STYLES[first.phase],
            **emphasis,
            **stacked,
        )
        drawing.edge("start" if parent is None else f"r{parent}", f"r{first.id}", **emphasis)
    return str(drawing.source)


def folded(tree: CudaGraphs) -> list[tuple[int | None, list[Recording]]]:
    """Boxes, each with the first id of its parent's. Many siblings that branched for one reason share one."""
    children: dict[int | None, list[Recording]] = defaultdict(list)
    for node in tree.nodes:
        children[node.parent].append(node)
    boxes: list[tuple[int | None, list[Recording]]] = []
    pending: list[tuple[int | None, list[Recording]]] = [(None, children[None])]
    for parent, siblings in pending:
        alike: dict[object, list[Recording]] = defaultdict(list)
        for node in siblings:
            alike[
                node.phase, node.compile_id, node.part, frozenset(each.cause for each in node.mismatches)
            ].append(node)
        for nodes in alike.values():
            for group in [nodes] if len(nodes) > _MAX_LIKE_SIBLINGS else [[node] for node in nodes]:
                boxes.append((parent, group))
                pending.append((group[0].id, [child for node in group for child in children[node.id]]))
    return boxes


def graph_name(compile_id: str, part: int | None) -> str:
    name = f"region {compile_id}" if compile_id[:1].isdigit() else compile_id
    return name if not part else f"{name}, part {part}"


def _label(group: list[Recording]) -> str:
    first, last = group[0], group[-1]
    heading = f"{len(group):,} × {first.phase}" if group[1:] else f"#{first.id} {first.phase}"
    when = f"step {first.step}" if first.step == last.step else f"steps {first.step} to {last.step}"
    reason = Counter(node.reason for node in group if node.mismatches).most_common(1)
    copied = sorted({node.copied_bytes for node in group})
    return dot.label(
        heading,
        graph_name(first.compile_id, first.part),
        "" if first.step is None else f"recorded in {when}",
        *(f"because {text}" for text, _ in reason),
        count(sum(node.replays for node in group), "replay")
        + (f", each copies {'up to ' * bool(copied[1:])}{byte_size(copied[-1])}" if copied[-1] else ""),
        longest=80,
    )
