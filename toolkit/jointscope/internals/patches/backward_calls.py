"""Tracks the running call of `backward()` or `grad()`. Every step pays for this, so it does little."""

import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from traceback import FrameSummary
from types import FrameType
from typing import Any

from torch._C._autograd import _get_sequence_nr
from torch._guards import CompileContext

from jointscope.internals import errors
from jointscope.internals.listener import Listener, call_or_report
from jointscope.internals.patches import table
from jointscope.internals.patches.backward_errors import diagnose, edges
from jointscope.model.autograd import BackwardError

_NEAREST_FRAMES = 24


class _Step(threading.local):
    """The last backward call that freed its graph. Each thread numbers its own autograd nodes."""

    began = 0  # the sequence number of the first node after it
    roots: Sequence[object] = ()  # where it started


_step = _Step()


class BackwardCalls:
    """The outermost call only: a reentrant checkpoint makes calls of its own."""

    def __init__(self, stack: ExitStack, listener: Listener) -> None:
        self.number = 0
        self.tracks_plain_calls = False  # those with neither `retain_graph` nor `inputs`
        self.retains = self.is_partial = self.creates_graph = False
        self.last_create_graph: tuple[int, list[FrameSummary]] | None = None  # its graph and its stack
        self.graph: int | None = None  # AOTAutograd's id of the compiled graph that it reached last
        self.on_retain_or_partial: Callable[[], None] = lambda: None
        self._frame: FrameType | None = None
        self._listener = listener
        table.BACKWARD_CALLS.substitute(stack, "_engine_run_backward", self._engine)

    @property
    def stack(self) -> list[FrameSummary]:
        """The stack of the backward call, even when read from one of autograd's worker threads."""
        return callers(self._frame or sys._getframe())

    def _engine(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def run(roots: Any, *args: Any, **kwargs: Any) -> Any:
            # The engine takes outputs, gradients, retain_graph, create_graph and inputs.
            retain, creates_graph, inputs = args[1:4] if len(args) > 3 else (False, False, ())
            is_plain = not (retain or creates_graph or inputs)
            is_tracked = (self.tracks_plain_calls or not is_plain) and not self._frame
            if is_tracked := is_tracked and not CompileContext.try_get():
                self._frame, self.retains, self.is_partial = sys._getframe(), retain, bool(inputs)
                self.creates_graph = creates_graph
                self.number += 1
                if not is_plain:
                    self.tracks_plain_calls = True
                    self.on_retain_or_partial()
            began, last_roots = _step.began, _step.roots
            try:
                return original(roots, *args, **kwargs)
            except Exception as error:
                if not CompileContext.try_get():
                    call_or_report(self._explain, error, roots, began, last_roots)
                raise
            finally:
                if is_tracked:
                    self._frame = None
                if not retain and not CompileContext.try_get():
                    _step.began, _step.roots = _get_sequence_nr(), _numbers(roots)

        return run

    def _explain(self, error: Exception, roots: Any, began: int, last_roots: object) -> None:
        listener, is_donated = self._listener, errors.is_donated_buffer_error(error)
        if errors.is_double_backward(error) or (is_donated and self.creates_graph):
            graph, stack = self.last_create_graph or (None, self.stack)
            listener.on_backward_failure(BackwardError("double"), graph, stack)
        elif is_donated:
            listener.on_backward_error("donated", self.graph, self.stack)
        elif found := diagnose(error, edges(roots), began, _numbers(roots) == last_roots):
            errors.mark_as_explained(error)
            listener.on_backward_failure(found[1], found[0], self.stack)
        else:
            listener.on_step_error(error)


def _numbers(roots: Any) -> list[tuple[int, int]]:
    """Identifies the roots without keeping their graph alive."""
    return [(node._sequence_nr(), output) for node, output in edges(roots)]


def callers(frame: FrameType) -> list[FrameSummary]:
    """Like `traceback.extract_stack`, but it opens no file."""
    nearest = itertools.islice(traceback.walk_stack(frame), _NEAREST_FRAMES)
    return [
        FrameSummary(each.f_code.co_filename, line, each.f_code.co_name, lookup_line=False)
        for each, line in nearest
    ][::-1]
