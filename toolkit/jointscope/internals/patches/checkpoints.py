"""Counts the recomputations of each region that eager code runs under activation checkpointing."""

import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch._guards import CompileContext
from torch.utils import checkpoint

from jointscope.internals.listener import CheckpointedRegion, Listener, Recompute
from jointscope.internals.patches import table
from jointscope.internals.patches.backward_calls import BackwardCalls, callers
from jointscope.internals.patches.calls import variables_of


def is_checkpoint_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == checkpoint.__name__


class Checkpoints:
    def __init__(self, stack: ExitStack, listener: Listener, calls: BackwardCalls) -> None:
        self._listener = listener
        self._calls = calls
        self._regions: weakref.WeakKeyDictionary[Any, CheckpointedRegion] = weakref.WeakKeyDictionary()
        # The ids of the compiled graphs that ran under each checkpoint's pack hook.
        self.graphs_by_pack_hook: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        table.CHECKPOINTS.observe(stack, "_checkpoint_hook.__init__", self._forward)
        table.CHECKPOINTS.observe(stack, "_recomputation_hook.__init__", self._recompute)
        table.CHECKPOINTS.observe(stack, "__exit__", self._exit)
        table.CHECKPOINTS.observe(stack, "forward", self._reentrant_forward)
        table.CHECKPOINTS.observe(stack, "backward", self._reentrant_backward)
        table.CHECKPOINTS.observe(stack, "__enter__", self._enter_group)

    def _forward(self, original: Callable[..., None], hooks: Any, frame: Any) -> None:
        original(hooks, frame)
        cells = zip(frame.recompute_fn.__code__.co_freevars, frame.recompute_fn.__closure__, strict=True)
        function = next((cell.cell_contents for name, cell in cells if name == "fn"), None)
        if not (region := self._begin(frame, function, reentrant=False)):
            return
        self.graphs_by_pack_hook[hooks.pack_hook] = region.graphs
        self._regions[hooks] = region
        unpack = hooks.unpack_hook
        unpacked_by: dict[int, int] = {}

        def counting_unpack(holder: Any) -> Any:
            call = self._current_call(region)
            call.overlaps |= unpacked_by.setdefault(id(holder), call.number) != call.number
            try:
                return unpack(holder)
            except checkpoint.CheckpointError:
                call.failed = True
                raise

        counting_unpack.__module__ = unpack.__module__
        hooks.unpack_hook = counting_unpack

    def _recompute(self, original: Callable[..., None], hooks: Any, frame: Any, *args: Any) -> None:
        original(hooks, frame, *args)
        if region := self._regions.get(frame()):
            call = self._current_call(region)
            call.runs += 1
            call.graphs = self.graphs_by_pack_hook[hooks.pack_hook] = []
            self._regions[hooks] = region
            _at_boundary(region)

    def _exit(self, original: Callable[..., None], hooks: Any, *args: Any) -> None:
        original(hooks, *args)
        _at_boundary(self._regions.pop(hooks, None))

    def _reentrant_forward(self, original: Callable[..., Any], ctx: Any, function: Any, *args: Any) -> Any:
        if any(ctx.needs_input_grad):
            self._begin(ctx, function, reentrant=True)
        outputs = original(ctx, function, *args)
        _at_boundary(self._regions.get(ctx))
        return outputs

    def _reentrant_backward(self, original: Callable[..., Any], ctx: Any, *gradients: Any) -> Any:
        if region := self._regions.get(ctx):
            call = self._current_call(region)
            call.failed = not torch.autograd._is_checkpoint_valid()
            call.runs += not call.failed
        _at_boundary(region)
        results = original(ctx, *gradients)
        _at_boundary(region)
        return results

    def _enter_group(self, original: Callable[..., Any], group: Any) -> Any:
        if _is_in_group():
            self._listener.on_backward_error("nested", None, callers(sys._getframe()))
        return original(group)

    def _begin(self, owner: Any, function: Any, reentrant: bool) -> CheckpointedRegion | None:
        if CompileContext.try_get():  # the compiler is tracing it
            return None
        while hasattr(function, "func"):
            function = function.func
        named = getattr(function, "__self__", function) if hasattr(function, "__func__") else function
        named = getattr(named, "_orig_mod", named)
        name = getattr(named, "__name__", type(named).__name__)
        region = CheckpointedRegion(name, callers(sys._getframe()), reentrant, weakref.ref(owner))
        self._regions[owner] = region
        self._calls.tracks_plain_calls = True
        self._listener.on_checkpoint(region, _function_and_arguments)
        return region

    def _current_call(self, region: CheckpointedRegion) -> Recompute:
        if not region.calls or region.calls[-1].number != self._calls.number:
            region.calls.append(Recompute(self._calls.number, self._calls.stack, _is_in_group()))
        return region.calls[-1]


def _at_boundary(region: CheckpointedRegion | None) -> None:
    if region and region.on_boundary:
        region.on_boundary()


def _function_and_arguments() -> list[Any]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    call = next(
        (
            each
            for each in frames
            if each.f_globals is vars(checkpoint) and "function" in each.f_code.co_varnames
        ),
        None,
    )
    return list(variables_of(call).values()) if call else []


def _is_in_group() -> bool:
    return checkpoint.GraphExecGroup._get_current_group() is not None
