"""The solver, against a replay of its answer and against trying every set of saved values."""

import itertools
import json
import lzma
import random
from dataclasses import replace
from pathlib import Path

import pytest

from jointscope.passes.plan import copies, drafts, program, solver
from jointscope.passes.plan.problem import Loop, Problem, Stage, Usage, Value
from programs.plans import MIB, chain


def kept(problem, solution):
    """The values that backward uses without first fetching or recomputing them."""
    found, known = set(), set(solution.offloaded)
    for number, recomputed in enumerate(solution.recomputed):
        known.update(recomputed)
        sources = {source for at in recomputed for source in problem.values[at].sources}
        found |= (sources | {at for at, value in enumerate(problem.values) if number in value.reads}) - known
    return found


def replay(problem, solution):
    """The most that a stage finds in memory. Fails if something is missing there."""
    present, peak = kept(problem, solution), 0
    for number, (recomputed, dropped) in enumerate(zip(solution.recomputed, solution.dropped, strict=True)):
        present |= {at for at in solution.offloaded if number in problem.values[at].reads}
        for at in recomputed:
            assert present >= set(problem.values[at].sources)
            present.add(at)
        read = {at for at, value in enumerate(problem.values) if number in value.reads}
        assert read <= present
        present -= set(dropped)
        peak = max(peak, sum(problem.values[at].nbytes for at in present | read))
    return peak


def best_by_brute_force(problem, limit):
    """Of the plans that recompute each value once at most."""
    values, costs = problem.values, []
    for kept in itertools.product((False, True), repeat=len(values)):
        present, peak = {at for at, each in enumerate(kept) if each}, 0
        for at in reversed(range(len(values))):
            present.update(itertools.takewhile(lambda each: each not in present, range(at, -1, -1)))  # noqa: B023
            peak = max(peak, sum(values[each].nbytes for each in present))
            present.remove(at)
        if peak <= limit:
            costs.append(
                sum(value.recompute_seconds for value, each in zip(values, kept, strict=True) if not each)
            )
    return min(costs, default=None)


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_is_valid_and_as_fast_as_the_best_by_brute_force(seed):
    problem = chain(seed, 8)
    limit = int(random.Random(seed).uniform(0.55, 0.95) * sum(value.nbytes for value in problem.values))
    found, expected = solver.fastest(problem, Usage.under(limit)), best_by_brute_force(problem, limit)
    assert replay(problem, found) <= found.peak_bytes <= limit
    spent = sum(problem.values[at].recompute_seconds for stage in found.recomputed for at in stage)
    assert spent == pytest.approx(found.added_seconds, rel=0.02)
    assert expected is None or spent <= 1.05 * expected + 2e-4


def test_copies_that_hide_behind_other_work_are_preferred_and_get_their_time():
    problem = chain(0, 12, copy_seconds=0.002)
    limit = sum(value.nbytes for value in problem.values) * 2 // 3
    found = solver.fastest(problem, Usage.under(limit))
    assert found.offloaded
    assert not any(found.recomputed)
    assert replay(problem, found) <= limit
    starts, ends = (
        copies.reload_starts(problem, found, limit),
        copies.offload_ends(problem, found, limit),
    )
    assert all(starts[at] < problem.values[at].reads[0] for at in found.offloaded)
    assert all(ends[at] > problem.values[at].last_forward + 1 for at in found.offloaded)


def test_copies_do_not_hide_behind_chunks_that_need_their_memory():
    """The chunks take a second. Before them there is time for one copy, and recomputing is cheaper."""
    problem = chain(0, 12, copy_seconds=0.04)
    seconds = [*problem.forward_seconds[:-1], 1.0, 0.0]
    loop = Loop(False, 12, {2: (30_000, 0.0)})
    stages = [replace(each, seconds=0.06) for each in problem.stages]
    problem = replace(problem, stages=stages, forward_bytes=[0] * 14, forward_seconds=seconds, loops=[loop])
    found = solver.fastest(problem, Usage.under(30_000 + sum(each.nbytes for each in problem.values) // 2))
    assert len(found.offloaded) <= 1


def test_identical_layers_that_share_variables_give_a_valid_plan(monkeypatch):
    monkeypatch.setattr(program, "WORK", 0)
    problem = chain(1, 144, period=3)
    limit = sum(value.nbytes for value in problem.values) // 2
    assert replay(problem, solver.fastest(problem, Usage.under(limit))) <= limit


def test_a_plan_does_not_depend_on_whether_the_largest_size_is_round():
    """The Llama's costs at batch 2, as measured on an H200. Its logits have 1,002 MiB."""
    saved = json.loads(lzma.decompress(Path(__file__).with_name("llama-problem.json.xz").read_bytes()))
    values, stages = (
        [Value(**each) for each in saved.pop("values")],
        [Stage(**each) for each in saved.pop("stages")],
    )
    problem, room = Problem(values, stages, **saved), Usage.under(3849 * MIB)
    with_unread = replace(problem, values=[*values, Value(1024 * MIB, 0)])
    bound = solver.least_added_seconds(problem, room)
    assert bound == pytest.approx(solver.least_added_seconds(with_unread, room), rel=1e-3)
    assert solver.fastest(problem, room).added_seconds < bound + 0.03 * problem.seconds


@pytest.mark.parametrize("seed", range(5))
def test_a_second_search_uses_the_room_where_the_first_finds_nothing(seed, monkeypatch):
    monkeypatch.setattr(solver, "fastest", lambda *args: None)
    problem = chain(seed, 40)
    limit = sum(value.nbytes for value in problem.values) * 2 // 3
    found = drafts.fastest_of({False: problem}, Usage.under(limit)).solution
    assert 0.85 * limit < replay(problem, found) <= found.peak_bytes <= limit


def test_nothing_fits_under_the_largest_value():
    problem = chain(2, 6)
    assert solver.fastest(problem, Usage.under(max(value.nbytes for value in problem.values) - 1)) is None
