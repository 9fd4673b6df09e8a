"""The bars and colours that every view of a memory timeline uses."""

from collections import defaultdict

from jointscope.analysis.timeline import ROLES, Held, Timeline
from jointscope.model.text import tensor_type
from jointscope.view.colours import BLUE, GREEN, ORANGE, OVERFLOW, PINK

FILLS = dict(zip(ROLES, (ORANGE, PINK, GREEN, BLUE, OVERFLOW), strict=True))
MAX_BARS = 7


def alive(timeline: Timeline) -> list[tuple[str, int, Held | None]]:
    """Like blocks at the peak, largest first: a label, their bytes and one of them. Then all the others."""
    alike: dict[tuple[object, ...], list[Held]] = defaultdict(list)
    for each in timeline.at_peak:
        alike[each.role, each.node.source, each.nbytes].append(each)
    groups = sorted(alike.values(), key=lambda group: -len(group) * group[0].nbytes)
    bars = [(_label(group), len(group) * group[0].nbytes, group[0]) for group in groups[:MAX_BARS]]
    rest = [each.nbytes for group in groups[MAX_BARS:] for each in group]
    return [*bars, *[(f"{len(rest)} more", sum(rest), None)] * bool(rest)]


def _label(group: list[Held]) -> str:
    node = group[0].node
    tensor = tensor_type(node.dtype, node.shape) or node.name
    return f"{f'{len(group)} × ' * (len(group) > 1)}{tensor}{f' at {node.source}' * bool(node.source)}"
