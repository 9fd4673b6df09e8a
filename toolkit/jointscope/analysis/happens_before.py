"""Finds data races between CUDA streams: conflicting accesses that no event or wait orders."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from jointscope.model.records import Access, Command

Hazard = Literal["read after write", "write after read", "write after write", "reuse"]
# For each stream, the position of its last command that is known to have finished.
Clock = dict[str | None, int]
# The last use of one allocation, by stream and span.
_Uses = dict[tuple[str | None, tuple[int, ...]], int]


@dataclass(frozen=True)
class Conflict:
    """Two commands on different streams, by position, of which `later` must follow `earlier`."""

    earlier: int
    later: int
    tensor: str
    hazard: Hazard


class Order:
    """Vector clocks for commands, which are issued one at a time."""

    def __init__(self, commands: Sequence[Command] = ()) -> None:
        self._clocks: list[Clock] = []
        self._stream_at: list[str | None] = []
        self._streams: dict[str | None, Clock] = {}
        self._events: dict[str | None, Clock] = {}
        self._host: Clock = {}
        for command in commands:
            self.issue(command)

    def issue(self, command: Command) -> None:
        clock = _merge(self._streams.get(command.stream, {}), self._host)
        if command.action == "wait":
            clock = _merge(clock, self._events.get(command.event, {}))
        clock[command.stream] = len(self._clocks)
        self._clocks.append(clock)
        self._stream_at.append(command.stream)
        self._streams[command.stream] = clock
        if command.action == "record":
            self._events[command.event] = clock
        elif command.action == "synchronize":
            awaited = [self._events.get(command.event, {})] if command.event else self._streams.values()
            self._host = _merge(self._host, *awaited)

    def follows(self, later: int, earlier: int) -> bool:
        return self._clocks[later].get(self._stream_at[earlier], -1) >= earlier

    def wait_for(self, earlier: int, whole_stream: bool) -> None:
        """As if the newest command had waited for `earlier`, or for all that its stream has had so far."""
        awaited = self._streams[self._stream_at[earlier]] if whole_stream else self._clocks[earlier]
        self._clocks[-1].update(_merge(self._clocks[-1], awaited))


def races(commands: Sequence[Command]) -> list[Conflict]:
    """Every conflict that nothing orders."""
    order = Order(commands)
    found = (conflict for batch in conflicts(commands) for conflict in batch)
    return [conflict for conflict in found if not order.follows(conflict.later, conflict.earlier)]


def missing_waits(commands: Sequence[Command]) -> list[Conflict]:
    """The races that each need an event of their own: those waits fix all, and none implies another."""
    return _insert_waits(commands, conflicts(commands), whole_stream=False)


def races_to_report(commands: Sequence[Command], whole_stream: bool) -> list[Conflict]:
    """One race for each missing wait, which is a `wait_stream` if `whole_stream`.

    Reuse of freed memory is usually fixed by record_stream, not by a wait, so it must not mask data races.
    """
    batches = list(conflicts(commands))
    without_reuse = ([each for each in batch if each.hazard != "reuse"] for batch in batches)
    reuses = [each for each in _insert_waits(commands, batches, whole_stream) if each.hazard == "reuse"]
    return _insert_waits(commands, without_reuse, whole_stream) + reuses


def _insert_waits(
    commands: Sequence[Command], batches: Iterable[list[Conflict]], whole_stream: bool
) -> list[Conflict]:
    order = Order()
    missing = []
    for command, batch in zip(commands, batches, strict=True):
        order.issue(command)
        # Newest first, since a wait for a command can imply only waits for older ones.
        for conflict in sorted(batch, key=lambda conflict: (-conflict.earlier, conflict.hazard == "reuse")):
            if not order.follows(conflict.later, conflict.earlier):
                order.wait_for(conflict.earlier, whole_stream)
                missing.append(conflict)
    return missing


def conflicts(commands: Sequence[Command]) -> Iterator[list[Conflict]]:
    """For each command, its conflicts with the latest accesses from other streams."""
    reads: dict[int, _Uses] = defaultdict(dict)
    writes: dict[int, _Uses] = defaultdict(dict)
    allocated_on: dict[int, str | None] = {}
    record_streamed: set[tuple[int, str | None]] = set()
    # The allocator returns a freed block to the stream that allocated it, which may reuse it at once.
    reusable: dict[str | None, list[tuple[int, str]]] = defaultdict(list)
    for at, command in enumerate(commands):
        found: list[Conflict] = []
        for access in command.accesses:
            memory = access.memory
            if command.action == "keep":
                record_streamed.add((memory, command.stream))
            elif command.action == "free":
                for (stream, _), use in (*reads[memory].items(), *writes[memory].items()):
                    if (
                        memory in allocated_on
                        and stream != allocated_on[memory]
                        and (memory, stream) not in record_streamed
                    ):
                        reusable[allocated_on[memory]].append((use, access.tensor))
            elif access.mode == "make":
                allocated_on[memory] = command.stream
                found += (Conflict(use, at, name, "reuse") for use, name in reusable.pop(command.stream, ()))
                writes[memory][command.stream, access.span] = at
            else:
                found += _hazards(at, command, access, reads[memory], writes[memory])
                (reads if access.mode == "read" else writes)[memory][command.stream, access.span] = at
        yield list(dict.fromkeys(found))


def _hazards(at: int, command: Command, access: Access, reads: _Uses, writes: _Uses) -> list[Conflict]:
    def among(uses: _Uses, hazard: Hazard) -> Iterator[Conflict]:
        for (stream, span), use in uses.items():
            if stream != command.stream and may_overlap(span, access.span):
                yield Conflict(use, at, access.tensor, hazard)

    if access.mode == "read":
        return [*among(writes, "read after write")]
    return [*among(writes, "write after write"), *among(reads, "write after read")]


def may_overlap(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """False if two spans are disjoint, either outright or modulo some stride, as two columns are."""
    if 0 in first[1::2] or 0 in second[1::2]:
        return False
    if not first or not second or first == second:
        return True

    def extent(span: tuple[int, ...], period: int) -> tuple[int, int]:
        start = span[0] % period
        dimensions = zip(span[1::2], span[2::2], strict=True)
        return start, start + sum((size - 1) * stride for size, stride in dimensions if stride % period)

    for period in {2**64, *first[2::2], *second[2::2]} - {0}:
        (low, high), (other_low, other_high) = sorted((extent(first, period), extent(second, period)))
        if high < other_low and other_high < low + period:
            return False
    return True


def _merge(clock: Clock, *others: Clock) -> Clock:
    joined = dict(clock)
    for other in others:
        for stream, at in other.items():
            if at > joined.get(stream, -1):
                joined[stream] = at
    return joined
