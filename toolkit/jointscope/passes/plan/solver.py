"""Chooses whether to keep, recompute, compress or offload each activation, to fit a limit in the least time.

A value is an activation. A stage is backward's kernels from one that reads a value up to the next such.
As in Checkmate's mixed-integer program, a value can be recomputed before a stage and freed after one.
To keep the program small, only stages near a use count, and identical layers share variables.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from jointscope.passes.plan.problem import UNLIMITED, Loop, Problem, Solution, Stage, Usage, Value
from jointscope.passes.plan.program import Program, Terms, ones

_WINDOW = 8  # a value is recomputed at most this many stages early
_BLOCK_STAGES = 48  # up to this many, a graph that must hold little can be recomputed whole
_BLOCK_CALLS = 8  # how many calls of such a graph are assumed, until they have been counted
_GROUPS = 4  # identical layers share decision variables, in this many groups
_UNGROUPED = 2  # the last layers decide alone, since backward frees their activations first
_LINK_SHARE = 0.85  # the share of compute time that copies can overlap with
_MOVE_COST = 0.01  # the share of a copy's time by which it slows the kernels that it overlaps
_MOVE_SECONDS = 30e-6  # to launch a copy and to wait for it, whatever its size
_EARLINESS = 0.002  # a penalty per stage, since recomputing late leaves Inductor the most memory
_LOWER_AIM = 0.97  # the share of its room that a second search aims at
_TICKS = 100  # in a step. With this as the unit of time, the coefficients stay near 1.


def fastest(problem: Problem, room: Usage) -> Solution | None:
    window = _window(problem, room)
    found = _Formulation(problem, room, _GROUPS, window).solve(may_exceed=False)
    if (
        found is None and window > _WINDOW
    ):  # the smaller program has fewer solutions, but they are easier to find
        return _Formulation(problem, room, _GROUPS, _WINDOW).solve(may_exceed=False)
    return found


def aiming_lower(problem: Problem, room: Usage) -> Solution | None:
    """For when `fastest` finds nothing, though its relaxation fits: each of its dives may end just above."""
    aim = room.map(lambda nbytes: nbytes if nbytes >= UNLIMITED else _LOWER_AIM * nbytes)
    found = _Formulation(problem, aim, _GROUPS, _WINDOW).solve(may_exceed=True)
    return found if found and found.usage.fits(room) else None


def least_added_seconds(problem: Problem, room: Usage) -> float:
    """A quick lower bound, from the LP relaxation. It is infinite if no solution can exist."""
    if problem.floor > room.peak:
        return math.inf
    return _Formulation(problem, room, _GROUPS, _window(problem, room)).least_added_seconds()


def lowest(problem: Problem, pinned: int = UNLIMITED) -> Solution:
    # HiGHS does less well with the peak itself as its objective, so that only gives a start.
    best = _Formulation(problem, Usage.under(0, pinned), 1, _WINDOW).solve(may_exceed=True)
    assert best, "the partitioner's own choice is a solution"
    while problem.floor <= (target := int(0.95 * best.peak_bytes)) and (
        lower := fastest(problem, Usage.under(target, pinned))
    ):
        best = lower
    if any(value.pack_seconds is not None for value in problem.values):
        # More choices make the search harder, and must not leave it worse off than without them.
        unpacked = replace(problem, values=[replace(value, pack_seconds=None) for value in problem.values])
        return min(lowest(unpacked, pinned), best, key=lambda each: each.peak_bytes)
    return best


def below_floor(problem: Problem, peak: int) -> Solution | None:
    """Keeps all else under `peak`, as if the kernels that need more did not. Fusion may make that so."""
    excesses = (max(0, needed - peak) for needed in problem.stage_floors())
    stages = [
        Stage(each.seconds, each.before - excess, each.first - excess, min(each.rest, peak))
        for each, excess in zip(problem.stages, excesses, strict=True)
    ]
    forward = [min(each, peak) for each in problem.forward_bytes]
    return fastest(replace(problem, stages=stages, forward_bytes=forward), Usage.under(peak))


def is_block(problem: Problem) -> bool:
    """Whether it is small enough to be solved many times, and with a wide window."""
    return len(problem.stages) <= _BLOCK_STAGES


def holding_least(problem: Problem, pinned: int) -> Solution:
    """Like `lowest`, but what is held until backward counts too. For a block it counts for several calls."""
    first = lowest(problem, pinned)
    factors = (1.01, 1.2, 1.5, 2) if is_block(problem) else (1.01,)
    peaks = (int(factor * first.peak_bytes) for factor in factors)
    others = filter(None, (fastest(problem, Usage(peak, 0, peak, pinned)) for peak in peaks))
    return min([first, *others], key=lambda each: each.peak_bytes + _BLOCK_CALLS * each.usage.held)


@dataclass
class _Variables:
    """One value's variables, the last four by stage. A list is empty where that option does not exist."""

    key: Hashable
    keep: list[int]
    offload: list[int]
    compress: list[int]
    recompute: dict[int, int] = field(default_factory=dict)
    fetch: dict[int, list[int]] = field(default_factory=dict)
    carry: dict[int, list[int]] = field(default_factory=dict)  # it stays in memory after the stage
    have: dict[int, list[int]] = field(default_factory=dict)  # these sum to 1 if it is in memory


