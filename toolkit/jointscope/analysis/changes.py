"""Compares two runs. Node names, compile ids and line numbers are unstable, so none is compared."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from jointscope.analysis.folding import wildcard_indices
from jointscope.analysis.timeline import timeline
from jointscope.model import step_memory
from jointscope.model.profile import Allocation, Profile, Span
from jointscope.model.records import Finding, Region, Run, op_counts
from jointscope.model.text import tensor_type

WHOLE_STEP = "(whole step)"
_MIN_SIMILARITY = 0.3  # the fraction of ops that two differently named regions must share to be paired
_PEAK_NOISE = 0.01
# A time has changed if it is off by this share of itself, this share of the step, and this many seconds.
_GPU_NOISE = 0.05, 0.005, 50e-6
_CPU_NOISE = 0.3, 0.03, 3e-3
_MEASURED_PEAKS = ("measured peak", "step's peak")
_Amounts = Counter[tuple[str, str]]  # by a Change's `what` and `where`
_Parts = defaultdict[tuple[str, str], float]  # the same, for what a profile measured


@dataclass(frozen=True)
class Change:
    """How much of `what` each run has. None where it was not measured."""

    what: str
    where: str
    a: float | None
    b: float | None


@dataclass(frozen=True)
class RegionChange:
    """One of the two is None for a region that the other run lacks."""

    a: Region | None
    b: Region | None


@dataclass(frozen=True)
class Changes:
    totals: tuple[Change, ...]
    regions: tuple[RegionChange, ...]
    ops: tuple[Change, ...]
    saved: tuple[Change, ...]
    new_findings: tuple[Finding, ...]
    gone_findings: tuple[Finding, ...]
    time: tuple[Change, ...] = ()
    memory: tuple[Change, ...] = ()

    def __bool__(self) -> bool:
        """Whether the runs differ. Measured peaks within 1% count as equal, and times never count."""
        differs = any(
            abs(each.a - each.b) > (_PEAK_NOISE * each.a if each.what in _MEASURED_PEAKS else 0)
            for each in self.totals
            if each.a is not None and each.b is not None and each.what != "step time"
        )
        return differs or any((self.regions, self.ops, self.saved, self.new_findings, self.gone_findings))


class _Op(NamedTuple):
    op: str
    phase: str
    module: str
    tensor: str
    stream: str
    reads: tuple[str, ...]


def changes(a: Run, b: Run) -> Changes:
    ops = [[Counter(_ops(region)) for region in run.regions] for run in (a, b)]
    totals_b = _totals(b)
    totals = [Change(what, "", total, totals_b[what]) for what, total in _totals(a).items()]
    time: list[Change] = []
    memory: list[Change] = []
    if a.profile or b.profile:
        peaks = [_step_peak(run.profile) for run in (a, b)]
        seconds = [run.profile.seconds if run.profile and run.profile.spans else None for run in (a, b)]
        totals += (Change("step time", "", *seconds), Change("step's peak", "", *peaks))
        if a.profile and b.profile and all(seconds):
            time = _changed_times(a.profile, b.profile, on_cpu="cpu" in (a.device, b.device))
        if a.profile and b.profile and all(peaks):
            noise = _PEAK_NOISE * max(filter(None, peaks))
            memory = _changed_parts(_at_peak(a.profile), _at_peak(b.profile), lambda x, y: abs(x - y) > noise)
    return Changes(
        tuple(totals),
        tuple(_regions(a, b, *ops)),
        tuple(_changed_ops(*(sum(per_region, Counter()) for per_region in ops))),
        tuple(_differences(_saved(a), _saved(b))),
        _only_in(b, a),
        _only_in(a, b),
        tuple(time),
        tuple(memory),
    )


def op_count(region: Region) -> int:
    return sum(filter(None, op_counts(region)))


def _totals(run: Run) -> dict[str, int | None]:
    peaks = [each.peak_bytes for each in map(timeline, run.regions) if each]
    return {
        "regions": len(run.regions),
        "ops": sum(map(op_count, run.regions)),
        "CUDA graphs": len(run.cudagraphs.nodes),
        "findings": len(run.findings),
        "saved activations": sum(region.activation_bytes for region in run.regions),
        "timeline's peak": max(peaks, default=None),
        "measured peak": run.peak_bytes,
    }


def _ops(region: Region) -> Iterator[_Op]:
    for graph in filter(None, (region.forward or region.dynamo, region.backward)):
        producers = {node.name: node.op if node.computes else "an input" for node in graph.nodes}
        for node in graph.nodes:
            if node.computes:
                reads = tuple(producers.get(name, "") for name in node.inputs)
                phase = "backward" if graph is region.backward else "forward"
                op = node.launch.name if node.launch else node.op
                # Symbolic sizes such as s77 are numbered differently in each run.
                tensor = re.sub(r"\b([su])\d+", r"\1", tensor_type(node.dtype, node.shape))
                yield _Op(op, phase, node.module or "", tensor, node.stream or "", reads)


def _layer_pattern(module: str) -> str:
    return wildcard_indices(f".{module}")[1:]  # the dot makes a leading index match, as in a Sequential


def _regions(a: Run, b: Run, ops_a: list[Counter[_Op]], ops_b: list[Counter[_Op]]) -> Iterator[RegionChange]:
    """Pairs the regions of two runs, the most similar first, and yields those that differ."""
    kinds_a = [Counter(op[:3] for op in each.elements()) for each in ops_a]
    kinds_b = [Counter(op[:3] for op in each.elements()) for each in ops_b]

    def similarity(at: int, other: int) -> tuple[bool, float]:
        share = (kinds_a[at] & kinds_b[other]).total() / ((kinds_a[at] | kinds_b[other]).total() or 1)
        names = (re.sub(r"\d+", "", region.name) for region in (a.regions[at], b.regions[other]))
        return ops_a[at] == ops_b[other], share + _MIN_SIMILARITY * (len(set(names)) == 1)

    scores = {(at, other): similarity(at, other) for at in range(len(ops_a)) for other in range(len(ops_b))}
    partners: dict[int, int] = {}
    for at, other in sorted(scores, key=scores.__getitem__, reverse=True):
        if (
            scores[at, other] >= (False, _MIN_SIMILARITY)
            and at not in partners
            and other not in partners.values()
        ):
            partners[at] = other
    for at, region in enumerate(a.regions):
        if at not in partners:
            yield RegionChange(region, None)
        elif ops_a[at] != ops_b[partners[at]] or region.backend != b.regions[partners[at]].backend:
            yield RegionChange(region, b.regions[partners[at]])
    yield from (RegionChange(None, each) for at, each in enumerate(b.regions) if at not in partners.values())


def _changed_ops(a: Counter[_Op], b: Counter[_Op]) -> list[Change]:
    """Describes each changed op in the least detail that differs: its name, its tensor, or its inputs."""
    describers: list[Callable[[_Op], str]] = [
        lambda op: op.op,
        lambda op: f"{op.op} {op.tensor}{f' on {op.stream}' * bool(op.stream)}",
        lambda op: f"{op.op} of {', '.join(op.reads)}",
    ]
    groups: dict[tuple[str, ...], tuple[list[_Op], list[_Op]]] = defaultdict(lambda: ([], []))
    for side, ops in enumerate((a, b)):
        for op in ops.elements():
            groups[op[:3]][side].append(op)
    found: list[tuple[_Amounts, _Amounts]] = [(Counter(), Counter()) for _ in describers]
    for (_, phase, module), (ops_a, ops_b) in groups.items():
        where = f"{phase} of {_layer_pattern(module)}" if module else phase
        for describe, (total_a, total_b) in zip(describers, found, strict=True):
            if Counter(map(describe, ops_a)) != Counter(map(describe, ops_b)):
                total_a.update((describe(op), where) for op in ops_a)
                total_b.update((describe(op), where) for op in ops_b)
                break
    # Adding or removing an op also changes its users' inputs, so report inputs only if nothing else differs.
    rows = [row for pair in found[:2] for row in _differences(*pair)] or _differences(*found[2])
    rest = Change("the same ops, but in other layers", "", (a - b).total(), (b - a).total())
    return rows or [rest] * (a != b)


def _saved(run: Run) -> _Amounts:
    found: _Amounts = Counter()
    for each in (each for region in run.regions for each in region.saved if each.kind == "activation"):
        place = _layer_pattern(each.module) if each.module else each.source.text if each.source else ""
        found[place, "on the host" * each.on_host] += each.nbytes
    return found


def _step_peak(profile: Profile | None) -> int | None:
    return step_memory.peak(profile.allocations)[1] if profile and profile.allocations else None


def _part(each: Span | Allocation) -> str:
    return each.module or (each.source.text if each.source else "") or "(no module)"


def _at_peak(profile: Profile) -> _Parts:
    found: _Parts = defaultdict(int)
    for each in step_memory.alive_at_peak(profile.allocations):
        found[_part(each), each.role] += each.nbytes
    return found


def _by_part(profile: Profile, amount: Callable[[Span], float]) -> _Parts:
    found: _Parts = defaultdict(float)
    for span in profile.spans:
        special = (
            "(optimizer)" if span.phase == "optimizer" else "(collectives)" * (span.kind == "collective")
        )
        found[special or _part(span), ""] += amount(span)
    return found


def _changed_times(a: Profile, b: Profile, on_cpu: bool) -> list[Change]:
    share, share_of_step, seconds = _CPU_NOISE if on_cpu else _GPU_NOISE
    least = max(seconds, share_of_step * max(a.seconds, b.seconds))

    def differs(x: float, y: float) -> bool:
        return abs(x - y) > max(least, share * max(x, y))

    step = [Change(WHOLE_STEP, "", a.seconds, b.seconds)] * differs(a.seconds, b.seconds)
    seconds_a, seconds_b = (_by_part(each, lambda span: span.seconds) for each in (a, b))
    found = _changed_parts(seconds_a, seconds_b, differs)
    if on_cpu:  # where an op takes twice as long if another process gets its core
        work_a, work_b = (_by_part(each, lambda span: 1 + span.flops + span.nbytes) for each in (a, b))
        names = {key[0] for key in {**work_a, **work_b} if work_a[key] != work_b[key]}
        names |= set(map(_layer_pattern, names))
        found = [it for it in found if it.what in names or (step and _growth(it) / _growth(step[0]) > 0.5)]
    # Idle time is the step's time less its spans', so it is as noisy as the whole step.
    if differs(a.seconds, a.seconds + b.idle_seconds - a.idle_seconds) and (step or not on_cpu):
        found.append(Change("(idle)", "", a.idle_seconds, b.idle_seconds))
    return step + _largest_first(found)


def _growth(change: Change) -> float:
    return (change.b or 0) - (change.a or 0)


def _changed_parts(a: _Parts, b: _Parts, differs: Callable[[float, float], bool]) -> list[Change]:
    """Repeated layers share a row, unless a few of them account for the change."""
    a, b = _aligned(a, b)
    layers = defaultdict(list)
    for name, where in {**a, **b}:
        layers[_layer_pattern(name), where].append((name, where))
    found = []
    for pattern, keys in layers.items():
        own = [key for key in keys if differs(a[key], b[key])]
        total_a, total_b = (sum(each[key] for key in keys) for each in (a, b))
        explained = abs(sum(b[key] - a[key] for key in own)) >= 0.75 * abs(total_b - total_a)
        is_few = explained and 2 * len(own) <= len(keys)
        if len(keys) > 1 and differs(total_a, total_b) and not is_few:
            found.append(Change(*pattern, total_a, total_b))
        else:
            found += (Change(*key, a[key], b[key]) for key in own)
    return _largest_first(found)


def _largest_first(found: Iterable[Change]) -> list[Change]:
    return sorted(found, key=lambda each: -abs(_growth(each)))


def _aligned(a: Any, b: Any) -> tuple[Any, Any]:
    """Where a function is compiled, module names begin with its variable for the model."""

    def shortened(amounts: Any) -> Any:
        found: Any = defaultdict(int)
        for (name, where), amount in amounts.items():
            found[re.sub(r"^\w+\.(?=[\w.*]+$)", "", name), where] += amount
        return found

    def shared(pair: tuple[Any, Any]) -> int:
        return len(pair[0].keys() & pair[1].keys())

    best = max((shortened(a), b), (a, shortened(b)), key=shared)
    return best if shared(best) > max(1, shared((a, b))) else (a, b)


def _differences(a: _Amounts, b: _Amounts) -> list[Change]:
    a, b = _aligned(a, b)
    return _largest_first(Change(key[0], key[1], a[key], b[key]) for key in {**a, **b} if a[key] != b[key])


def finding_key(finding: Finding) -> tuple[object, ...]:
    """The same for one finding in two runs, also if its line has moved."""
    lines = (
        (PureWindowsPath(each.file).name.partition("[")[0], each.text.partition("#")[0].strip())
        for each in (finding.source, finding.inside)
        if each
    )
    return finding.code, finding.function, *lines


def _only_in(run: Run, other: Run) -> tuple[Finding, ...]:
    def key(each: Finding) -> tuple[object, ...]:
        return each.severity, finding_key(each)

    unmatched = Counter(map(key, other.findings))
    found = []
    for each in run.findings:
        unmatched[key(each)] -= 1
        if unmatched[key(each)] < 0:
            found.append(each)
    return tuple(found)
