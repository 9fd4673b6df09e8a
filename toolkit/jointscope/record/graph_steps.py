"""Groups CUDA graph calls into training steps, and run-length encodes identical consecutive steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from jointscope.internals.graph_calls import CallInStep, GraphCall, ReplayQueue
from jointscope.model.cudagraphs import CudaGraphEvent

MAX_EVENTS = 10_000


@dataclass(eq=False, slots=True)
class CountedCall:
    """All calls that were alike. `event` has no step number or time, since those differ."""

    event: CudaGraphEvent
    count: int = 0


@dataclass(slots=True)
class _RepeatedSteps:
    """Steps in a row that made the same calls."""

    first_step: int
    calls: list[CountedCall]
    seconds: list[float]
    repeats: int = 1


class StepLog:
    def __init__(self, describe: Callable[[GraphCall], CountedCall]) -> None:
        self._describe = describe
        self._done: list[_RepeatedSteps] = []
        self._now = _RepeatedSteps(-1, [], [])
        self._events_left = MAX_EVENTS
        self._had_backward = False
        self.is_cut_short = False

    @property
    def current(self) -> int:
        return self._now.first_step

    def drain(self, queue: ReplayQueue) -> None:
        at = 0
        last_start = None
        while at < len(queue.calls):
            if self._starts_step(queue.calls[at]):
                self._close(self._now)
                self._had_backward = False
                at = last_start = at if last_start is None else self._skip_repeats(queue, last_start, at)
            self._add(queue.calls[at].call, queue.seconds[at])
            at += 1
        queue.calls.clear()
        queue.seconds.clear()

    def events(self) -> Iterator[CudaGraphEvent]:
        for steps in self._done[:-1] + _appended(self._done[-1:], self._now):
            for call, seconds in zip(steps.calls, steps.seconds, strict=True):
                yield replace(call.event, step=steps.first_step, repeats=steps.repeats, seconds=seconds)

    def _starts_step(self, served: CallInStep) -> bool:
        graph_key = served.call.graph_key
        if graph_key.phase == "backward" or self.current < 0:
            return self.current < 0
        if graph_key.phase == "inference" and self._had_backward and not served.is_marked:
            # An inference graph after backward is a compiled optimizer. Only its second call starts a step.
            seen = ((call.event.compile_id, call.event.part) for call in self._now.calls)
            return served.at_root and (graph_key.compile_id, graph_key.part) in seen
        return served.is_marked or served.at_root or self._had_backward

    def _add(self, served: GraphCall, seconds: float) -> None:
        call = self._describe(served)
        call.count += 1
        self._had_backward |= served.graph_key.phase == "backward"
        if len(self._now.calls) < self._events_left:
            self._now.calls.append(call)
            self._now.seconds.append(seconds)
        else:
            self.is_cut_short = True

    def _close(self, steps: _RepeatedSteps) -> None:
        if steps.calls:
            before = len(self._done)
            self._done[-1:] = _appended(self._done[-1:], steps)
            self._events_left -= len(steps.calls) * (len(self._done) - before)
        self._now = _RepeatedSteps(steps.first_step + steps.repeats, [], [])

    def _skip_repeats(self, queue: ReplayQueue, start: int, end: int) -> int:
        """Adds all following repeats of the step `start:end` at once, and returns the index after them."""
        step = queue.calls[start:end]
        period = len(step)
        stop = end
        # A repeat counts only if the next step's first call follows it. Otherwise it may be a longer step.
        while queue.calls[stop : stop + period + 1] == [*step, step[0]] and not self.is_cut_short:
            stop += period
        if repeats := (stop - end) // period:
            calls = [self._describe(served.call) for served in step]
            for call in calls:
                call.count += repeats
            seconds = [sum(queue.seconds[end + offset : stop : period]) for offset in range(period)]
            self._close(_RepeatedSteps(self.current, calls, seconds, repeats))
        return stop


def _appended(last: list[_RepeatedSteps], steps: _RepeatedSteps) -> list[_RepeatedSteps]:
    """`last`, which has at most one item, followed by `steps`. They merge if `steps` repeats that item."""
    if not last or last[0].calls != steps.calls or last[0].first_step + last[0].repeats != steps.first_step:
        return [*last, steps]
    seconds = [before + now for before, now in zip(last[0].seconds, steps.seconds, strict=True)]
    return [replace(last[0], seconds=seconds, repeats=last[0].repeats + steps.repeats)]
