"""Finds the steps of an unchanged training loop.

A step ends with an optimizer's. Until one is seen it ends with a backward, and until then at the next call of
the first compiled function. Each of these that turns up starts the profile again.
"""

import threading
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from jointscope.internals.patches import steps
from jointscope.record.profile.profiler import Profiler

_CALL, _BACKWARD, _OPTIMIZER = range(3)
_ENDS = ("the next call of the first compiled function", "backward", "an optimizer's step")


class Loop:
    def __init__(self, stack: ExitStack, profiler: Profiler) -> None:
        self._profiler = profiler
        self._level = _CALL
        self._ender: int | None = None  # the id of the compiled function or the optimizer that ends a step
        self._has_repeated = False  # whether that has ended a second step
        self._counts = [0, 0, 0]  # of this step's signals, by level
        self._thread = threading.get_ident()
        self._is_finished = False
        self._capturing: list[tuple[int, object]] = []
        self._in_graph: WeakKeyDictionary[Any, list[tuple[int, object]]] = WeakKeyDictionary()
        self._calls = profiler.patches.enter_context(ExitStack())
        steps.before_entry_calls(self._calls, lambda entry: self._signal(_CALL, entry))
        steps.after_backward_calls(profiler.patches, lambda: self._signal(_BACKWARD, None))
        # Torch is going through its hooks when this one runs, so it cannot be removed until the block ends.
        steps.after_optimizer_steps(stack, lambda optimizer: self._signal(_OPTIMIZER, optimizer))
        steps.after_cuda_graphs(profiler.patches, self._captured, self._replayed)

    def _captured(self, graph: object) -> None:
        self._in_graph[graph], self._capturing = self._capturing, []

    def _replayed(self, graph: object) -> None:
        """A replay stands for the backward and the optimizer step that it captured, or else for a call."""
        for level, ender in self._in_graph.get(graph) or [(_CALL, graph)]:
            self._signal(level, ender)

    def _signal(self, level: int, ender: Any) -> None:
        profiler = self._profiler
        if self._is_finished or profiler.is_working or threading.get_ident() != self._thread:
            return
        if steps.is_capturing():
            self._capturing += [(level, ender)] * (level > _CALL)
            return
        self._counts[level] += 1
        if level == _CALL and self._ender is None:
            self._ender, profiler.step_end = id(ender), _ENDS[level]
            return
        # With several optimizers, the one that came last in the first step ends each.
        is_new_optimizer = level == _OPTIMIZER and ender not in profiler.optimizers
        is_new = level > self._level or (is_new_optimizer and not self._has_repeated)
        if is_new:
            self._level, self._ender, profiler.step_end = level, id(ender), _ENDS[level]
        if is_new_optimizer:
            profiler.optimizers.add(ender)
        if level == self._level and id(ender) == self._ender:
            counts, self._counts, self._has_repeated = tuple(self._counts), [0, 0, 0], not is_new
            if is_new or not profiler.is_done:
                profiler.next_step(counts, restart=is_new)
        if profiler.is_done and self._level > _CALL:
            self._calls.close()
        if profiler.is_done and self._level == _OPTIMIZER:
            self._is_finished = True
            profiler.patches.close()
