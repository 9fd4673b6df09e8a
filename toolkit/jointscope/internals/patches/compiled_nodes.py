"""Reports saved-tensor hooks and partial backward calls at the autograd node of a compiled graph."""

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
from jointscope.internals.patches.backward_errors import aot_id
from jointscope.internals.patches.checkpoints import Checkpoints, is_checkpoint_hook
from jointscope.model.autograd import BackwardError


class Observer:
    """A plain step needs neither patch, so each is installed on first use."""

    def __init__(self, stack: ExitStack, listener: Listener) -> None:
        self._stack = stack.enter_context(ExitStack())
        self._listener = listener
        self._calls = BackwardCalls(stack, listener)
        self._checkpoints = Checkpoints(stack, listener, self._calls)
        self._calls.on_retain_or_partial = self._patch_unpacking
        self._is_saving_patched = self._is_unpacking_patched = False
        self._hooked: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def patch_saving(self) -> None:
        if not self._is_saving_patched:
            self._is_saving_patched = True
            table.PACKING.observe(self._stack, "save_for_backward", self._on_save)

    def _on_save(self, original: Callable[..., None], ctx: Any, *tensors: Tensor) -> None:
        original(ctx, *tensors)
        hooks = _top_saved_tensors_default_hooks(False)
        if not hooks or not tensors or (graph := aot_id(ctx)) is None:
            return
        pack = hooks[0]
        if is_checkpoint_hook(pack):
            self._checkpoints.graphs_by_pack_hook.get(pack, []).append(graph)
            return
        self._patch_unpacking()
        layouts = [(storage_of(each), _strides(each)) for each in tensors]
        self._hooked[ctx] = pack, callers(sys._getframe()), layouts
        self._listener.on_hooks(graph, pack, self._hooked[ctx][1], None)

    def _patch_unpacking(self) -> None:
        if not self._is_unpacking_patched:
            self._is_unpacking_patched = True
            table.UNPACKING.observe_reads(self._stack, "saved_tensors", self._on_unpack)

    def _on_unpack(self, ctx: Any, tensors: tuple[Tensor, ...], frame: object) -> None:
        if (graph := aot_id(ctx)) is None:
            return
        if ctx in self._hooked:
            self._compare(graph, tensors, *self._hooked[ctx])
        calls = self._calls
        calls.graph = graph
        if torch._C._current_graph_task_id() < 0:
            return
        if calls.creates_graph and torch.is_grad_enabled():
            self._on_create_graph(ctx, graph, has_saved=any(each.is_floating_point() for each in tensors))
        elif calls.is_partial:
            wanted = [_will_execute(node) for node, _ in ctx.next_functions if node]
            if not all(wanted):
                self._listener.on_partial_backward(
                    graph, calls.stack, sum(wanted), len(wanted), calls.retains
                )

    def _on_create_graph(self, ctx: Any, graph: int, has_saved: bool) -> None:
        stack, listener = self._calls.stack, self._listener
        self._calls.last_create_graph = graph, stack

        # Torch 2.11 raises in the second backward only if a saved tensor needs a gradient.
        def check(gradients: Sequence[Tensor | None], _: object) -> None:
            if not any(each is not None and each.requires_grad for each in gradients):
                listener.on_backward_failure(BackwardError("constant"), graph, stack)
            hook.remove()

        if has_saved:  # otherwise the gradient is constant in eager too
            hook = ctx.register_hook(check)

    def _compare(
        self, graph: int, tensors: Sequence[Tensor], pack: Any, stack: Any, layouts: list[Any]
    ) -> None:
        pairs = list(zip(tensors, layouts, strict=True))
        self._listener.on_hooks(graph, pack, stack, any(storage_of(each) != old[0] for each, old in pairs))
        for position, (tensor, (_, expected)) in enumerate(pairs):
            got = _strides(tensor)
            dimensions = zip(tensor.shape, expected, got, strict=False)
            if any(size > 1 and one != other for size, one, other in dimensions):
                self._listener.on_new_strides(graph, pack, stack, position, (expected, got))


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tensor.stride() if tensor.layout == torch.strided and tensor.numel() else ()


def _will_execute(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # torch raises for a leaf whose gradient grad() returns
        return True
