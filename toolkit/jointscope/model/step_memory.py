"""The peak of a whole step's memory, and what is alive at it."""

from collections.abc import Iterable, Iterator, Sequence

from jointscope.model.profile import MEMORY_ROLES, Allocation, MemoryRole


def changes(allocations: Iterable[Allocation]) -> Iterator[tuple[float, int, MemoryRole]]:
    """The time, the bytes and the role of each allocation and of each free, which is negative, in order."""
    events = []
    for each in allocations:
        events.append((each.start, each.nbytes, each.role))
        if each.end is not None:
            events.append((each.end, -each.nbytes, each.role))
    return iter(sorted(events))


def peak(allocations: Iterable[Allocation]) -> tuple[float, int]:
    """When the most is allocated, and how much."""
    level, highest = 0, (0.0, 0)
    for time, nbytes, _ in changes(allocations):
        level += nbytes
        if level > highest[1]:
            highest = time, level
    return highest


def alive_at_peak(allocations: Sequence[Allocation]) -> list[Allocation]:
    time, _ = peak(allocations)
    return [each for each in allocations if each.start <= time and (each.end is None or time < each.end)]


def peak_by_role(allocations: Sequence[Allocation]) -> dict[MemoryRole, int]:
    found = dict.fromkeys(MEMORY_ROLES, 0)
    for each in alive_at_peak(allocations):
        found[each.role] += each.nbytes
    return found


def peak_above_start(allocations: Sequence[Allocation]) -> int:
    return peak(allocations)[1] - sum(each.nbytes for each in allocations if not each.start)
