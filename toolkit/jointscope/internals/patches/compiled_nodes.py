"""Reports what eager autograd does with the one node that a compiled graph is to it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks

from jointscope.internals.fx_meta import storage_of
from jointscope.internals.listener import Listener
from jointscope.internals.patches import table
from jointscope.internals.patches.backward_calls import BackwardCalls, callers
from jointscope.internals.patches.checkpoints import Checkpoints, is_checkpoints


class Observer:
    """A plain step has no need of its seams, so each goes in when something calls for it."""

    def __init__(self, stack: ExitStack, listener: Listener) -> None:
        self._stack, self._listener = stack.enter_context(ExitStack()), listener
        self._calls = BackwardCalls(stack, listener)
        self._checkpoints = Checkpoints(stack, listener, self._calls)
        self._calls.on_unusual, self._sees_backward, self._sees_saving = self._see_backward, False, False
        self._hooked: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def see_saving(self) -> None:
        def save(original: Callable[..., None], ctx: Any, *tensors: Tensor) -> None:
            original(ctx, *tensors)
            if hooks := _top_saved_tensors_default_hooks(False):
                self._saving(ctx, tensors, hooks[0])

        if not self._sees_saving:
            self._sees_saving = True
            table.PACKING.observe(self._stack, "save_for_backward", save)

    def _saving(self, ctx: Any, tensors: tuple[Tensor, ...], pack: Any) -> None:
        if (graph := _graph_of(ctx)) is None or not tensors:
            return
        if is_checkpoints(pack):
            self._checkpoints.graphs_under.get(pack, []).append(graph)
            return
        self._see_backward()
        layouts = [(storage_of(each), _strides(each)) for each in tensors]
        self._hooked[ctx] = pack, callers(sys._getframe()), layouts
        self._listener.on_hooks(graph, pack, self._hooked[ctx][1], None)

    def _see_backward(self) -> None:
        if not self._sees_backward:
            self._sees_backward = True
            table.UNPACKING.observe_reads(self._stack, "saved_tensors", self._on_unpack)

    def _on_unpack(self, ctx: Any, tensors: tuple[Tensor, ...], frame: object) -> None:
        if (graph := _graph_of(ctx)) is None:
            return
        if ctx in self._hooked:
            self._compare(graph, tensors, *self._hooked[ctx])
        calls = self._calls
        calls.graph = graph
        if calls.is_partial and torch._C._current_graph_task_id() >= 0:
            wanted = [_is_wanted(node) for node, _ in ctx.next_functions if node]
            if not all(wanted):
                self._listener.on_partial_backward(
                    graph, calls.stack, sum(wanted), len(wanted), calls.retains
                )

    def _compare(
        self, graph: int, tensors: Sequence[Tensor], pack: Any, stack: Any, layouts: list[Any]
    ) -> None:
        pairs = list(zip(tensors, layouts, strict=True))
        self._listener.on_hooks(graph, pack, stack, any(storage_of(each) != old[0] for each, old in pairs))
        for position, (tensor, (_, expected)) in enumerate(pairs):
            got = _strides(tensor)
            if any(
                size > 1 and one != other
                for size, one, other in zip(tensor.shape, expected, got, strict=False)
            ):
                self._listener.on_new_strides(graph, pack, stack, position, (expected, got))


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tensor.stride() if tensor.layout == torch.strided and tensor.numel() else ()


def _graph_of(ctx: Any) -> int | None:
    return getattr(getattr(ctx, "_forward_cls", None), "_aot_id", None)


def _is_wanted(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # its answer for a leaf whose gradient grad() returns
        return True
