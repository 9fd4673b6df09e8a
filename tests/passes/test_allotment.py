"""Sharing one limit among calls, against a simulated step and against trying every combination of plans."""

import itertools
import random

import pytest

from jointscope.passes.plan import solver
from jointscope.passes.plan.allotment import Allotment, Level, Options, Slot, peak_with
from jointscope.passes.plan.problem import UNLIMITED, Usage
from programs.plans import chain


def levels_of(usages, eager, gradients):
    """Forward through the calls, an eager loss, and backward, in which each call leaves `gradients`."""
    slots = [Slot(at, "block") for at in range(len(usages))]
    held = [0, *itertools.accumulate(each.held for each in usages)]
    for at, (slot, usage) in enumerate(zip(slots, usages, strict=True)):
        left = gradients * (len(slots) - 1 - at)
        yield Level(held[at] + usage.forward, (slot, "forward"), frozenset(slots[:at]))
        yield Level(held[at] + left + usage.backward, (slot, "backward"), frozenset(slots[:at]))
    yield Level(held[-1] + eager, None, frozenset(slots))


@pytest.mark.parametrize("seed", range(6))
def test_the_plans_fit_together_and_are_nearly_the_fastest_combination(seed):
    chance = random.Random(seed)
    problem, calls = chain(seed, 4), 5
    eager, gradients = chance.randint(0, 9000), chance.randint(0, 3000)

    def peak(solutions):
        return max(each.nbytes for each in levels_of([each.usage for each in solutions], eager, gradients))

    def seconds(solutions):
        return sum(problem.seconds + each.added_seconds for each in solutions)

    lowest = solver.holding_least(problem, UNLIMITED)
    rooms = (Usage.under(UNLIMITED)._replace(held=held) for held in range(1000, 25000, 1000))
    plans = {
        each.usage: each for each in (lowest, *(solver.fastest(problem, room) for room in rooms)) if each
    }
    low, high = peak([lowest] * calls), peak([solver.fastest(problem, Usage.under(UNLIMITED))] * calls)
    limit = int(low + chance.uniform(0.2, 0.8) * (high - low))
    options = {"block": Options({False: problem}, lowest.usage, seconds([lowest]))}
    extras = Allotment(list(levels_of([lowest.usage] * calls, eager, gradients)), options, limit, 0).solve()
    chosen = [
        solver.fastest(problem, extras[slot].map(sum_of, lowest.usage)) if slot in extras else lowest
        for slot in (Slot(at, "block") for at in range(calls))
    ]
    best = min(
        seconds(each) for each in itertools.product(plans.values(), repeat=calls) if peak(each) <= limit
    )
    assert peak(chosen) <= limit
    assert seconds(chosen) <= 1.05 * best
    assert len(set(extras.values())) <= 3


def test_a_whole_model_before_a_block_gets_its_share_without_being_solved_for_each(monkeypatch):
    problems = {"model": chain(0, 60, period=3), "block": chain(1, 4)}
    lowest = {name: solver.holding_least(each, UNLIMITED) for name, each in problems.items()}
    model, block = (Slot(at, name) for at, name in enumerate(problems))
    first, second = (each.usage for each in lowest.values())
    levels = [Level(first.peak, (model, phase), frozenset()) for phase in ("forward", "backward")] + [
        Level(first.held + second.peak, (block, phase), frozenset([model]))
        for phase in ("forward", "backward")
    ]
    options = {
        name: Options({False: each}, lowest[name].usage, each.seconds + lowest[name].added_seconds)
        for name, each in problems.items()
    }
    limit, solved, fastest = 2 * max(each.nbytes for each in levels), [], solver.fastest
    monkeypatch.setattr(solver, "fastest", lambda *given: solved.append(given[0]) or fastest(*given))
    extras = Allotment(levels, options, limit, 0).solve()
    assert solved.count(problems["model"]) == 1
    assert peak_with(levels, extras) <= limit
    faster = fastest(problems["model"], extras[model].map(sum_of, first))
    assert faster.added_seconds < 0.9 * lowest["model"].added_seconds


def sum_of(*amounts):
    return sum(amounts)


@pytest.mark.parametrize("pinned", [0, 8192, 20000])
def test_offloading_stays_within_the_pinned_bound(pinned):
    problem = chain(0, 8, copy_seconds=1e-4)
    limit = sum(value.nbytes for value in problem.values) // 2
    found = solver.fastest(problem, Usage.under(limit, pinned))
    rounded = sum(2 ** (problem.values[at].nbytes - 1).bit_length() for at in found.offloaded)
    assert rounded == found.usage.pinned <= pinned
    assert bool(found.offloaded) == bool(pinned)
    assert found.peak_bytes <= limit
