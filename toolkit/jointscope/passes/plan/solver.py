"""Chooses how backward gets each value, and when, so that the peak fits at the least added time.

As in Checkmate, a value can be computed again before any stage, and dropped after any. Unlike there, that is
open only near the stages that need it, and like blocks of a deep model choose together. That keeps it small.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from jointscope.passes.plan.problem import Problem, Solution, Value
from jointscope.passes.plan.program import Program, Terms, ones

SECONDS = 6.0
# A value is recomputed at most so many stages early.
_WINDOW = 8
_GROUPS, _LAST_ON_THEIR_OWN = 4, 2  # of like blocks. The last ones need not spare anything
_LINK_SHARE = 0.85  # of the time beside which a copy could run
_MOVE_COST = 0.01  # of a copy's own time, which the kernels beside it lose
_MOVE_SECONDS = 30e-6  # to launch a copy and to wait for it, whatever its size
_EARLINESS = 0.002  # a stage. Of equal plans, the one that recomputes last leaves Inductor the most room
_US = 1e6


def fastest(problem: Problem, limit: int) -> Solution | None:
    return _Formulation(problem, limit).solve()


def solve(problem: Problem, target: int, low_enough: float) -> tuple[Solution | None, bool]:
    """The fastest solution under `target`, or else the lowest that it finds, and whether it is the latter."""
    if target and (best := fastest(problem, target)):
        return best, False
    # HiGHS does less well with the peak itself as its objective, so that only gives a start.
    best = _Formulation(problem, None).solve()
    while best and best.peak_bytes > low_enough and (lower := fastest(problem, int(0.9 * best.peak_bytes))):
        best = lower
    return best, True


@dataclass
class _Ways:
    """One value's variables, the last four by stage. Those of `have` sum to 1 if it is there."""

    key: Hashable
    keep: list[int]
    offload: list[int]
    compress: list[int]
    recompute: dict[int, int] = field(default_factory=dict)
    fetch: dict[int, list[int]] = field(default_factory=dict)
    carry: dict[int, list[int]] = field(default_factory=dict)
    have: dict[int, list[int]] = field(default_factory=dict)


