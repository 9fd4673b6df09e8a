"""Adds up a step's time: by phase, module, line or kernel, by FX node, and what collectives leave exposed."""

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import attrgetter
from typing import Literal, TypeVar

from jointscope.analysis.folding import wildcard_indices
from jointscope.model.profile import Profile, Span
from jointscope.model.records import Run, Stage

TimeKey = Literal["phase", "region", "module", "line", "op", "kernel"]
Item = TypeVar("Item")
Name = TypeVar("Name")

NAME_OF: dict[TimeKey, Callable[[Span], str | None]] = {
    "phase": lambda span: span.phase,
    "region": lambda span: span.region,
    "module": lambda span: span.module or None,
    "line": lambda span: str(span.source) if span.source else None,
    "op": lambda span: span.op or None,
    "kernel": lambda span: span.name,
}


@dataclass(frozen=True)
class Collective(Span):
    """A collective's span. For `exposed_seconds` of it, no compute ran beside it."""

    exposed_seconds: float = 0.0


def grouped(
    items: Iterable[Item], name_of: Callable[[Item], Name], amount: str = "seconds"
) -> dict[Name, list[Item]]:
    """The items of each name, starting with the group whose attribute `amount` adds up to the most."""
    groups = defaultdict(list)
    for each in items:
        groups[name_of(each)].append(each)
    return dict(sorted(groups.items(), key=lambda group: -sum(map(attrgetter(amount), group[1]))))


def total(spans: Iterable[Span]) -> float:
    return sum((span.seconds for span in spans), 0.0)


def part_of(span: Span) -> str:
    """A coarse name for summaries: h.3.mlp.fc becomes h.*.mlp. Outside modules it is the line or phase."""
    if span.kind == "collective":
        return "collectives"
    if span.phase == "optimizer":
        return "optimizer"
    if span.module:
        return re.sub(r"(\*\.[^.*]+)\.[^*]*$", r"\1", wildcard_indices(span.module))
    return str(span.source) if span.source else f"{span.phase}, in no module"


def idle_scale(profile: Profile) -> float:
    """What to multiply a gap by, to undo the profiler's stretching."""
    stretched = sum(gap.seconds for gap in profile.gaps)
    return profile.idle_seconds / stretched if stretched else 0.0


def _busy_until(spans: Iterable[Span]) -> Callable[[float], float]:
    """A function from a time to how long, before it, any of the spans was running."""
    starts: list[float] = []  # of disjoint intervals
    ends: list[float] = []
    for span in sorted(spans, key=attrgetter("start")):
        if ends and span.start <= ends[-1]:
            ends[-1] = max(ends[-1], span.end)
        else:
            starts.append(span.start)
            ends.append(span.end)
    before = [0.0, *accumulate(end - start for start, end in zip(starts, ends, strict=True))]

    def busy_until(time: float) -> float:
        begun = bisect.bisect(starts, time)
        return before[begun] - max(0.0, ends[begun - 1] - time) if begun else 0.0

    return busy_until


def unstretched(profile: Profile) -> Profile:
    """Shrinks all pauses between spans by one factor, so that they add up to `idle_seconds`.

    Under the profiler, a step that keeps a GPU busy can look mostly idle.
    """
    if not (profile.spans and profile.seconds):
        return profile
    busy_until, end = _busy_until(profile.spans), end_of(profile)
    if (idle := end - busy_until(end)) <= profile.idle_seconds:
        return profile
    factor = max(profile.idle_seconds / idle, 1e-3)  # above 0, to keep allocations in order

    def moved(time: float) -> float:
        return factor * time + (1 - factor) * busy_until(time)

    return replace(
        profile,
        spans=tuple(replace(span, start=moved(span.start)) for span in profile.spans),
        gaps=tuple(
            replace(gap, start=moved(gap.start), seconds=factor * gap.seconds) for gap in profile.gaps
        ),
        allocations=tuple(
            replace(each, start=moved(each.start), end=each.end and moved(each.end))
            for each in profile.allocations
        ),
    )


def end_of(profile: Profile) -> float:
    """Where its axis ends. An estimate's last allocation gets a place too."""
    times = [span.end for span in profile.spans] + [gap.start + gap.seconds for gap in profile.gaps]
    times += (each.end or each.start for each in profile.allocations)
    return (max(times, default=0.0) + profile.is_estimate) or 1.0


def collectives(spans: Sequence[Span]) -> list[Collective]:
    computed_until = _busy_until(each for each in spans if each.kind == "compute")

    def exposed(span: Span) -> float:
        return max(0.0, span.seconds - (computed_until(span.end) - computed_until(span.start)))

    found = (span for span in spans if span.kind == "collective")
    return [Collective(**vars(span), exposed_seconds=exposed(span)) for span in found]


def node_seconds(run: Run, index: int, stage: Stage) -> dict[str, float] | None:
    """The time of the spans that each node is in, over all calls. None if the run has no spans.

    The nodes of a fused kernel each get its whole time. A Dynamo node gets that of all it was lowered to.
    """
    if not (run.profile and run.profile.spans):
        return None
    region = run.regions[index]
    lowered = {"forward": region.forward, "backward": region.backward} if stage == "dynamo" else {}
    origins = {(side, node.name): node.origin for side, it in lowered.items() if it for node in it.nodes}
    seconds: dict[str, float] = defaultdict(float)
    for span in run.profile.spans:
        if span.graph and span.graph.index == index:
            side = span.graph.stage
            if side == stage or (stage == "joint" and side != "dynamo"):
                names = set(span.nodes)
            else:
                names = {origin for name in span.nodes if (origin := origins.get((side, name)))}
            for name in names:
                seconds[name] += span.seconds
    return dict(seconds)
