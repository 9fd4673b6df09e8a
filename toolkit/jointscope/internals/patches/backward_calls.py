"""Tracks the running call of `backward()` or `grad()`. Every step pays for this, so it does little."""

import itertools
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from traceback import FrameSummary
from types import FrameType
from typing import Any

from torch._guards import CompileContext

from jointscope.internals.errors import is_donated_buffer_error
from jointscope.internals.listener import Listener
from jointscope.internals.patches import table

_NEAREST_FRAMES = 24


class BackwardCalls:
    """The outermost call only: a reentrant checkpoint makes calls of its own."""

    def __init__(self, stack: ExitStack, listener: Listener) -> None:
        self.number = 0
        self.tracks_plain_calls = False  # those with neither `retain_graph` nor `inputs`
        self.retains = self.is_partial = False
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
        def run(*args: Any, **kwargs: Any) -> Any:
            # The engine takes outputs, gradients, retain_graph, create_graph and inputs.
            retain, inputs = args[2:5:2] if len(args) > 4 else (False, ())
            if not (retain or inputs or self.tracks_plain_calls) or self._frame or CompileContext.try_get():
                return original(*args, **kwargs)
            self._frame, self.retains, self.is_partial = sys._getframe(), retain, bool(inputs)
            self.number += 1
            if retain or inputs:
                self.tracks_plain_calls = True
                self.on_retain_or_partial()
            try:
                return original(*args, **kwargs)
            except RuntimeError as error:
                if is_donated_buffer_error(error):
                    self._listener.on_backward_error("donated", self.graph, self.stack)
                raise
            finally:
                self._frame = None

        return run


def callers(frame: FrameType) -> list[FrameSummary]:
    """Like `traceback.extract_stack`, but it opens no file."""
    nearest = itertools.islice(traceback.walk_stack(frame), _NEAREST_FRAMES)
    return [
        FrameSummary(each.f_code.co_filename, line, each.f_code.co_name, lookup_line=False)
        for each, line in nearest
    ][::-1]
