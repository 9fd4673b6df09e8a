"""Finds the first op at which a compiled trace parts from eager's.

The two have different ops, but each line of the user's code has to read the same tensors in both. A tensor
of eager's is *judged* by the nearest one that its readers' lines read when compiled. Its *excess* is that
distance, in units of how far rounding alone moves the tensor. Rounding errors that add up keep their excess
near 1, and an op that passes an error on keeps its excess, so the op at fault is the one where it jumps.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import fx

from jointscope.checks.trace import Op, Trace, Value
from jointscope.internals import fx_meta
from jointscope.model.faults import Divergence, Doubt, LineErrors, NanOrigin
from jointscope.model.records import Source

_NOISE_FACTOR = 4
_JUMP = 4
_DWARFED = 10
_MASKS = ("Relu", "LeakyRelu", "Threshold", "Hardtanh", "Clamp", "Abs", "Max", "Min", "Amax", "Amin", "Where")
_ANY_LINE = Source("", 0)


class _Verdict(NamedTuple):
    excess: float
    error: float
    compiled: Value


class Comparison:
    def __init__(
        self,
        eager: Trace,
        perturbed: list[Trace],
        compiled: Trace,
        precision: torch.dtype,
        names: dict[int, str],
    ) -> None:
        self._eager, self._compiled, self._names = eager, compiled, names
        self._epsilon = torch.finfo(precision).eps
        self._noise: dict[Value, float] = defaultdict(float)
        for other in perturbed:
            pairs = [(value, other.results.get(key)) for key, value in eager.results.items()]
            for op, twin in zip(eager.ops, other.ops, strict=False):
                pairs += zip(op.reads, twin.reads, strict=False) if op.name == twin.name else ()
            for value, moved in pairs:
                if moved and math.isfinite(gap := value.distance(moved)):
                    self._noise[value] = max(self._noise[value], gap)
        self._reads: dict[tuple[Source | None, int], dict[Value, None]] = defaultdict(dict)
        self._handed_on: dict[object, list[Value]] = defaultdict(list)
        for op in compiled.ops:
            # The sum of a tensor's gradients belongs to no one line.
            line = _ANY_LINE if op.node and fx_meta.is_accumulation(op.node) else op.source
            for value in op.reads:
                self._reads[line, value.shape.numel()][value] = None
                if value.producer and value.producer.source != line:
                    self._handed_on[value.producer.source, value.producer.phase, value.shape].append(value)
        values = dict.fromkeys(value for op in eager.ops for value in op.reads if value.producer)
        self._verdicts = {value: verdict for value in values if (verdict := self._judge(value))}
        for key, value in eager.results.items():
            if value.producer and key in compiled.results:
                self._verdicts[value] = self._nearest(value, [compiled.results[key]])
        self._made: dict[Op | None, list[Value]] = defaultdict(list)
        for value in values | self._verdicts:
            self._made[value.producer].append(value)

    def errors(self) -> LineErrors:
        found: LineErrors = {}
        for value, verdict in self._verdicts.items():
            for op in (value.producer, verdict.compiled.producer):
                if op and (op is value.producer or op.node):
                    name = op.node.name if op.node else None
                    place = op.source, self._names.get(op.module or 0), op.phase, name
                    found[place] = max(found.get(place, 0.0), verdict.error)
        return found

    def first(self, key: Any) -> Divergence | None:
        """Where the error in the result `key` comes from."""
        result = self._eager.results.get(key)
        if result is None or not self._differs(result):
            return None
        differing = _closure([result], lambda value: filter(self._differs, self._causes(value)[0]))
        differing.sort(key=lambda value: value.producer.number if value.producer else 0)
        jumps = [value for value in differing if self._jumps(value)]
        # A pass may rewrite what a line reads. Then the tensor differs, and yet what comes of it does not.
        harmful = [value for value in jumps if not self._is_harmless(value)]
        suspects = harmful or jumps or differing
        # Rounding can flip a mask such as ReLU's, which is a jump in backward, though a small one.
        small = max(min(self._verdicts[value].error, 1) for value in suspects) / _DWARFED
        value = next(each for each in suspects if self._verdicts[each].error >= small or not _has_mask(each))
        causes, between = self._causes(value)
        ops = self._working(between)
        line = [op for op in ops if _place(op) == _place(ops[-1])]
        fed = _closure(
            causes, lambda each: (made for op in each.readers if op in line for made in self._made[op])
        )
        on_path = [op for op in line if any(read in fed for read in op.reads)] or line
        op = next((each for each in on_path if not each.is_view), on_path[0])
        verdict = self._verdicts[value]
        added = self._only_compiled()
        behind = _closure(
            [verdict.compiled], lambda each: _reads_behind(each) if each.producer in added else ()
        )
        extra = [each.producer for each in behind if each.producer and each.producer in added]
        # Such an op is at fault if it is given what eager has.
        given = (each for each in added if each and any(self._agrees(value, read) for read in each.reads))
        if culprit := next(given, None):
            op, ops = culprit, []
        others = dict.fromkeys(each.source for each in (*extra, *ops) if each.source not in (None, op.source))
        doubt: Doubt | None = None
        if value not in harmful or any(map(self._differs, causes)):
            doubt = "unclear"
        elif others or op.is_empty:
            doubt = "hidden"
        return Divergence(
            op.name,
            op.phase,
            op.source,
            self._names.get(op.module or 0),
            verdict.error,
            max((self._verdicts[each].error for each in causes), default=0.0),
            value.statistics,
            verdict.compiled.statistics,
            doubt,
            tuple(filter(None, others)),
        )

    def nan_origin(self, key: Any) -> NanOrigin | None:
        """The compiled op that made the NaNs in the result `key`, from inputs that had none."""
        value, expected = self._compiled.results.get(key), self._eager.results.get(key)
        if not value or not value.statistics.nans or (expected and expected.statistics.nans):
            return None
        with_nans = _closure(
            [value], lambda each: (read for read in _reads_behind(each) if read.statistics.nans)
        )
        makers = (each.producer for each in with_nans if each.producer and each.producer.reads)
        clean = [op for op in makers if not any(read.statistics.nans for read in op.reads)]
        if not (op := min(clean, key=lambda op: op.number, default=None)):
            return None
        infinite = _closure(
            [each for each in op.reads if each.statistics.infinities],
            lambda each: (read for read in _reads_behind(each) if read.statistics.infinities),
        )
        overflowed = infinite[-1].producer if infinite else None
        behind = fx_meta.with_ancestors([op.node], lambda each: True) if op.node else []
        tangents = {at: node for node in behind if (at := fx_meta.tangent_position(node)) is not None}
        unused = [at for at, node in tangents.items() if self._is_zero(node)]
        return NanOrigin(
            op.name,
            op.phase,
            op.source,
            self._names.get(op.module or 0),
            overflowed.name if overflowed else None,
            dict.fromkeys(sorted(unused or tangents)),
            bool(unused),
        )

    def _is_zero(self, tangent: fx.Node) -> bool:
        shape = tuple(map(fx_meta.size_hint, fx_meta.value_of(tangent).shape))
        reads = (read for op in self._compiled.ops if op.node in tangent.users for read in op.reads)
        return any(read.shape == shape and not read.norm and not read.excluded for read in reads)

    def _judge(self, value: Value) -> _Verdict | None:
        """None if compiled code has no such tensor, as far as can be told."""
        size, made = value.shape.numel(), value.producer
        sums = self._reads[_ANY_LINE, size] if _phase(value) == "backward" else {}
        anywhere, elsewhere, handed_on = list(sums), [], []
        for op in value.readers:
            keys = [(op.source, size), (op.forward_source or op.source, size)]
            read = [each for key in keys for each in self._reads[key]]
            anywhere += read
            if made and _place(op)[:2] != _place(made)[:2] and self._compiled.unread.isdisjoint(keys):
                elsewhere += [*read, *sums] if read else []
            if made and op.source != made.source and not self._compiled.unread:
                handed_on = self._handed_on[made.source, made.phase, value.shape]
        if any(each.shape == value.shape for each in elsewhere):
            return self._nearest(value, elsewhere)
        # Within a line, decompositions and passes are free to compute other tensors.
        verdict = self._nearest(value, anywhere) if anywhere else None
        if verdict and verdict.excess <= _NOISE_FACTOR:
            return verdict
        # Its reader may be optimised away, or be another line when compiled.
        return self._nearest(value, handed_on) if handed_on else None

    def _nearest(self, value: Value, candidates: list[Value]) -> _Verdict:
        noise = self._noise[value] + self._epsilon * value.norm / 2
        nearest = min(candidates, key=value.distance)
        if value.distance(nearest) > _NOISE_FACTOR * noise:
            # One that is far off, or full of NaNs, need not be the nearest. Its place tells it apart.
            likeness = {each: _likeness(value, each) for each in candidates}
            best = max(likeness.values())
            nearest = min((each for each in candidates if likeness[each] == best), key=value.distance)
        gap = value.distance(nearest)
        return _Verdict(_ratio(gap, noise), _ratio(gap, value.norm), nearest)

    def _agrees(self, value: Value, other: Value) -> bool:
        return value.shape == other.shape and self._nearest(value, [other]).excess <= _NOISE_FACTOR

    def _only_compiled(self) -> dict[Op | None, None]:
        """The ops on lines for which eager runs none in that phase."""
        lines = {(line, op.phase) for op in self._eager.ops for line in (op.source, op.forward_source)}
        ops = (op for op in self._compiled.ops if not (op.node and fx_meta.is_accumulation(op.node)))
        return dict.fromkeys(op for op in ops if op.source and (op.source, op.phase) not in lines)

    def _differs(self, value: Value) -> bool:
        return value in self._verdicts and self._verdicts[value].excess > _NOISE_FACTOR

    def _causes(self, value: Value) -> tuple[list[Value], list[Value]]:
        """The nearest judged tensors that `value` is computed from, and those from there up to `value`."""

        def inputs(each: Value) -> Iterable[Value]:
            if each is not value and each in self._verdicts:
                return ()
            if each.producer and each.producer.is_empty:  # an extension fills it, from what is not known
                earlier = self._eager.ops[: each.producer.number]
                return (read for op in earlier for read in self._made[op] if self._differs(read))
            return (read for read in _reads_behind(each) if read.producer)

        found = _closure([value], inputs)
        judged = [each for each in found[1:] if each in self._verdicts]
        return judged, [each for each in found if each not in judged]

    def _jumps(self, value: Value) -> bool:
        before = max((self._verdicts[each].excess for each in self._causes(value)[0]), default=0)
        return before < math.inf and self._verdicts[value].excess > _JUMP * max(before, 1)

    def _is_harmless(self, value: Value) -> bool:
        """Whether an op reads it, and all that comes of that op agrees."""

        def results(each: Value) -> Iterable[Value]:
            readers = () if each in self._verdicts else each.readers
            return (made for op in readers if op.phase == _phase(value) for made in self._made[op])

        readers = (op for op in value.readers if op.phase == _phase(value) and not op.is_view)
        later = (
            [each for each in _closure(self._made[op], results) if each in self._verdicts] for op in readers
        )
        return any(each and not any(map(self._differs, each)) for each in later)

    def _working(self, values: list[Value]) -> list[Op]:
        """Their ops in order, without the views and copies that the compiler has done away with."""

        def is_gone(value: Value) -> bool:
            is_copy = any(read.distance(value) == 0 for read in _reads_behind(value))
            inputs = [read for read in _reads_behind(value) if read in values]
            return (is_copy or _is_view(value)) and bool(inputs)

        ops = {value.producer for value in values if value.producer and not is_gone(value)}
        return sorted(ops, key=lambda op: op.number)


def _closure(start: list[Value], neighbours: Callable[[Value], Iterable[Value]]) -> list[Value]:
    found = dict.fromkeys(start)
    for value in (pending := list(found)):
        fresh = dict.fromkeys(each for each in neighbours(value) if each not in found)
        found |= fresh
        pending += fresh
    return pending


def _reads_behind(value: Value) -> list[Value]:
    return value.producer.reads if value.producer else []


def _has_mask(value: Value) -> bool:
    return bool(value.producer and value.producer.name.startswith(_MASKS))


def _is_view(value: Value) -> bool:
    return bool(value.producer and value.producer.is_view)


def _phase(value: Value) -> str | None:
    return value.producer.phase if value.producer else None


def _place(op: Op) -> tuple[object, ...]:
    return op.source, op.module, op.phase


def _likeness(value: Value, other: Value) -> list[bool]:
    if not (value.producer and other.producer):
        return []
    made, twin = value.producer, other.producer
    is_on_its_line = twin.source in (made.source, made.forward_source or made.source)
    return [is_on_its_line, made.phase == twin.phase, value.shape == other.shape, made.module == twin.module]


def _ratio(gap: float, unit: float) -> float:
    return gap / unit if unit else math.inf if gap else 0.0
