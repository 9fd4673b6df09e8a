"""Finds where the device waited for Python in a trace, and where Python waited for the device."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

from jointscope.internals import trace
from jointscope.internals.trace import Event
from jointscope.model.profile import Gap, Sync
from jointscope.model.source import Source
from jointscope.record.profile.places import Place, Places
from jointscope.record.profile.spans import Timed

_SHORTEST_GAP = 5_000  # nanoseconds; back-to-back kernels are a microsecond or two apart


def idle_times(spans: list[Timed], start: int, end: int) -> Iterator[tuple[int, int, bool]]:
    """When the device had no work, and whether that was because the next had not been launched."""
    for span in spans:
        if span.start > start:
            yield start, span.start, span.launched > start
        start = max(start, span.end)
    if end > start:
        yield start, end, True


def gaps(spans: list[Timed], events: list[Event], places: Places, origin: int, last: int) -> tuple[Gap, ...]:
    # Threads that only sleep, such as a progress bar's, are in the trace too.
    events = [each for each in events if any(map(_uses_torch, trace.descendants([each])))]
    found = []
    for start, end, is_late in idle_times(spans, origin, last):
        if is_late and end - start >= _SHORTEST_GAP:
            place = _busiest(events, places, start, end)
            activity = "the optimizer" if place.phase == "optimizer" else place.activity
            activity = "launching compiled kernels" if place.call else activity
            found.append(Gap((start - origin) / 1e9, (end - start) / 1e9, place.source, activity))
    return tuple(found)


def syncs(places: Places, origin: int, backlog: int) -> tuple[Sync, ...]:
    """The traced step began with an idle device. In a loop it would have a `backlog` of work."""
    waits: dict[tuple[Source | None, str], list[int]] = defaultdict(list)
    found = [each for each in places.of if each.kind == "driver" and each.name.endswith("Synchronize")]
    for event in sorted(found, key=attrgetter("start")):
        place = places.of[event]
        # A copy to pageable memory has done most of the waiting by the time that it synchronizes.
        whole = place.op or event
        waited = whole.end - whole.start + (0 if waits else max(0, backlog - (event.start - origin)))
        waits[place.source, place.op_name or place.activity].append(waited)
    return tuple(Sync(source, op, len(each), sum(each) / 1e9) for (source, op), each in waits.items())


def _uses_torch(event: Event) -> bool:
    return event.kind in ("op", "driver", "module")


def _busiest(events: list[Event], places: Places, start: int, end: int) -> Place:
    """The place of the innermost event that covers half of the time, or else of the one that covers most."""

    def overlap(event: Event) -> int:
        return min(event.end, end) - max(event.start, start)

    place = Place()
    while longest := max(events, key=overlap, default=None):
        if overlap(longest) <= 0:
            break
        place = places.of[longest]
        if 2 * overlap(longest) < end - start:
            break
        first, last = (bisect.bisect(longest.children, at, key=attrgetter("start")) for at in (start, end))
        events = longest.children[max(0, first - 1) : last]
    return place
