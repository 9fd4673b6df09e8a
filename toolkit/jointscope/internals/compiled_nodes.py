"""Reports what eager autograd does with the one node that a compiled graph is to it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.autograd.function import BackwardCFunction, FunctionCtx

from jointscope.internals.backward_calls import BackwardCalls
from jointscope.internals.checkpoints import Checkpoints, is_checkpoints
from jointscope.internals.listener import Listener
from jointscope.internals.patching import observe_reads, substitute


def observe(stack: ExitStack, listener: Listener) -> None:
    observer = _Observer(stack.enter_context(ExitStack()), listener)
    substitute(stack, FunctionCtx, "save_for_backward", observer.saver)


class _Observer:
    def __init__(self, stack: ExitStack, listener: Listener) -> None:
        self._stack, self._listener = stack, listener
        self._calls = BackwardCalls(stack, listener)
        self._checkpoints = Checkpoints(stack, listener, self._calls)
        self._calls.on_unusual, self._sees_backward = self._see_backward, False

    def saver(self, original: Callable[..., None]) -> Callable[..., None]:
        def save(ctx: Any, *tensors: Tensor) -> None:
            original(ctx, *tensors)
            if hooks := _top_saved_tensors_default_hooks(False):
                self._saving(ctx, tensors, hooks[0])

        return save

    def _saving(self, ctx: Any, tensors: tuple[Tensor, ...], pack: Any) -> None:
        if (graph := _graph_of(ctx)) is None or not tensors:
            return
        if is_checkpoints(pack):
            self._checkpoints.graphs_under.get(pack, []).append(graph)

    def _see_backward(self) -> None:
        """A plain step has no need of this seam."""
        if not self._sees_backward:
            self._sees_backward = True
            observe_reads(self._stack, BackwardCFunction, "saved_tensors", self._unpacked)

    def _unpacked(self, ctx: Any, tensors: tuple[Tensor, ...]) -> None:
        if (graph := _graph_of(ctx)) is None:
            return
        calls = self._calls
        calls.graph = graph
        if calls.is_partial and torch._C._current_graph_task_id() >= 0:
            wanted = [_is_wanted(node) for node, _ in ctx.next_functions if node]
            if not all(wanted):
                self._listener.partly_differentiated(
                    graph, calls.stack, sum(wanted), len(wanted), calls.retains
                )


def _graph_of(ctx: Any) -> int | None:
    return getattr(getattr(ctx, "_forward_cls", None), "_aot_id", None)


def _is_wanted(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # its answer for a leaf whose gradient grad() returns
        return True
