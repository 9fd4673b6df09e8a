"""Holds one device to `memory=`: decides at each pass whether to follow the plans or to measure first.

A pass is one forward and its backward. One of a kind that has not been seen runs under each region's lowest
plan, and is measured. Once the kinds repeat, their slack is shared out, and the regions are compiled again.
"""

import atexit
import itertools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from jointscope.internals import autograd, profiling, rank_store
from jointscope.internals.listener import listeners, report_limitation
from jointscope.internals.patches import dynamo, steps
from jointscope.measure.memory import capacity
from jointscope.model.plan import UNMEASURED, OverLimit, PeakError
from jointscope.model.text import byte_size
from jointscope.passes.plan.allotment import Slot
from jointscope.runtime.limit import refusal
from jointscope.runtime.limit.known_passes import KnownPasses
from jointscope.runtime.limit.measurement import Call, Measurement, Pass, allocated
from jointscope.runtime.limit.open_calls import Graph, OpenCalls
from jointscope.runtime.limit.plans import Plans
from jointscope.runtime.limit.residents import Residents
from jointscope.runtime.limit.setting import Setting

_MOST_MEASURED = 64  # a loop whose passes never repeat is not slowed for ever
_SEARCHED = 16  # passes that are measured to meet again one that went another way
_OTHER_BACKWARDS = 16  # after that many which do not reach a pass, it will never get its own
_BACKOFF = 4  # each solve, which compiles, waits for this many times as many passes as the one before

_pass_numbers = itertools.count()  # equal on all ranks


@dataclass(eq=False)
class _Running:
    """`candidates` are the known passes that this one may still be."""

    base: int
    candidates: list[Pass]
    follows_plans: bool
    number: int = field(default_factory=_pass_numbers.__next__)
    thread: int = field(default_factory=threading.get_ident)
    calls: list[Call] = field(default_factory=list)
    open_calls: OpenCalls = field(default_factory=OpenCalls)
    patches: ExitStack = field(default_factory=ExitStack)
    measurement: Measurement | None = None
    was_measured: bool = False
    other_backwards: Iterator[int] = field(default_factory=itertools.count)