class _Formulation:
    def __init__(self, problem: Problem, limit: int | None) -> None:
        self._problem, self._program = problem, Program()
        self._unit = max(value.nbytes for value in problem.values)
        self._step = _US * problem.seconds
        # Without a limit, one large tensor less is worth many steps.
        self._limit = (
            self._program.amount("limit", 50 * self._step)
            if limit is None
            else self._program.amount("limit", 0, limit / self._unit)
        )
        stages = range(len(problem.stages))
        self._changes, self._ahead, self._link = ([Terms() for _ in stages] for _ in range(3))
        self._ways = [
            self._add_value(*each)
            for each in zip(
                problem.values,
                _moments(problem),
                _groups(problem, 1 if limit is None else _GROUPS),
                strict=True,
            )
        ]
        self._add_sources()
        self._add_needs()
        self._forward_rows, self._backward_rows = self._add_forward(), self._add_backward()
        self._add_copies_out()

    def solve(self) -> Solution | None:
        if (found := self._program.minimise(SECONDS, 0.002 * self._step)) is None:
            return None

        def amount(variables: list[int]) -> float:
            return sum(found[each] for each in variables)

        def nbytes(terms: Terms, base: int) -> int:
            return base + round(self._unit * sum(found[each] * factor for each, factor in terms))

        ways, stages = list(enumerate(self._ways)), range(len(self._problem.stages))
        recomputed: list[list[int]] = [[] for _ in stages]
        dropped: list[list[int]] = [[] for _ in stages]
        for at, each in ways:
            for stage in each.have:
                recomputed[stage] += [at] * (stage in each.recompute and found[each.recompute[stage]] > 0.5)
                dropped[stage] += [at] * (amount(each.carry[stage]) < 0.5)
        costs = (cost * found[each] for each, cost in enumerate(self._program.costs) if each != self._limit)
        return Solution(
            {
                at: min(stage for stage, fetch in each.fetch.items() if amount(fetch) > 0.01)
                for at, each in ways
                if amount(each.offload) > 0.5
            },
            {at for at, each in ways if amount(each.compress) > 0.5},
            recomputed,
            dropped,
            [nbytes(*row) for row in self._forward_rows],
            [max(nbytes(*row) for row in rows) for rows in self._backward_rows],
            sum(costs) / _US,
        )

    def _add_value(self, value: Value, moments: list[int], group: Hashable) -> _Ways:
        if not moments:
            return _Ways(object(), [], [], [])
        program, size, packed = self._program, value.nbytes / self._unit, value.packed_bytes / self._unit
        keep, copy, pack, last = value.keep_seconds, value.copy_seconds, value.pack_seconds, moments[-1]
        key = group, tuple((last - stage, stage in value.reads) for stage in moments), keep is None

        def choice(what: Hashable, *seconds: float | None) -> list[int]:
            return (
                []
                if None in seconds
                else [
                    program.choice(
                        (key, what), _US * sum(filter(None, seconds)), what in ("keep", "offload", "compress")
                    )
                ]
            )

        offload = choice("offload", keep, copy and 2 * (_MOVE_SECONDS + _MOVE_COST * copy))
        ways = _Ways(key, choice("keep", keep), offload, choice("compress", keep, pack))
        program.require(ones(ways.keep + ways.offload + ways.compress), most=1)
        self._changes[0] += ones(ways.keep, size) + ones(ways.compress, packed)
        before, unpacks = ways.keep, []
        for stage in moments:
            seconds = value.recompute_seconds
            again = choice(last - stage, seconds and seconds * (1 + _EARLINESS * min(last - stage, _WINDOW)))
            ways.recompute.update((stage, each) for each in again)
            # It comes back once, no later than it is first read.
            here, may_come = (key, last - stage), not value.reads or stage <= value.reads[0]
            fetch = ways.fetch[stage] = self._add_fetch(value, stage, here) if offload and may_come else []
            unpack = [program.amount((here, "unpack")) for _ in ways.compress if may_come]
            unpacks += unpack
            have = ways.have[stage] = before + again + fetch + unpack
            carry = ways.carry[stage] = [] if stage == last else [program.amount((here, "carry"))]
            program.require(ones(have), least=stage in value.reads, most=1)
            program.require(ones(carry) + ones(have, -1), most=0)
            self._changes[stage] += ones(carry, size) + ones(before, -size) + ones(unpack, -packed)
            before = carry
        for once, whole in ((itertools.chain(*ways.fetch.values()), offload), (unpacks, ways.compress)):
            program.require(ones(once) + ones(whole, -1), least=0, most=0)
        return ways

    def _add_fetch(self, value: Value, stage: int, key: Hashable) -> list[int]:
        """Either backward waits for it, or it takes memory and the link during the stages before."""
        stages, seconds = self._problem.stages, value.copy_seconds or 0.0
        waited = self._program.amount((key, "waited"), _US * seconds)
        start, hidden = stage, 0.0
        while start and _LINK_SHARE * hidden < seconds:
            start -= 1
            hidden += stages[start].seconds
        if not hidden:
            return [waited]
        early, size = self._program.amount((key, "early")), value.nbytes / self._unit
        self._ahead[start].append((early, size))
        self._ahead[stage].append((early, -size))
        for during in range(start, stage):
            self._link[during].append((early, _US * seconds * stages[during].seconds / hidden))
        return [waited, early]

    def _add_sources(self) -> None:
        for value, ways in zip(self._problem.values, self._ways, strict=True):
            for (stage, again), source in itertools.product(ways.recompute.items(), value.sources):
                its = self._ways[source]
                if its.compress:  # its error would spread
                    self._program.require([(again, 1), *ones(its.compress)], most=1)
                self._program.require([(again, 1), *ones(its.have.get(stage, its.keep), -1)], most=0)

    def _add_needs(self) -> None:
        """These hold anyway. Without them, the relaxation recomputes a value twice from half a source."""
        needs = [self._program.amount((ways.key, "need")) for ways in self._ways]
        for value, ways, need in zip(self._problem.values, self._ways, needs, strict=True):
            missing = [(need, 1.0), *ones(ways.keep + ways.offload + ways.compress, -1)]
            self._program.require([(need, 1)], least=bool(value.reads))
            self._program.require(missing + ones(ways.recompute.values(), -1), most=0)
            for source in value.sources:
                self._program.require([*missing, (needs[source], -1)], most=0)

    def _within_limit(self, terms: Terms, base: int) -> None:
        self._program.require([*terms, (self._limit, -1)], most=-base / self._unit)

    def _add_forward(self) -> list[tuple[Terms, int]]:
        bases = self._problem.forward_bytes
        saved: list[Terms] = [[] for _ in range(len(bases) + 1)]
        for value, ways in zip(self._problem.values, self._ways, strict=True):
            saved[value.last_forward + 1] += ones(ways.keep, value.nbytes / self._unit)
            saved[value.last_forward] += ones(ways.compress, value.packed_bytes / self._unit)
        rows = [
            (ones([total]), base)
            for total, base in zip(self._program.running_sums(saved), bases, strict=False)
        ]
        for row in rows:
            self._within_limit(*row)
        return rows

    def _add_backward(self) -> list[list[tuple[Terms, int]]]:
        program, values = self._program, self._problem.values
        carried, ahead = program.running_sums(self._changes), program.running_sums(self._ahead)
        involved: dict[int, list[int]] = defaultdict(list)
        for at, ways in enumerate(self._ways):
            for number in ways.have:
                involved[number].append(at)
        found = []
        for number, stage in enumerate(self._problem.stages):
            read = {at for at in involved[number] if number in values[at].reads}
            # A value that is read counts whole, whether or not it is carried on.
            read_terms = [each for at in read for each in self._not_carried(at, number)]
            whole = sum(values[at].nbytes for at in read)
            rows: list[tuple[Terms, int]] = [(read_terms, stage.first + whole), ([], stage.rest)]
            for at in involved[number]:
                if (again := self._ways[at].recompute.get(number)) is not None:
                    near = (at, *values[at].sources)
                    passing = [each for each in near if each not in read and number in self._ways[each].have]
                    nbytes = values[at].workspace + sum(values[each].nbytes for each in passing)
                    carries = (term for each in passing for term in self._not_carried(each, number))
                    terms = [*read_terms, (again, nbytes / self._unit), *carries]
                    rows += [(terms, stage.before + whole)] * bool(nbytes)
            # Less the gradients so far, these rows are the same for like blocks.
            extra = program.at_least([(terms, (base - stage.before) / self._unit) for terms, base in rows])
            self._within_limit(ones((carried[number], ahead[number], extra)), stage.before)
            if self._link[number]:
                program.at_least([(self._link[number], -round(_US * _LINK_SHARE * stage.seconds))], cost=1.0)
            found.append([([*terms, (carried[number], 1.0)], base) for terms, base in rows])
        return found

    def _not_carried(self, at: int, stage: int) -> Terms:
        return ones(self._ways[at].carry[stage], -self._problem.values[at].nbytes / self._unit)

    def _add_copies_out(self) -> None:
        """Forward waits at its end for the copies that it could not hide."""
        times = self._problem.forward_seconds[::-1]
        starting: list[Terms] = [[] for _ in times]
        for value, ways in zip(self._problem.values, self._ways, strict=True):
            starting[-1 - value.last_forward] += ones(ways.offload, _US * (value.copy_seconds or 0.0))
        stall, left = self._program.amount("stall", 1.0), itertools.accumulate(times, initial=0.0)
        for terms, total, seconds in zip(starting, self._program.running_sums(starting), left, strict=False):
            if terms:
                self._program.require([(total, 1), (stall, -1)], most=_US * _LINK_SHARE * seconds)


def _moments(problem: Problem) -> list[list[int]]:
    """For each value, the stages that read it, and those before which it may be needed for another."""
    wanted: list[set[int]] = [set() for _ in problem.values]
    found = []
    for value, for_others in reversed(list(zip(problem.values, wanted, strict=True))):
        due = value.reads[0] if value.reads else max(for_others, default=0)
        found.append(sorted({*value.reads, *(stage for stage in for_others if stage >= due - _WINDOW)}))
        for source in value.sources if value.recompute_seconds is not None else ():
            wanted[source].update(found[-1])
    return found[::-1]


def _groups(problem: Problem, count: int) -> list[Hashable]:
    """Values with the same key choose alike."""
    totals, later = (Counter(value.likeness for value in problem.values) for _ in range(2))
    found: list[Hashable] = []
    for at, value in enumerate(problem.values):
        later[value.likeness] -= 1
        from_end, size = (
            later[value.likeness] - _LAST_ON_THEIR_OWN,
            math.ceil(totals[value.likeness] / count),
        )
        is_alone = from_end < 0 or value.likeness is None or totals[value.likeness] <= 2 * _GROUPS
        found.append(at if is_alone else (value.likeness, from_end // size))
    return found
