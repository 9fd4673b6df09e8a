"""What differs between two runs. Node names, compile ids and line numbers shift, so none is compared."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import NamedTuple

from jointscope.analysis.folding import like_modules
from jointscope.analysis.timeline import timeline
from jointscope.model.records import Finding, Node, Region, Run, op_counts
from jointscope.model.text import tensor_type

_ALIKE = 0.3  # the share of ops that two regions with other names must have in common
_PEAK_NOISE = 0.01


@dataclass(frozen=True)
class Change:
    """How much of `what` each run has. None where it was not measured."""

    what: str
    where: str
    a: int | None
    b: int | None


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

    def __bool__(self) -> bool:
        """Whether the runs differ. A measured peak may be 1% off."""
        measured = (each for each in self.totals if each.a is not None and each.b is not None)
        differs = any(
            abs((each.a or 0) - (each.b or 0)) > _PEAK_NOISE * (each.a or 0) * (each.what == "measured peak")
            for each in measured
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
    saved = _saved(a), _saved(b)
    totals = _totals(a, saved[0].total()), _totals(b, saved[1].total())
    return Changes(
        tuple(Change(what, "", totals[0][what], totals[1][what]) for what in totals[0]),
        tuple(_regions(a, b, *ops)),
        tuple(_changed_ops(*(Counter(op for each in its for op in each.elements()) for its in ops))),
        tuple(_differences(*saved)),
        _only_in(b, a),
        _only_in(a, b),
    )


def op_count(region: Region) -> int:
    return sum(filter(None, op_counts(region)))


def _totals(run: Run, saved_bytes: int) -> dict[str, int | None]:
    peaks = [each.peak_bytes for each in map(timeline, run.regions) if each]
    return {
        "regions": len(run.regions),
        "ops": sum(map(op_count, run.regions)),
        "CUDA graphs": len(run.cudagraphs.nodes),
        "findings": len(run.findings),
        "saved activations": saved_bytes,
        "timeline's peak": max(peaks, default=None),
        "measured peak": run.peak_bytes,
    }


def _ops(region: Region) -> Iterator[_Op]:
    for graph in filter(None, (region.forward or region.dynamo, region.backward)):
        makers = {node.name: node.op if node.computes else "an input" for node in graph.nodes}
        for node in graph.nodes:
            if node.computes:
                reads = tuple(makers.get(name, "") for name in node.inputs)
                phase = "backward" if graph is region.backward else "forward"
                yield _Op(_op_name(node), phase, node.module or "", _tensor(node), node.stream or "", reads)


def _blocks_as_one(module: str) -> str:
    return like_modules(f".{module}")[1:]  # those of a bare Sequential too


def _op_name(node: Node) -> str:
    return node.launch.name if node.launch else node.op


def _tensor(node: Node) -> str:
    return re.sub(r"\b([su])\d+", r"\1", tensor_type(node.dtype, node.shape))  # symbols get other numbers


def _regions(a: Run, b: Run, ops_a: list[Counter[_Op]], ops_b: list[Counter[_Op]]) -> Iterator[RegionChange]:
    """The most alike are paired first."""
    kinds_a, kinds_b = ([Counter(op[:3] for op in each.elements()) for each in its] for its in (ops_a, ops_b))

    def likeness(at: int, other: int) -> tuple[bool, float]:
        share = (kinds_a[at] & kinds_b[other]).total() / ((kinds_a[at] | kinds_b[other]).total() or 1)
        names = (re.sub(r"\d+", "", region.name) for region in (a.regions[at], b.regions[other]))
        return ops_a[at] == ops_b[other], share + _ALIKE * (len(set(names)) == 1)

    scores = {(at, other): likeness(at, other) for at in range(len(ops_a)) for other in range(len(ops_b))}
    partners: dict[int, int] = {}
    for at, other in sorted(scores, key=scores.__getitem__, reverse=True):
        if scores[at, other] >= (False, _ALIKE) and at not in partners and other not in partners.values():
            partners[at] = other
    for at, region in enumerate(a.regions):
        if at not in partners:
            yield RegionChange(region, None)
        elif ops_a[at] != ops_b[partners[at]] or region.backend != b.regions[partners[at]].backend:
            yield RegionChange(region, b.regions[partners[at]])
    yield from (RegionChange(None, each) for at, each in enumerate(b.regions) if at not in partners.values())


def _changed_ops(a: Counter[_Op], b: Counter[_Op]) -> Iterator[Change]:
    """Each is told by the least that sets it apart: its op, or also its tensor, or also what it reads."""
    groups: dict[tuple[str, ...], tuple[Counter[_Op], Counter[_Op]]] = defaultdict(
        lambda: (Counter(), Counter())
    )
    for side, ops in enumerate((a, b)):
        for op, number in ops.items():
            groups[op[:3]][side][op] = number
    levels = [
        lambda op: op.op,
        lambda op: f"{op.op} {op.tensor}{f' on {op.stream}' * bool(op.stream)}",
        lambda op: f"{op.op} of {', '.join(op.reads)}",
    ]
    found: list[tuple[Counter[tuple[str, str]], Counter[tuple[str, str]]]] = [
        (Counter(), Counter()) for _ in levels
    ]
    for (_, phase, module), sides in groups.items():
        for level, told in enumerate(levels if sides[0] != sides[1] else ()):
            first, second = (Counter(map(told, side.elements())) for side in sides)
            if first != second:
                where = f"{phase}{f' of {_blocks_as_one(module)}' * bool(module)}"
                for total, only in zip(found[level], (first, second), strict=True):
                    total.update({(what, where): number for what, number in only.items()})
                break
    # An op that comes or goes changes what its neighbours read, which says nothing more.
    rows = [row for pair in found[:2] for row in _differences(*pair)] or list(_differences(*found[2]))
    rest = Change("the same ops, but in other blocks", "", (a - b).total(), (b - a).total())
    yield from rows or [rest] * (a != b)


def _saved(run: Run) -> Counter[tuple[str, str]]:
    found: Counter[tuple[str, str]] = Counter()
    for each in (each for region in run.regions for each in region.saved if each.kind == "activation"):
        place = _blocks_as_one(each.module) if each.module else each.source.text if each.source else ""
        found[place, "on the host" * each.on_host] += each.nbytes
    return found


def _differences(a: Counter[tuple[str, str]], b: Counter[tuple[str, str]]) -> Iterable[Change]:
    found = (Change(*key, a[key], b[key]) for key in {**a, **b} if a[key] != b[key])
    return sorted(found, key=lambda each: -abs((each.a or 0) - (each.b or 0)))


def _only_in(run: Run, other: Run) -> tuple[Finding, ...]:
    def key(each: Finding) -> tuple[object, ...]:
        line = each.source and (
            PureWindowsPath(each.source.file).name.partition("[")[0],
            each.source.text.partition("#")[0].strip(),
        )
        return each.code, each.severity, each.function, line

    unmatched = Counter(map(key, other.findings))
    found = []
    for each in run.findings:
        unmatched[key(each)] -= 1
        if unmatched[key(each)] < 0:
            found.append(each)
    return tuple(found)