class _Formulation:
    def __init__(self, problem: Problem, room: Usage, group_count: int, window: int) -> None:
        self._problem = problem
        self._program = Program()
        largest = max((value.nbytes for value in problem.values), default=max(1, *problem.forward_bytes))
        # A power of two keeps sizes exact. Rounded ones do not cancel, which bars plans and stalls HiGHS.
        self._unit = 1 << (largest.bit_length() - 1)
        self._tick = problem.seconds / _TICKS
        self._room = room
        # Going over the limit has a price instead of being forbidden, since HiGHS can take minutes to prove
        # that nothing is feasible. The largest tensor costs as much as 50 training steps.
        self._excess = self._program.continuous("excess", 50 * _TICKS)
        self._penalties = {self._excess}
        stages = range(len(problem.stages))
        self._changes, self._prefetched, self._link = ([Terms() for _ in stages] for _ in range(3))
        groups = _groups(problem, group_count)
        self._variables = list(
            map(self._add_value, problem.values, _candidate_stages(problem, window), groups)
        )
        self._chunks = list(map(self._add_loop, problem.loops))
        self._add_sources()
        self._add_needs()
        self._forward_rows = self._add_forward()
        self._backward_rows = self._add_backward()
        self._add_offload_stall()
        self._add_held_and_pinned()

    def least_added_seconds(self) -> float:
        return self._program.relaxed_minimum(self._excess) * self._tick

    def solve(self, may_exceed: bool) -> Solution | None:
        found = self._program.minimise(0.002 * _TICKS, None if may_exceed else self._excess)
        if found is None:
            return None

        def amount(variables: list[int]) -> float:
            return sum(found[each] for each in variables)

        def nbytes(terms: Terms, base: int) -> int:
            return base + round(self._unit * sum(found[each] * factor for each, factor in terms))

        variables = list(enumerate(self._variables))
        stages = range(len(self._problem.stages))
        recomputed: list[list[int]] = [[] for _ in stages]
        dropped: list[list[int]] = [[] for _ in stages]
        for at, each in variables:
            for stage in each.have:
                recomputed[stage] += [at] * (stage in each.recompute and found[each.recompute[stage]] > 0.5)
                dropped[stage] += [at] * (amount(each.carry[stage]) < 0.5)
        costs = enumerate(self._program.costs)
        offloaded = {
            at: min(stage for stage, fetch in each.fetch.items() if amount(fetch) > 0.01)
            for at, each in variables
            if amount(each.offload) > 0.5
        }
        forward = [nbytes(*row) for row in self._forward_rows]
        backward = [max(nbytes(*row) for row in rows) for rows in self._backward_rows]
        pinned = sum(self._problem.values[at].pinned_bytes for at in offloaded)
        return Solution(
            offloaded,
            {at for at, each in variables if amount(each.compress) > 0.5},
            recomputed,
            dropped,
            forward,
            backward,
            sum(cost * found[each] for each, cost in costs if each not in self._penalties) * self._tick,
            [count for options in self._chunks for count, each in options.items() if found[each] > 0.5],
            Usage(max(forward), forward[-1] - self._problem.freed_bytes, max(backward), pinned),
        )

    def _add_loop(self, loop: Loop) -> dict[int, int]:
        """A variable for each number of chunks."""
        options = {
            count: self._program.binary(object(), seconds / self._tick, uses_memory=True)
            for count, (_, seconds) in loop.options.items()
        }
        self._program.require(ones(options.values()), least=1, most=1)
        return options

    def _loop_workspaces(self, in_backward: bool, at: int) -> Terms:
        return [
            (options[count], nbytes / self._unit)
            for loop, options in zip(self._problem.loops, self._chunks, strict=True)
            if (loop.in_backward, loop.at) == (in_backward, at)
            for count, (nbytes, _) in loop.options.items()
        ]

    def _add_value(self, value: Value, candidates: list[int], group: Hashable) -> _Variables:
        if not candidates:
            return _Variables(object(), [], [], [])
        program = self._program
        size = value.nbytes / self._unit
        packed = value.packed_bytes / self._unit
        keep = value.keep_seconds
        copy = value.copy_seconds if value.pinned_bytes <= self._room.pinned else None
        pack = value.pack_seconds
        last = candidates[-1]
        key = group, tuple((last - stage, stage in value.reads) for stage in candidates), keep is None

        def choice(what: Hashable, *seconds: float | None) -> list[int]:
            if None in seconds:
                return []
            uses_memory = what in ("keep", "offload", "compress")
            return [program.binary((key, what), sum(filter(None, seconds)) / self._tick, uses_memory)]

        offload = choice("offload", keep, copy and 2 * (_MOVE_SECONDS + _MOVE_COST * copy))
        variables = _Variables(key, choice("keep", keep), offload, choice("compress", keep, pack))
        program.require(ones(variables.keep + variables.offload + variables.compress), most=1)
        self._changes[0] += ones(variables.keep, size) + ones(variables.compress, packed)
        before = variables.keep
        unpacks = []
        for stage in candidates:
            seconds = value.recompute_seconds
            again = choice(last - stage, seconds and seconds * (1 + _EARLINESS * min(last - stage, _WINDOW)))
            variables.recompute.update((stage, each) for each in again)
            # It is reloaded or unpacked once, no later than its first read.
            here = (key, last - stage)
            may_come = not value.reads or stage <= value.reads[0]
            fetch = variables.fetch[stage] = (
                self._add_fetch(value, stage, here) if offload and may_come else []
            )
            unpack = [program.continuous((here, "unpack")) for _ in variables.compress if may_come]
            unpacks += unpack
            have = variables.have[stage] = before + again + fetch + unpack
            carry = variables.carry[stage] = [] if stage == last else [program.continuous((here, "carry"))]
            program.require(ones(have), least=stage in value.reads, most=1)
            program.require(ones(carry) + ones(have, -1), most=0)
            self._changes[stage] += ones(carry, size) + ones(before, -size) + ones(unpack, -packed)
            before = carry
        for once, whole in (
            (itertools.chain(*variables.fetch.values()), offload),
            (unpacks, variables.compress),
        ):
            program.require(ones(once) + ones(whole, -1), least=0, most=0)
        return variables

    def _add_fetch(self, value: Value, stage: int, key: Hashable) -> list[int]:
        """A reload either stalls backward, or is prefetched and uses memory and PCIe in earlier stages."""
        stages = self._problem.stages
        seconds = value.copy_seconds or 0.0
        waited = self._program.continuous((key, "waited"), seconds / self._tick)
        start = stage
        hidden = 0.0
        while start and _LINK_SHARE * hidden < seconds:
            start -= 1
            hidden += stages[start].seconds
        if not hidden:
            return [waited]
        early = self._program.continuous((key, "early"))
        size = value.nbytes / self._unit
        self._prefetched[start].append((early, size))
        self._prefetched[stage].append((early, -size))
        for during in range(start, stage):
            self._link[during].append((early, round(seconds / hidden, 3)))
        return [waited, early]

    def _add_sources(self) -> None:
        """A value can be recomputed only while its sources are in memory."""
        for value, variables in zip(self._problem.values, self._variables, strict=True):
            for (stage, again), source in itertools.product(variables.recompute.items(), value.sources):
                its = self._variables[source]
                if its.compress:  # the compression error would spread to what is recomputed
                    self._program.require([(again, 1), *ones(its.compress)], most=1)
                self._program.require([(again, 1), *ones(its.have.get(stage, its.keep), -1)], most=0)

    def _add_needs(self) -> None:
        """Redundant cuts. Without them, the LP relaxation recomputes a value twice from half a source."""
        needs = [self._program.continuous((variables.key, "need")) for variables in self._variables]
        for value, variables, need in zip(self._problem.values, self._variables, needs, strict=True):
            missing = [(need, 1.0), *ones(variables.keep + variables.offload + variables.compress, -1)]
            self._program.require([(need, 1)], least=bool(value.reads))
            self._program.require(missing + ones(variables.recompute.values(), -1), most=0)
            for source in value.sources:
                self._program.require([*missing, (needs[source], -1)], most=0)

    def _within(self, limit: int, terms: Terms, base: int) -> None:
        self._program.require([*terms, (self._excess, -1)], most=limit / self._unit - base / self._unit)

    def _add_held_and_pinned(self) -> None:
        terms, base = self._forward_rows[-1]
        if not self._room.held:  # no plan holds nothing, so this asks for as little as the peak allows
            self._penalties.add(self._program.maximum([(terms, 0.0)], cost=10 * _TICKS))
        elif self._room.held < UNLIMITED:
            self._within(self._room.held, terms, base - self._problem.freed_bytes)
        if self._room.pinned < UNLIMITED:
            pairs = zip(self._problem.values, self._variables, strict=True)
            pinned = [
                term for value, its in pairs for term in ones(its.offload, value.pinned_bytes / self._unit)
            ]
            self._program.require(pinned, most=self._room.pinned / self._unit)

    def _add_forward(self) -> list[tuple[Terms, int]]:
        bases = self._problem.forward_bytes
        saved: list[Terms] = [[] for _ in range(len(bases) + 1)]
        for value, variables in zip(self._problem.values, self._variables, strict=True):
            saved[value.last_forward + 1] += ones(variables.keep, value.nbytes / self._unit)
            saved[value.last_forward] += ones(variables.compress, value.packed_bytes / self._unit)
        rows = [
            (ones([total]) + self._loop_workspaces(False, at), base)
            for at, (total, base) in enumerate(zip(self._program.running_sums(saved), bases, strict=False))
        ]
        for row in rows:
            self._within(self._room.forward, *row)
        return rows

    def _add_backward(self) -> list[list[tuple[Terms, int]]]:
        program = self._program
        values = self._problem.values
        carried = program.running_sums(self._changes)
        prefetched = program.running_sums(self._prefetched)
        involved: dict[int, list[int]] = defaultdict(list)
        for at, variables in enumerate(self._variables):
            for number in variables.have:
                involved[number].append(at)
        found = []
        for number, stage in enumerate(self._problem.stages):
            read = {at for at in involved[number] if number in values[at].reads}
            # A value that is read counts whole, whether or not it is carried on.
            read_terms = [each for at in read for each in self._not_carried(at, number)]
            whole = sum(values[at].nbytes for at in read)
            rows: list[tuple[Terms, int]] = [(read_terms, stage.first + whole), ([], stage.rest)]
            for at in involved[number]:
                if (again := self._variables[at].recompute.get(number)) is not None:
                    near = (at, *values[at].sources)
                    passing = [
                        each for each in near if each not in read and number in self._variables[each].have
                    ]
                    nbytes = values[at].workspace + sum(values[each].nbytes for each in passing)
                    carries = (term for each in passing for term in self._not_carried(each, number))
                    terms = [*read_terms, (again, nbytes / self._unit), *carries]
                    rows += [(terms, stage.before + whole)] * bool(nbytes)
            rows = [(terms + self._loop_workspaces(True, number), base) for terms, base in rows]
            # Without `stage.before`, the gradients so far, identical layers have identical rows.
            extra = program.maximum([(terms, (base - stage.before) / self._unit) for terms, base in rows])
            self._within(
                self._room.backward, ones((carried[number], prefetched[number], extra)), stage.before
            )
            if self._link[number]:
                program.maximum([(self._link[number], -_LINK_SHARE)], cost=stage.seconds / self._tick)
            found.append([([*terms, (carried[number], 1.0)], base) for terms, base in rows])
        return found

    def _not_carried(self, at: int, stage: int) -> Terms:
        return ones(self._variables[at].carry[stage], -self._problem.values[at].nbytes / self._unit)

    def _add_offload_stall(self) -> None:
        """Forward waits for the copies that it could not hide: at its end, or where chunks need the room."""
        seconds = self._problem.forward_seconds
        end = max((loop.at for loop in self._problem.loops if not loop.in_backward), default=len(seconds))
        times = [each * (at < end) for at, each in enumerate(seconds)][::-1]
        starting: list[Terms] = [[] for _ in times]
        for value, variables in zip(self._problem.values, self._variables, strict=True):
            starting[-1 - value.last_forward] += ones(
                variables.offload, (value.copy_seconds or 0.0) / self._tick
            )
        stall = self._program.continuous("stall", 1.0)
        left = itertools.accumulate(times, initial=0.0)
        for terms, total, hidden in zip(starting, self._program.running_sums(starting), left, strict=False):
            if terms:
                self._program.require([(total, 1), (stall, -1)], most=_LINK_SHARE * hidden / self._tick)


