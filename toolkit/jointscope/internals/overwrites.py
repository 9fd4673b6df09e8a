"""Finds outputs of Inductor's CUDA graphs that are still in use when their memory is reused.

A path is one walk down the cudagraph tree from a root, usually one training step. Paths are numbered.
"""

import itertools
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import eval_frame
from torch.multiprocessing.reductions import StorageWeakRef

from jointscope.internals import autograd, tree_nodes
from jointscope.internals.graph_calls import GraphCall, GraphKey, Overwrite
from jointscope.internals.listener import Listener

# After this many paths a loop has dropped an old output, unless it collects its outputs.
_PATHS_TO_WAIT = 3

# A parameter: the forward graph that takes it, its placeholder's name there, and the tensor.
Leaf = tuple[GraphKey, str, weakref.ref[Tensor]]
Leaves = Sequence[Leaf]


@dataclass(frozen=True)
class _StaleOutput:
    """An output that torch has invalidated. That takes its storage away, but a view of it keeps that."""

    graph_key: GraphKey
    position: int
    stack: str
    tensor: Callable[[], Tensor | None]
    storage: StorageWeakRef
    path: int


class OverwriteDetector:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.pool: list[range] = []
        self.paths = 0
        self.stale: list[_StaleOutput] = []
        self._last_with_backward = -1
        self._path_leaves: tuple[int, list[Any]] = -1, []

    def note_leaves(self, graph_key: GraphKey, wrapped: Any, inputs: Sequence[Any], manager: Any) -> None:
        """Notes the parameters of a forward that is about to warm up or be recorded."""
        self.pool = self.pool or tree_nodes.ranges_of_pool(manager.cuda_graphs_thread_pool)
        path = self.paths + (manager.current_node is None)
        leaves = [
            (graph_key, tree_nodes.placeholder(wrapped, at), weakref.ref(value))
            for at, value in enumerate(inputs)
            if graph_key.phase == "forward"
            and isinstance(value, Tensor)
            and value.requires_grad
            and value.is_leaf
        ]
        if self._path_leaves[0] != path:
            self._path_leaves = path, []
        self._path_leaves[1].extend(leaves)

    def note_stale_outputs(self, manager: Any) -> None:
        """Torch marks the outputs of a warm-up or a recording as dead. Those of a replay it just reuses."""
        for node in manager.current_node._path_from_root:
            graph_key = tree_nodes.key_of(manager, node.wrapped_function.id)
            if graph_key.phase == "backward":
                continue
            outputs = zip(node.outputs_weakrefs, node.tensor_weakrefs, node.stack_traces, strict=False)
            for at, (output, tensor, stack) in enumerate(outputs):
                if not output or not (pointer := output()):
                    continue
                # Forward also returns what it saves for backward, but those tensors do not require grad.
                if graph_key.phase == "inference" or getattr(tensor(), "requires_grad", False):
                    storage = StorageWeakRef(torch.UntypedStorage._new_with_weak_ptr(pointer))
                    self.stale.append(_StaleOutput(graph_key, at, stack or "", tensor, storage, self.paths))

    def after_call(self, call: GraphCall, at_root: bool) -> Leaves:
        """After any call but a replay. Returns the leaves that replays of its recording should check."""
        self.paths += at_root
        if self.stale:
            self._check_kept()
        if call.graph_key.phase != "backward" or self._last_with_backward == self.paths:
            return ()
        self._last_with_backward = self.paths
        leaves = self._path_leaves[1] if self._path_leaves[0] == self.paths else []
        self.check_gradients(leaves)
        return leaves

    def after_replay(self, at_root: bool, leaves: Leaves) -> None:
        self.paths += at_root
        if self.stale:
            self._check_kept()
        if leaves:
            self._last_with_backward = self.paths
            self.check_gradients(leaves)

    def check_gradients(self, leaves: Leaves) -> None:
        """Backward is about to accumulate, so a `.grad` that is in the pool is left from an earlier path."""
        for graph_key, name, reference in leaves:
            gradient = getattr(reference(), "grad", None)
            if gradient is None or type(gradient) is not Tensor or gradient.is_sparse:
                continue
            if autograd.is_overwritten(gradient) or self._is_in_pool(gradient.data_ptr()):
                self._listener.on_cudagraph_overwrite(Overwrite(graph_key, "gradient", name, ()))

    def _is_in_pool(self, address: int) -> bool:
        return any(address in part for part in self.pool)

    def _check_kept(self) -> None:
        """One old output may just be a loop variable. Two from one place mean that they are collected."""
        self.stale = [each for each in self.stale if each.tensor() is not None or not each.storage.expired()]
        old = [each for each in self.stale if each.path < self.paths - 1]
        first_paths: dict[tuple[GraphKey, int], int] = {}
        for each in old:
            if first_paths.setdefault((each.graph_key, each.position), each.path) != each.path:
                self._listener.on_cudagraph_overwrite(
                    Overwrite(each.graph_key, "kept", each.stack, _callers())
                )
        self.stale = [each for each in self.stale if each.path > self.paths - _PATHS_TO_WAIT]


def _callers() -> list[traceback.FrameSummary]:
    """The stack outside the compiled function."""
    stack = traceback.extract_stack()
    return list(itertools.takewhile(lambda frame: frame.filename != eval_frame.__file__, stack))
