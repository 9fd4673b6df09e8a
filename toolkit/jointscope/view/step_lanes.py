"""What the plot, the trace and the explorer all draw of a step: lanes of spans, layers and memory levels."""

import re
from collections import defaultdict
from itertools import groupby
from operator import attrgetter, itemgetter

from jointscope.model import step_memory
from jointscope.model.profile import MemoryRole, Profile, Span
from jointscope.view.colours import BLUE, GREEN, ORANGE, OVERFLOW, PINK, YELLOW

PHASE_FILLS = {"forward": BLUE, "backward": ORANGE, "recompute": PINK, "optimizer": YELLOW, "other": OVERFLOW}
# From the bottom up, so that what stays level lies flat. A role has the colour of the phase that makes it.
ROLE_FILLS: dict[MemoryRole, str] = {
    "parameter": GREEN,
    "optimizer": YELLOW,
    "other": "#666666",
    "gradient": ORANGE,
    "saved": BLUE,
    "output": "#0072B2",
    "temporary": OVERFLOW,
}
# On one stream, a kernel may start this long before the previous one has ended.
_OVERLAP_SECONDS = 5e-6


def phase_of(span: Span) -> str:
    return "recompute" if span.recomputed else span.phase


def lanes(profile: Profile) -> list[tuple[str, list[Span]]]:
    """Each stream's spans in order. Those that run at once, as in a CUDA graph, get further lanes."""
    streams: dict[str, list[list[Span]]] = defaultdict(list)
    for span in sorted(profile.spans, key=attrgetter("start")):
        rows = streams[span.stream]
        latest = span.start + min(_OVERLAP_SECONDS, span.seconds / 2)
        if row := next((row for row in rows if row[-1].end <= latest), None):
            row.append(span)
        else:
            rows.append([span])
    return [
        ("at the same time" if at else stream or "ops", row)
        for stream, rows in streams.items()
        for at, row in enumerate(rows)
    ]


def layers(profile: Profile) -> list[tuple[str, float, float]]:
    """The name, start and end of each stretch of compute in one layer: h.3 for h.3.mlp.fc."""

    def layer(span: Span) -> tuple[str, str]:
        name = "optimizer" if span.phase == "optimizer" else span.module or ""
        return re.sub(r"((?:^|\.)\d+)\..*", r"\1", name), span.phase

    named = (span for span in profile.spans if span.kind == "compute" and layer(span)[0])
    found: list[tuple[str, float, float]] = []
    for (name, _), (*spans,) in groupby(sorted(named, key=attrgetter("start")), layer):
        start = max(spans[0].start, found[-1][2] if found else 0.0)
        if (end := max(span.end for span in spans)) > start:
            found.append((name, start, end))
    return found


def levels(profile: Profile) -> tuple[list[float], dict[MemoryRole, list[int]]]:
    """The times at which memory changes, and the bytes of each role from then on."""
    used = {each.role for each in profile.allocations}
    now = {role: 0 for role in ROLE_FILLS if role in used}
    times: list[float] = []
    found: dict[MemoryRole, list[int]] = {role: [] for role in now}
    for time, events in groupby(step_memory.changes(profile.allocations), itemgetter(0)):
        for _, nbytes, role in events:
            now[role] += nbytes
        times.append(time)
        for role, level in found.items():
            level.append(now[role])
    return times, found