class Limit:
    settling_passes = 0  # of all limits so far: those that did not yet run as later ones will

    def __init__(self, setting: Setting, device: torch.device) -> None:
        self.setting = setting
        self.nbytes = setting.bytes_on(device)
        self.known = KnownPasses(self.nbytes, setting.pinned_bytes)
        self.is_outdated = False
        self.has_refused = False
        self._device = device
        self._residents = Residents(device)
        self._plans: dict[str, Plans] = {}  # the one that was called last, for each region
        self._stale: set[Plans] = set()
        self._running: _Running | None = None
        self._highest = 0
        self._measured = 0
        self._to_search = 0
        self._repeats = 0
        self._patience = 1
        self._is_verified = True

    @property
    def is_in_pass(self) -> bool:
        return bool(self._running and not self._running.open_calls.is_over)

    def free_bytes(self) -> int:
        return self.nbytes - allocated(self._device, self._residents)

    def call(self, plans: Plans, sizes: tuple[int, ...], args: Sequence[Any]) -> Sequence[Any]:
        call = Call(plans.largest.region, sizes)
        self._plans[call.region] = plans
        running = self._running if self._running and self.is_in_pass else self._begin(call, args)
        slot = Slot(len(running.calls), call.region)
        running.calls.append(call)
        graph = self._choose(running, plans, slot)
        if (measurement := running.measurement) is None:
            return running.open_calls.run(graph, args)[0]
        try:
            self._require_capacity(running)
            measurement.use(args)
            measurement.enter(slot, "forward")
            outputs, node = running.open_calls.run(graph, args)
            measurement.leave(slot, "forward")
        except BaseException:
            self.close()
            raise
        if node is not None:
            measurement.follow_backward(slot, node)
            weakref.finalize(node, self._close_if_abandoned, running).atexit = False
        return outputs

    def close(self) -> None:
        """Stops measuring. Only the thread that started the profiler can stop it."""
        if (running := self._running) and running.thread == threading.get_ident():
            running.measurement = None
            running.patches.close()

    def _close_if_abandoned(self, running: _Running) -> None:
        if running is self._running and running.open_calls.is_abandoned and steps.is_outermost():
            self.close()

    def _begin(self, first: Call, args: Sequence[Any]) -> _Running:
        self.close()
        self._notice_higher_peak()
        start = first, self._residents.count_gradients(), allocated(self._device, self._residents)
        solved = [] if self._to_search else self.known.solved_like(*start)
        known = solved or ([] if self._to_search else self.known.like(*start))
        running = self._running = _Running(start[-1], known, follows_plans=bool(solved))
        # The pass before a solve is measured too: a first step lacks what earlier ones leave behind.
        is_last_repeat = self._repeats + 1 >= self._patience
        should_measure = not self._is_verified if solved else not known or is_last_repeat
        is_settling = should_measure or not solved or bool(self._stale)
        for listener in listeners:  # this also stops the trace of a run's profile
            listener.on_limited_pass(self.nbytes, is_settling)
        if should_measure and self._can_measure():
            self._measured += 1
            running.was_measured = True
            self._to_search = max(0, self._to_search - 1)
            self._residents.add(
                autograd.graph_tensors(args)[0] + [each for each in args if torch.is_tensor(each)]
            )
            running.measurement = Measurement(running.patches, self._device, self._residents, args)
            steps.before_other_profilers(running.patches, self.close)
            _when_idle(running.patches, self.close)
            rank_store.announce(f"pass {running.number}")
        if is_settling and (running.measurement or known):
            Limit.settling_passes += 1
            steps.around_backward_calls(running.patches, self._run_backward)
        return running

    def _notice_higher_peak(self) -> None:
        """Eager code can grow while the regions' inputs stay the same. Only a GPU has a counter for that."""
        if self._device.type != "cuda" or steps.is_capturing():
            return
        before, self._highest = self._highest, torch.cuda.max_memory_allocated(self._device)
        was_trusted = self._running and self._running.follows_plans and not self._running.was_measured
        if was_trusted and self._highest > max(before, self.nbytes):
            self._to_search = _SEARCHED
            self._report(self._highest)
            warnings.warn(
                f"The last step took {byte_size(self._highest)}, but memory= is "
                f"{byte_size(self.nbytes)}. The next steps use the lowest plans, and are measured.",
                stacklevel=1,
            )

    def _can_measure(self) -> bool:
        if self._measured >= _MOST_MEASURED:
            self._to_search, self._is_verified = 0, True
            obstacle = f"{_MOST_MEASURED} have been measured, and new kinds keep coming. Pad to a few shapes"
        elif profiling.is_running():
            obstacle = "a profiler is running. Start that after the fourth step"
        elif steps.is_capturing():
            obstacle = "more is allocated in this capture of a CUDA graph than before. Raise the limit"
        else:
            return True
        report_limitation(f"{UNMEASURED}: {obstacle}.")
        return False

    def _choose(self, running: _Running, plans: Plans, slot: Slot) -> Graph:
        at, call = slot.position, running.calls[-1]
        fitting = [
            each for each in running.candidates if at < len(each.calls) and each.calls[at].covers(call)
        ]
        if running.candidates and not fitting:
            self._to_search = _SEARCHED
            if running.follows_plans:
                self.close()
                warnings.warn(
                    f"This step calls {plans.name} more often, or with larger inputs, than the steps that "
                    "memory= measured, so it may go over the limit. The next steps are measured.",
                    stacklevel=1,
                )
        running.candidates = fitting
        extra = self.known.extras.get(slot) if running.follows_plans and fitting else None
        if extra is None:
            return plans.lowest
        if extra in plans.faster and plans.largest.covers(call):
            return plans.faster[extra]
        self._stale.add(plans)
        return plans.lowest

    def _require_capacity(self, running: _Running) -> None:
        """Otherwise the step runs to the end of its backward, to learn all that it needs."""
        *waiting, last = (self._plans[each.region] for each in running.calls)
        needed = running.base + sum(each.usage.held for each in waiting) + last.usage.peak
        pinned = sum(each.usage.pinned for each in (*waiting, last))
        if running.open_calls.lost:
            return
        if needed > max(self.nbytes, capacity(self._device)):
            self._refuse(
                refusal.over_capacity(self.nbytes, needed, self._device, last), rank_store.has_peers()
            )
        if pinned > self.setting.pinned_bytes and not running.follows_plans:
            self._refuse(refusal.over_pinned(self.setting.pinned_bytes, pinned), rank_store.has_peers())

    def _run_backward(self, backward: Callable[[], Any], roots: Sequence[Any]) -> Any:
        running = self._running
        if running is None or running.thread != threading.get_ident():
            return backward()
        try:
            if running.measurement:
                running.measurement.before_backward(roots)
            result = backward()
        except BaseException:
            self.close()
            raise
        if running.open_calls.has_backward:
            measurement = running.measurement
            self.close()
            self._end(running, measurement.result(running.calls) if measurement else None)
        elif next(running.other_backwards) == _OTHER_BACKWARDS:
            self.close()
        return result

    def _end(self, running: _Running, measured: Pass | None) -> None:
        if measured and running.follows_plans:
            self._verify(measured)
        elif measured:
            self._learn(measured, running.number)
        if running.candidates and not running.follows_plans:
            self._repeats += 1
            if self._repeats >= self._patience:
                self._repeats, self._patience = 0, _BACKOFF * self._patience
                self.known.solve(self._plans)
                self._stale.update(each for each in self._plans.values() if not self.known.is_compiled(each))
        if self._stale:
            for listener in listeners:
                listener.on_replan({each.compile_id for each in self._stale})
            for each in self._stale:
                dynamo.drop_compiled_code(each.code)
            self._stale, self._is_verified = set(), False

    def _verify(self, planned: Pass) -> None:
        self._is_verified = True
        if planned.peak > self.nbytes:
            self.known.widen_margin(planned.peak - self.nbytes)
            self._report(planned.peak)
            warnings.warn(
                f"The plans for memory= took {byte_size(planned.peak)}, which is over the limit of "
                f"{byte_size(self.nbytes)}. The next steps use the lowest plans, and then tighter ones.",
                stacklevel=1,
            )

    def _learn(self, own: Pass, number: int) -> None:
        shared, is_complete = rank_store.gather(f"pass {number}", own, expects_all=self._measured == 1)
        passes = [own, *(each for each in shared if each.rank != own.rank)]
        worst = max(passes, key=lambda each: each.peak)
        error = refusal.over_limit(self.nbytes, worst, self._plans) if worst.peak > self.nbytes else None
        if error:
            self._refuse(error, is_alone=not is_complete)
        for each in passes:
            is_ours = all(call.region in self._plans for call in each.calls)
            if is_ours and self.known.add(replace(each, base=own.base)):
                self._to_search = 0

    def _refuse(self, error: PeakError, is_alone: bool) -> None:
        """A rank that raised alone would leave the others waiting in their next collective."""
        self._report(error.lowest_bytes, str(error))
        if not is_alone:
            self.has_refused = True
            raise error
        warnings.warn(f"{error}\nThe other ranks may not know this, so the step goes on.", stacklevel=1)

    def _report(self, nbytes: int, message: str = "") -> None:
        assert self._running
        calls = self._running.calls
        source = self._plans[calls[0].region].source
        for listener in listeners:
            listener.on_over_limit(OverLimit("memory", self.nbytes, nbytes, len(calls), source, message))


def _when_idle(stack: ExitStack, close: Callable[[], None]) -> None:
    """If a forward's result is kept and gets no backward, the profiler would collect events for ever."""
    stack.callback(atexit.unregister, atexit.register(close))
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        shell.events.register("post_execute", close)
        stack.callback(shell.events.unregister, "post_execute", close)
