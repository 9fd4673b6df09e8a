"""The check and the choice of waits, against brute force on random schedules."""

import itertools
import random

import pytest
import torch

from jointscope.analysis import lanes
from jointscope.analysis.happens_before import may_overlap, missing_waits, races
from jointscope.internals.effects import span
from jointscope.model.records import Access, Command, MeasuredKernel

SEEDS = range(300)


def random_schedule(seed):
    choose = random.Random(seed)
    streams = [None, "a", "b", "c"][: choose.randint(2, 4)]
    commands, alive = [], []
    for at in range(choose.randint(5, 40)):
        stream, event = choose.choice(streams), choose.choice("xyz")
        action = choose.choices(
            ["run", "record", "wait", "synchronize", "free", "keep"], [10, 4, 4, 0.4, 2, 1]
        )[0]
        accesses = ()
        if action == "run":
            used = choose.sample(alive, min(len(alive), choose.randint(0, 2)))
            accesses = [
                Access(memory, str(memory), choose.choice(["read", "read", "write"])) for memory in used
            ]
            if choose.random() < 0.7:
                accesses.append(Access(at, str(at), "make"))
                alive.append(at)
        elif action in ("free", "keep") and alive:
            accesses = [Access(memory := choose.choice(alive), str(memory))]
            if action == "free":
                alive.remove(memory)
        elif action == "synchronize" and choose.random() < 0.5:
            event = None
        commands.append(Command(action, f"n{at}", stream, tuple(accesses), event))
    return commands


def ancestors(commands):
    """For each command, all that must finish before it: the closure of every edge, one pair at a time."""
    before = []
    for at, command in enumerate(commands):
        edges = set()
        for other, earlier in enumerate(commands[:at]):
            if earlier.stream == command.stream:
                edges.add(other)
            if earlier.action == "synchronize":
                edges |= set(recorded(commands, other) if earlier.event else range(other))
        if command.action == "wait":
            edges |= set(recorded(commands, at))
        before.append(edges.union(*(before[edge] for edge in edges)))
    return before


def recorded(commands, at):
    matching = (("record", commands[at].event) == (each.action, each.event) for each in commands[:at])
    return [other for other, matches in enumerate(matching) if matches][-1:]


def oracle(commands):
    """For each later command, tensor and other stream: the last command there that it races with."""
    before, last = ancestors(commands), {}
    ops = [
        (at, each, access)
        for at, each in enumerate(commands)
        if each.action == "run"
        for access in each.accesses
    ]

    def when(action, memory, stream=...):
        matching = (
            at for at, each in enumerate(commands) if each.action == action and stream in (..., each.stream)
        )
        return next(
            (at for at in matching if any(use.memory == memory for use in commands[at].accesses)), None
        )

    for (first, one, use), (second, other, next_use) in itertools.combinations(ops, 2):
        clash = use.memory == next_use.memory and (use.mode, next_use.mode) != ("read", "read")
        freed = when("free", use.memory)
        if freed is not None and freed < second and when("keep", use.memory, one.stream) is None:
            home = next(each.stream for _, each, made in ops if made.memory == use.memory)
            allocations = [
                at for at, each, made in ops if at > freed and each.stream == home and made.mode == "make"
            ]
            clash |= allocations[:1] == [second]
        if clash and one.stream != other.stream and first not in before[second]:
            last[second, use.tensor, one.stream] = first
    return last


def with_waits(commands, waits):
    mended = []
    for at, command in enumerate(commands):
        mended += [
            Command("wait", "", command.stream, event=f"{each.earlier}") for each in waits if each.later == at
        ]
        mended.append(command)
        if any(each.earlier == at for each in waits):
            mended.append(Command("record", "", command.stream, event=f"{at}"))
    return mended


def test_the_check_finds_what_brute_force_finds():
    hazards = set()
    for seed in SEEDS:
        commands = random_schedule(seed)
        found = sorted(races(commands), key=lambda race: race.earlier)
        last = {(race.later, race.tensor, commands[race.earlier].stream): race.earlier for race in found}
        assert last == oracle(commands), seed
        hazards |= {race.hazard for race in found} or {"none"}
    assert len(hazards) == 5


def test_the_missing_waits_mend_every_race_and_none_can_go():
    tried = 0
    for seed in SEEDS:
        commands = random_schedule(seed)
        waits = missing_waits(commands)
        assert not races(with_waits(commands, waits)), seed
        assert not oracle(with_waits(commands, waits)), seed
        for wait in waits:
            assert races(with_waits(commands, [other for other in waits if other is not wait])), seed
            tried += 1
    assert tried > 1000


def random_view(choose, whole):
    view = whole[
        tuple(
            slice(start := choose.randrange(size), choose.randint(start + 1, size), choose.choice([1, 1, 2]))
            for size in whole.shape
        )
    ]
    return view.transpose(0, choose.randrange(3))


def test_views_that_share_an_element_may_overlap():
    choose, whole = random.Random(0), torch.arange(4 * 5 * 6).view(4, 5, 6)
    apart = 0
    for _ in range(3000):
        first, second = random_view(choose, whole), random_view(choose, whole)
        shared = set(first.flatten().tolist()) & set(second.flatten().tolist())
        assert may_overlap(span(first), span(second)) or not shared
        apart += not may_overlap(span(first), span(second))
    assert apart > 2000


@pytest.mark.parametrize("dimension", range(3))
def test_the_chunks_of_a_tensor_lie_apart(dimension):
    for first, second in itertools.combinations(torch.empty(6, 6, 6).chunk(3, dimension), 2):
        assert not may_overlap(span(first), span(second))


def test_the_critical_path_goes_through_the_longer_branch():
    def run(name, stream, microseconds):
        return Command("run", name, stream, microseconds=microseconds)

    def wait(stream, other):
        return Command("record", "", other, event="e"), Command("wait", "", stream, event="e")

    commands = [run("stem", None, 1), *wait("side", None), run("long", "side", 5), run("short", None, 2)]
    slots = lanes.plan([Command("enter", ""), *commands, *wait(None, "side"), run("head", None, 1)])
    assert [slots[at].command.node for at in lanes.critical_path(slots)] == ["", "stem", "long", "head"]
    assert slots[-1].end == 7


def test_overlap_ignores_idle_time():
    kernels = [MeasuredKernel("k", "s", start, 10.0) for start in (0.0, 5.0, 100.0)]
    assert lanes.overlap(kernels) == 30 / 25
