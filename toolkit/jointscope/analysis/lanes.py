"""Simulates each stream's timeline (its "lane") with no launch overhead, and measures kernel overlap."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from jointscope.analysis import happens_before
from jointscope.model.records import Command, MeasuredKernel


@dataclass(frozen=True)
class Slot:
    """A scheduled op. `awaits`, `should_await` (missing waits) and `held_up_by` are indices of slots."""

    command: Command
    start: float
    awaits: tuple[int, ...]
    should_await: tuple[int, ...]
    held_up_by: int | None

    @property
    def end(self) -> float:
        return self.start + self.command.microseconds


def plan(commands: Sequence[Command]) -> list[Slot]:
    """Schedules as if no wait were missing. Entering and leaving the call are ops that take no time."""
    missing: dict[int, list[int]] = defaultdict(list)
    for race in happens_before.races_to_report(commands, whole_stream=False):
        if race.hazard != "reuse":  # record_stream fixes that without a wait
            missing[race.later].append(race.earlier)
    slot_of: dict[int, int] = {}
    slots: list[Slot] = []
    # The ops that the next one on each stream must follow, and those that each event stands for.
    dependencies: dict[str | None, set[int]] = {}
    events: dict[str | None, set[int]] = {}
    host: set[int] = set()
    entry = 0
    for position, command in enumerate(commands):
        here = dependencies.setdefault(command.stream, set())
        if command.action == "record":
            events[command.event] = set(here)
        elif command.action == "wait":
            here |= events.get(command.event, set())
        elif command.action == "synchronize":
            host = host.union(
                *([events.get(command.event, set())] if command.event else dependencies.values())
            )
            for waiting in dependencies.values():
                waiting |= host
        elif command.action in ("enter", "run", "leave"):
            if command.action == "enter":
                entry = len(slots)
            # The host cannot launch an op before the call, whether or not its stream waits.
            needs = tuple(slot_of[at] for at in missing[position])
            earlier = (here or host) | {*needs} | ({entry} if entry < len(slots) else set())
            latest = max(sorted(earlier), key=lambda at: slots[at].end, default=None)
            awaits = tuple(sorted(at for at in here or host if slots[at].command.stream != command.stream))
            slot_of[position] = len(slots)
            dependencies[command.stream] = {len(slots)}
            slots.append(Slot(command, 0.0 if latest is None else slots[latest].end, awaits, needs, latest))
    return slots


def critical_path(slots: Sequence[Slot]) -> list[int]:
    """The chain that ends last. Shortening any other op gains nothing."""
    path: list[int] = []
    at = max(reversed(range(len(slots))), key=lambda at: slots[at].end, default=None)
    while at is not None:
        path.append(at)
        at = slots[at].held_up_by
    return path[::-1]


def overlap(kernels: Sequence[MeasuredKernel]) -> float | None:
    """How many kernels run at once, on average, while any does."""
    busy = until = 0.0
    for kernel in sorted(kernels, key=lambda kernel: kernel.start):
        end = kernel.start + kernel.microseconds
        busy += max(0.0, end - max(until, kernel.start))
        until = max(until, end)
    return sum(kernel.microseconds for kernel in kernels) / busy if busy else None
