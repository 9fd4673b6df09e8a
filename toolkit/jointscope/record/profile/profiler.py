"""Traces one warm step and times a few others. A step is warm if it neither compiles nor captures a graph."""

import statistics
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch

from jointscope.internals import profiling, streams
from jointscope.internals.patches import calls, steps, table
from jointscope.internals.trace import Event, Trace
from jointscope.model.profile import Profile
from jointscope.model.records import CALLER
from jointscope.record.frame_log import stream_labels
from jointscope.record.profile import reading, replays
from jointscope.record.profile.census import Census
from jointscope.record.profile.masks import Masks
from jointscope.record.profile.places import GraphCall
from jointscope.record.profile.reading import Boundary, Reading, StreamName
from jointscope.record.recorder import Recorder

_MAX_TRACES = 8  # a loop that never gets warm is not slowed for ever
_PICKY_TRACES = 4  # after that many, a step need not be like the one before
_MAX_STALL_SECONDS = 0.5
# A trace takes memory, so one that lasts this many seconds, and this many steps' time, is dropped.
_TOO_LONG = 30


class _Moment(NamedTuple):
    """A GPU passes `event` when it has done all that was launched by `seconds`."""

    seconds: float
    event: torch.cuda.Event | None


class Profiler:
    """Call `next_step` between steps, until `is_done`.

    With `is_brief`, it only measures, and looks for no waste. With `stalls`, the traced step queues up behind
    a long kernel, so that small kernels overlap as they would in a CUDA graph.
    """

    def __init__(
        self,
        stack: ExitStack,
        recorder: Recorder,
        timed_steps: int,
        is_brief: bool = False,
        stalls: bool = False,
    ) -> None:
        self.reading: Reading | None = None
        self.optimizers: WeakSet[object] = WeakSet()
        self.step_end = ""  # in words, if the steps were found in a loop
        self.is_working = False  # its own benchmarks are no steps
        self.patches = stack.enter_context(ExitStack())  # closed as soon as nothing more is needed
        self._recorder = recorder
        self.timed_steps = timed_steps
        self._stalls = stalls
        self._times: list[tuple[_Moment, _Moment]] = []
        self._began: _Moment | None = None
        self._is_warm = True
        self._counts: object = None
        self._captures = recorder.tree.warmups_and_recordings
        self._trace: Trace | None = None
        self._census: Census | None = None  # of the step that is being traced
        self._tracing = ExitStack()
        self._thread = 0
        self._traces = 0
        self._has_captured = False  # a CUDA graph, during this trace
        self._has_made_way = False  # for another profiler, which may come back
        self._began_under_other = False
        self._graphs: WeakKeyDictionary[Any, object] = WeakKeyDictionary()
        self._recordings: dict[object, list[Event]] = {}
        self._masks = None if is_brief else Masks()
        self._looking = self.patches.enter_context(ExitStack())
        self._is_possible = table.PROFILER.is_available()
        if self._masks and self._is_possible:
            self._masks.observe(self._looking)
        recorder.on_compile.append(self._interrupt)
        self.patches.callback(recorder.on_compile.remove, self._interrupt)
        self.patches.callback(self._stop)
        steps.before_other_profilers(self.patches, self._make_way)
        steps.around_cuda_graphs(self.patches, self._begin_capture, self._end_capture, self._replay)

    @property
    def is_done(self) -> bool:
        has_given_up = not self._is_possible or (self._traces >= _MAX_TRACES and not self._trace)
        if self.reading is None:
            return has_given_up
        # The steps next to the trace begin on an idle GPU, so later ones replace them if there are any.
        return len(self._times) >= self.timed_steps + 2 * (self.reading.device.type == "cuda")

    @property
    def met_profiler(self) -> bool:
        return self._has_made_way or self._began_under_other

    @property
    def times(self) -> list[float]:
        """The seconds of each timed step."""
        found = []
        for began, ended in self._times[-self.timed_steps :]:
            if self.reading and self.reading.device.type == "cuda" and began.event and ended.event:
                ended.event.synchronize()
                found.append(began.event.elapsed_time(ended.event) / 1e3)
            else:
                found.append(ended.seconds - began.seconds)
        return found

    def next_step(self, counts: object = None, restart: bool = False) -> None:
        """Steps are alike if their `counts` are. With `restart`, the steps so far were only parts of one."""
        self.is_working = True
        try:
            self._end_step(counts, restart)
            self._begin_step()
        except BaseException:
            self._is_possible = False
            self._stop()
            raise
        finally:
            self.is_working = False

    def profile(self) -> Profile | None:
        if self.reading is None:
            return None
        traced, times = self.reading.profile, self.times
        seconds = statistics.median(times)
        busy = traced.seconds - traced.idle_seconds
        logs = (log for log in self._recorder.frame_logs if log not in self._recorder.from_earlier_runs)
        return replace(
            traced,
            seconds=seconds,
            # Steps differ, so both bounds are needed: the profiler only adds idle time.
            idle_seconds=max(0.0, min(traced.idle_seconds, seconds - busy)),
            timed_steps=len(times),
            limit_bytes=self._recorder.memory_limit,
            compile_seconds_by_region={log.compile_id: log.compile_seconds for log in logs},
        )

    def limitations(self) -> list[str]:
        if self.reading:
            return list(self.reading.notes)
        if self.met_profiler:
            return [
                "The step was not profiled, because another profiler was running. Torch allows one at a time."
            ]
        if not self._is_possible:
            return []
        waiting = (
            f"It was taken to end with {self.step_end}, and at least two must follow"
            if self.step_end
            else (
                "This thread ran no optimizer, backward or compiled function. At least two steps must follow"
            )
        )
        return [
            f"The step was not profiled, because no warm step was seen whole. {waiting} the last that "
            "compiles or captures a CUDA graph."
        ]

    def _end_step(self, counts: object, restart: bool) -> None:
        ended = _now()
        has_captured = self._captures != self._recorder.tree.warmups_and_recordings
        is_warm = self._is_warm and not (has_captured or self._began_under_other or self._is_under_other())
        if restart:
            self.reading = None
        # A step that also evaluates, or that follows one which a GradScaler skipped, is not a typical one.
        if not self._times or (self._traces >= _PICKY_TRACES and not self.reading):
            self._counts = counts
        is_warm = is_warm and counts == self._counts
        if restart or not (is_warm or self.reading):
            self._stop()
            self._times = []
        elif self._trace and self._census:
            self._read(self._trace, self._census)
        elif self._began and is_warm:
            self._times = [*self._times[-self.timed_steps - 1 :], (self._began, ended)]

    def _begin_step(self) -> None:
        self._looking.close()
        # A timed step comes first. A loop's second step still has one-off work, such as DDP's buckets.
        # And torch writes to freed memory if a record_function begins in one trace and ends in the next.
        if self._times and not (self.reading or self.is_done):
            self._trace_step()
        self._is_warm, self._captures = True, self._recorder.tree.warmups_and_recordings
        self._began_under_other = self._is_under_other()
        self._began = _now()

    def _is_under_other(self) -> bool:
        """Another profiler, such as a nested run's, makes a step too slow to be timed."""
        return not self._trace and _is_taken()

    def _trace_step(self) -> None:
        if _is_taken():
            return
        _synchronize()
        census = Census([*self._recorder.names.roots(), *self.optimizers])
        if census.has_other_profiler:
            self._has_made_way = True
            return
        self._traces += 1
        running, self._census = self._start(), census
        census.mark_frees(self._tracing, running)
        if torch.cuda.is_initialized():
            labels = stream_labels(self._recorder.frame_logs).items()
            named = {label: streams.from_key(key) for key, label in labels if key.startswith("cuda")}
            for label, stream in (named | {CALLER: torch.accelerator.current_stream()}).items():
                with running.marked(StreamName(label)), stream:
                    profiling.stall_gpu(1e-9)
            _synchronize()
            if self._stalls:
                began, ended = self._times[-1]
                profiling.stall_gpu(min(10 * (ended.seconds - began.seconds), _MAX_STALL_SECONDS))
        running.mark(Boundary(frozenset(map(id, self.optimizers))))

    def _start(self) -> Trace:
        running = self._trace = Trace()
        self._thread, self._has_captured = threading.get_ident(), False
        steps.before_graph_calls(self._tracing, self._on_graph_call)
        return running

    def _on_graph_call(self, frame: FrameType) -> None:
        self._mark(_graph_call(frame, self._recorder))
        if self._census and self._began:
            began, ended = self._times[-1]
            if time.perf_counter() - self._began.seconds > _TOO_LONG * max(1, ended.seconds - began.seconds):
                self._interrupt()

    def _read(self, running: Trace, census: Census) -> None:
        running.mark(Boundary(frozenset(map(id, self.optimizers))))
        _synchronize()
        # CUDA graphs that CUPTI has seen are not safe without it.
        self._stop(detach=not self._graphs)
        self.reading = reading.read(running.events(), census, self._recorder, self._recordings, self._masks)

    def _stop(self, detach: bool = False) -> None:
        running, self._trace, self._census = self._trace, None, None
        if running:
            self._tracing.close()
            running.stop(detach)
            if self._has_captured:
                self._recordings |= replays.recordings_in(running.events())

    def _interrupt(self) -> None:
        self._is_warm = False
        if self._census and self._thread == threading.get_ident():  # tracing would slow the compiler badly
            self._stop()

    def _make_way(self) -> None:
        self._has_made_way = True
        self._interrupt()

    def _begin_capture(self, graph: object) -> Callable[[], None]:
        """Returns what to call once the capture has begun. Starting a trace is not allowed inside one."""
        self._is_warm = False
        key = self._graphs[graph] = object()
        if not (self._trace or self.reading or self.is_done or self._has_made_way or _is_taken()):
            self._start()
        self._has_captured = True
        return lambda: self._mark(replays.Capture(key))

    def _end_capture(self, graph: object) -> Callable[[], None]:
        """Returns what to call once the capture has ended."""
        self._mark(replays.Capture(self._graphs.get(graph)))
        return (lambda: None) if self._census else self._stop

    def _replay(self, graph: object) -> None:
        self._mark(replays.Replay(self._graphs.setdefault(graph, object())))

    def _mark(self, payload: object) -> None:
        if self._trace:
            self._trace.mark(payload)


def _graph_call(frame: FrameType, recorder: Recorder) -> GraphCall:
    log = recorder.log_of(frame.f_code)
    modules = calls.modules_in(calls.variables_of(frame), calls.calling_modules(frame))
    return GraphCall(log, {variable: id(module) for variable, module in modules.items()})


def _is_taken() -> bool:
    """Torch's profiler would also switch off one of Python's, such as cProfile."""
    return profiling.is_running() or sys.getprofile() is not None


def _now() -> _Moment:
    event = None
    if torch.cuda.is_initialized():
        (event := torch.cuda.Event(enable_timing=True)).record()
    return _Moment(time.perf_counter(), event)


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