def _window(problem: Problem, room: Usage) -> int:
    return _BLOCK_STAGES if room.held < room.forward and is_block(problem) else _WINDOW


def _candidate_stages(problem: Problem, window: int) -> list[list[int]]:
    """For each value, the stages that read it, and those at which it may be a source for a recomputation."""
    wanted: list[set[int]] = [set() for _ in problem.values]
    found = []
    for value, for_others in reversed(list(zip(problem.values, wanted, strict=True))):
        due = value.reads[0] if value.reads else max(for_others, default=0)
        found.append(sorted({*value.reads, *(stage for stage in for_others if stage >= due - window)}))
        for source in value.sources if value.recompute_seconds is not None else ():
            wanted[source].update(found[-1])
    return found[::-1]


def _groups(problem: Problem, count: int) -> list[Hashable]:
    """A key for each value. Values with equal keys share their decision variables."""
    totals, later = (Counter(value.signature for value in problem.values) for _ in range(2))
    found: list[Hashable] = []
    for at, value in enumerate(problem.values):
        later[value.signature] -= 1
        from_end = later[value.signature] - _UNGROUPED
        size = math.ceil(totals[value.signature] / count)
        is_alone = from_end < 0 or value.signature is None or totals[value.signature] <= 2 * _GROUPS
        found.append(at if is_alone else (value.signature, from_end // size))
    return found
