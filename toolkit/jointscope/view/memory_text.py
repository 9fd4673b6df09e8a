"""The labels and colours that all views of a memory timeline share."""

from collections import defaultdict

from jointscope.analysis.timeline import ROLES, LiveBlock, Timeline
from jointscope.model.text import tensor_type
from jointscope.view.colours import BLUE, GREEN, ORANGE, OVERFLOW, PINK

FILLS = dict(zip(ROLES, (ORANGE, PINK, GREEN, BLUE, OVERFLOW), strict=True))
MAX_BARS = 7


def alive(timeline: Timeline) -> list[tuple[str, int, LiveBlock | None]]:
    """A label, bytes and an example for the largest groups of similar tensors at the peak, and the rest."""
    similar: dict[tuple[object, ...], list[LiveBlock]] = defaultdict(list)
    for each in timeline.at_peak:
        similar[each.role, each.node.source, each.nbytes].append(each)
    groups = sorted(similar.values(), key=lambda group: -len(group) * group[0].nbytes)
    bars = [(_label(group), len(group) * group[0].nbytes, group[0]) for group in groups[:MAX_BARS]]
    rest = [each.nbytes for group in groups[MAX_BARS:] for each in group]
    return [*bars, *[(f"{len(rest)} more", sum(rest), None)] * bool(rest)]


def _label(group: list[LiveBlock]) -> str:
    node = group[0].node
    tensor = tensor_type(node.dtype, node.shape) or node.name
    return f"{f'{len(group)} × ' * (len(group) > 1)}{tensor}{f' at {node.source}' * bool(node.source)}"
