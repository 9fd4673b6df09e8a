"""The cudagraph tree as DOT, and the grouping, text and colours that its other views share."""

from collections import Counter, defaultdict
from collections.abc import Collection

from jointscope.model.cudagraphs import CudaGraphEvent, CudaGraphs, Recording
from jointscope.model.text import byte_size, count, graph_name
from jointscope.view import dot
from jointscope.view.colours import BLUE, GREEN, NEUTRAL, ORANGE, PINK
from jointscope.view.table import Quantity

PHASES = {"forward": BLUE, "backward": ORANGE, "inference": GREEN, "step": PINK}
KINDS = {"warm-up": "#F0E442", "record": "#D55E00", "replay": "#0072B2", "fallback": "#BBBBBB"}
CALL_COLUMNS = ("was", "recording", "took", "because")
_MAX_SIMILAR_SIBLINGS = 3
_HIGHLIGHT = {"penwidth": "3.5", "color": "#000000"}


def folded(tree: CudaGraphs) -> list[tuple[int | None, list[Recording]]]:
    """Each box's parent id and recordings. Many siblings that branched for one reason share a box."""
    children: dict[int | None, list[Recording]] = defaultdict(list)
    for node in tree.nodes:
        children[node.parent].append(node)
    boxes: list[tuple[int | None, list[Recording]]] = []
    pending: list[tuple[int | None, list[Recording]]] = [(None, children[None])]
    for parent, siblings in pending:
        similar: dict[object, list[Recording]] = defaultdict(list)
        for node in siblings:
            causes = frozenset(each.cause for each in node.mismatches)
            similar[node.phase, node.compile_id, node.part, causes].append(node)
        for nodes in similar.values():
            for group in [nodes] if len(nodes) > _MAX_SIMILAR_SIBLINGS else [[node] for node in nodes]:
                boxes.append((parent, group))
                pending.append((group[0].id, [child for node in group for child in children[node.id]]))
    return boxes


def _part_name(compile_id: str, part: int | None) -> str:
    return graph_name(compile_id) + (f", part {part}" if part else "")


def box_lines(group: list[Recording]) -> tuple[str, ...]:
    first = group[0]
    last = group[-1]
    heading = f"{len(group):,} × {first.phase}" if group[1:] else f"#{first.id} {first.phase}"
    when = f"step {first.step}" if first.step == last.step else f"steps {first.step} to {last.step}"
    reason = Counter(node.reason for node in group if node.mismatches).most_common(1)
    copied = sorted({node.copied_bytes for node in group})
    return (
        heading,
        _part_name(first.compile_id, first.part),
        "" if first.step is None else f"recorded in {when}",
        *(f"because {text}" for text, _ in reason),
        count(sum(node.replays for node in group), "replay")
        + (f", each copies {'up to ' * bool(copied[1:])}{byte_size(copied[-1])}" if copied[-1] else ""),
    )


def call_name(event: CudaGraphEvent) -> str:
    return f"{_part_name(event.compile_id, event.part)} {event.phase or 'call'}".removesuffix(" step").strip()


def call_row(event: CudaGraphEvent) -> tuple[str, ...]:
    recording = "" if event.recording is None else f"#{event.recording}"
    seconds = None if event.seconds is None else event.seconds / event.repeats
    took = "" if seconds is None else Quantity(f"{1e3 * seconds:,.2f} ms", seconds)
    return call_name(event), event.kind, recording, took, event.reason


def tree_to_dot(tree: CudaGraphs, highlighted: Collection[int | None] = ()) -> str:
    """`highlighted` has the ids of the recordings that a step went through."""
    drawing = dot.new_graph(f"cudagraph tree: {count(len(tree.nodes), 'recording')}")
    drawing.attr(rankdir="LR", ranksep="0.4")
    start = "start of a step" if tree.nodes else "no CUDA graph was recorded"
    hint = "" if tree.nodes or tree.events else 'that takes a GPU, mode="reduce-overhead" and two steps'
    drawing.node(
        "start", dot.label(start, hint, longest=80), shape="box", style="dotted,filled", fillcolor=NEUTRAL
    )
    for parent, group in folded(tree):
        first = group[0]
        emphasis = _HIGHLIGHT if any(node.id in highlighted for node in group) else {}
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
