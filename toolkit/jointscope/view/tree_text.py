"""The grouping, text and colours that all views of a cudagraph tree share."""

from collections import Counter, defaultdict

from jointscope.model.cudagraphs import CudaGraphEvent, CudaGraphs, Recording
from jointscope.model.text import byte_size, count
from jointscope.view.colours import BLUE, GREEN, ORANGE, PINK
from jointscope.view.table import Quantity

PHASES = {"forward": BLUE, "backward": ORANGE, "inference": GREEN, "step": PINK}
KINDS = {"warm-up": "#F0E442", "record": "#D55E00", "replay": "#0072B2", "fallback": "#BBBBBB"}
CALL_COLUMNS = ("was", "recording", "took", "because")
_MAX_SIMILAR_SIBLINGS = 3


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


def graph_name(compile_id: str, part: int | None) -> str:
    name = f"region {compile_id}" if compile_id[:1].isdigit() else compile_id
    return name if not part else f"{name}, part {part}"


def box_lines(group: list[Recording]) -> tuple[str, ...]:
    first, last = group[0], group[-1]
    heading = f"{len(group):,} × {first.phase}" if group[1:] else f"#{first.id} {first.phase}"
    when = f"step {first.step}" if first.step == last.step else f"steps {first.step} to {last.step}"
    reason = Counter(node.reason for node in group if node.mismatches).most_common(1)
    copied = sorted({node.copied_bytes for node in group})
    return (
        heading,
        graph_name(first.compile_id, first.part),
        "" if first.step is None else f"recorded in {when}",
        *(f"because {text}" for text, _ in reason),
        count(sum(node.replays for node in group), "replay")
        + (f", each copies {'up to ' * bool(copied[1:])}{byte_size(copied[-1])}" if copied[-1] else ""),
    )


def call_name(event: CudaGraphEvent) -> str:
    return f"{graph_name(event.compile_id, event.part)} {event.phase or 'call'}".removesuffix(" step").strip()


def call_row(event: CudaGraphEvent) -> tuple[str, ...]:
    recording = "" if event.recording is None else f"#{event.recording}"
    seconds = None if event.seconds is None else event.seconds / event.repeats
    took = "" if seconds is None else Quantity(f"{1e3 * seconds:,.2f} ms", seconds)
    return call_name(event), event.kind, recording, took, event.reason
