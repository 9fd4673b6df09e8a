"""Reports each warm-up, recording, replay and fallback of Inductor's cudagraph trees."""

import functools
import itertools
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from time import perf_counter
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch._inductor import cudagraph_trees

from jointscope.internals import tree_nodes
from jointscope.internals.graph_calls import CallInStep, GraphCall, RecordingInfo, ReplayQueue
from jointscope.internals.listener import Listener, report_bug
from jointscope.internals.overwrites import Leaf, Leaves, OverwriteDetector
from jointscope.internals.patches import table

_QUEUE_LENGTH = 1000
# Sampling is enough: a loop that accumulates into a `.grad` in the pool does so in every step.
_GRADIENTS_PER_CHECK = 31
# For each recording of a backward graph, the parameters that get their gradients in that step.
_leaves: WeakKeyDictionary[Any, Leaves] = WeakKeyDictionary()


@dataclass(slots=True)
class _Replay:
    in_step: tuple[CallInStep, CallInStep]  # by whether the user has just marked a new step
    node: weakref.ref[Any]
    leaves_to_check: Iterator[Leaf] | None = None  # one per replay, to keep replays cheap


def observe(stack: ExitStack, listener: Listener) -> None:
    if not table.CUDAGRAPH_TREES.is_available():
        return
    observer = _Observer(listener)
    table.CUDAGRAPH_TREES.substitute(stack, "execute_node", observer.wrap_replay)
    table.CUDAGRAPH_TREES.observe(stack, "run_eager", observer.warm_up)
    table.CUDAGRAPH_TREES.observe(stack, "record_function", observer.record)
    table.CUDAGRAPH_TREES.observe(stack, "dealloc_current_path_weakrefs", observer.invalidate)
    table.CUDAGRAPH_TREES.observe(stack, "remove_unaligned_input_idxs", observer.drop_unaligned)
    table.CUDAGRAPH_TREES.observe_reads(stack, "model", observer.on_model_read)


class _Observer:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._overwrites = OverwriteDetector(listener)
        self._replays: dict[int, _Replay] = {}  # by the id of the recording
        self._functions: WeakKeyDictionary[Any, dict[Any, tree_nodes.Function]] = WeakKeyDictionary()
        self._unaligned: set[int] = set()
        # The recordings whose next replay only has to be appended to the queue.
        self._fast_replays: dict[int, _Replay] = {}
        self._queue = ReplayQueue()
        listener.on_cudagraph_queue(self._queue)
        self._step_marks = cudagraph_trees.MarkStepBox.mark_step_counter
        self._gradients_seen = 0
        self._is_broken = False

    def wrap_replay(self, original: Callable[..., Any]) -> Callable[..., Any]:
        fast_replays, calls, seconds = self._fast_replays, self._queue.calls, self._queue.seconds
        marks = cudagraph_trees.MarkStepBox

        # Each Python call in here would add about a microsecond.
        def replay(manager: Any, node: Any, inputs: list[Any]) -> Any:
            start = perf_counter()
            outputs = original(manager, node, inputs)
            known = fast_replays.get(id(node))
            if not known or len(calls) >= _QUEUE_LENGTH:
                self._safely(self._report_replay, manager, node, perf_counter() - start)
                return outputs
            calls.append(known.in_step[self._step_marks != marks.mark_step_counter])
            seconds.append(perf_counter() - start)
            self._step_marks = marks.mark_step_counter
            leaf = known.leaves_to_check and next(known.leaves_to_check)
            if leaf and getattr(leaf[2](), "grad", None) is not None:
                if not self._gradients_seen % _GRADIENTS_PER_CHECK:
                    self._safely(self._overwrites.check_gradients, [leaf])
                self._gradients_seen += 1
            return outputs

        return replay

    def warm_up(self, original: Callable[..., Any], manager: Any, inputs: list[Any], function_id: Any) -> Any:
        def describe() -> GraphCall:
            function = self._prepare(manager, function_id, inputs)
            differences = {} if function_id in manager.warmed_up_functions else function.new_sizes
            return GraphCall(
                function.graph_key, "warm-up", tree_nodes.why_warm_up(manager, function_id), None, differences
            )

        call = self._safely(describe)
        at_root = manager.current_node is None
        start = perf_counter()
        outputs = original(manager, inputs, function_id)
        self._safely(self._report, call, at_root, perf_counter() - start)
        return outputs

    def record(self, original: Callable[..., Any], manager: Any, inputs: list[Any], function_id: Any) -> Any:
        def report(seconds: float) -> None:
            pool = self._overwrites.pool = tree_nodes.ranges_of_pool(manager.cuda_graphs_thread_pool)
            known = self._describe_recording(manager, sum(map(len, pool)))
            in_step = known.in_step[False]
            call = replace(
                in_step.call, kind="record", differences=differences, stack=traceback.extract_stack()
            )
            if leaves := self._report(call, in_step.at_root, seconds):
                _leaves[manager.current_node] = leaves
                known.leaves_to_check = itertools.cycle(leaves)

        self._safely(self._prepare, manager, function_id, inputs)
        differences = self._safely(tree_nodes.differences, manager, function_id, inputs)
        start = perf_counter()
        outputs = original(manager, inputs, function_id)
        self._safely(report, perf_counter() - start)
        return outputs

    def invalidate(self, original: Callable[..., None], manager: Any) -> None:
        self._fast_replays.clear()
        self._safely(self._overwrites.note_stale_outputs, manager)
        original(manager)

    def drop_unaligned(self, original: Callable[..., Any], inputs: list[Any], static: Any) -> Any:
        aligned = original(inputs, static)
        self._unaligned = {at for at in set(static) - set(aligned) if not isinstance(inputs[at], int)}
        return aligned

    def on_model_read(self, wrapped: Any, model: Callable[..., Any], reader: FrameType) -> Any:
        """The manager's `_run` reads `wrapped.model` only to fall back to running without a CUDA graph."""
        if reader.f_code.co_qualname != "CUDAGraphTreeManager._run":
            return model
        manager = reader.f_locals["self"]

        def fall_back(inputs: list[Any]) -> Any:
            start = perf_counter()
            outputs = model(inputs)
            self._safely(self._report_fallback, manager, wrapped.id, perf_counter() - start)
            return outputs

        return fall_back

    def _report_fallback(self, manager: Any, function_id: Any, seconds: float) -> None:
        function = self._function(manager, function_id, [])
        function.fallback = function.fallback or tree_nodes.fallback(manager, function_id, function.graph_key)
        at_root = manager.current_node is None or manager.can_start_new_generation()
        self._report(function.fallback, at_root, seconds)

    def _report_replay(self, manager: Any, node: Any, seconds: float) -> None:
        known = self._replays.get(id(node)) or self._describe_recording(manager, None)
        self._emit(known.in_step[False], seconds)
        if (leaves := _leaves.get(node, ())) and not known.leaves_to_check:  # recorded in an earlier run
            known.leaves_to_check = itertools.cycle(leaves)
            self._overwrites.pool = tree_nodes.ranges_of_pool(manager.cuda_graphs_thread_pool)
        self._overwrites.after_replay(known.in_step[False].at_root, leaves)
        if not self._overwrites.stale:
            self._fast_replays[id(node)] = known

    def _report(self, call: GraphCall, at_root: bool, seconds: float) -> Leaves:
        self._emit(CallInStep(call, at_root, False), seconds)
        return self._overwrites.after_call(call, at_root)

    def _emit(self, in_step: CallInStep, seconds: float) -> None:
        # torch.compiler.reset sets the counter back, and that begins a step too.
        marks = cudagraph_trees.MarkStepBox.mark_step_counter
        is_marked, self._step_marks = self._step_marks != marks, marks
        self._listener.on_cudagraph_call(replace(in_step, is_marked=True) if is_marked else in_step, seconds)

    def _safely(self, read: Callable[..., Any], *args: Any) -> Any:
        """Stops observing at the first error: the manager changes between releases, and the step must run."""
        if self._is_broken:
            return None
        try:
            return read(*args)
        except Exception as error:
            self._is_broken = True
            report_bug(read, error)

    def _function(self, manager: Any, function_id: Any, inputs: list[Any]) -> tree_nodes.Function:
        known = self._functions.setdefault(manager, {})
        unaligned, self._unaligned = self._unaligned, set()
        if function_id not in known:
            known[function_id] = tree_nodes.describe_function(manager, function_id, inputs, unaligned, known)
        return known[function_id]

    def _prepare(self, manager: Any, function_id: Any, inputs: list[Any]) -> tree_nodes.Function:
        function = self._function(manager, function_id, inputs)
        self._overwrites.paths += bool(self._queue.calls)  # the fast replays do not count paths
        self._overwrites.note_leaves(function.graph_key, manager.ids_to_funcs[function_id], inputs, manager)
        return function

    def _forget(self, identity: int, reference: object) -> None:
        del self._replays[identity]
        self._fast_replays.pop(identity, None)

    def _describe_recording(self, manager: Any, pool_bytes: int | None) -> _Replay:
        """Describes the current recording, after any ancestors that were recorded before this run."""
        parent = None
        for node in manager.current_node._path_from_root:
            if id(node) not in self._replays:
                function = self._function(manager, node.wrapped_function.id, node.reconstructed_inputs)
                inputs = tree_nodes.inputs_of(node, function.misaligned)
                pool = pool_bytes if node is manager.current_node else None
                recorded = RecordingInfo(
                    function.graph_key, parent, inputs, tree_nodes.output_bytes(node), pool
                )
                is_empty = getattr(node.wrapped_function, "kernel_free_cudagraph", False)  # torch 2.16
                reason = (
                    "it has no kernel, so nothing is launched" if is_empty else "a recording fitted the call"
                )
                call = GraphCall(function.graph_key, "replay", reason, recorded)
                forget = weakref.ref(node, functools.partial(self._forget, id(node)))
                self._replays[id(node)] = _Replay(
                    (CallInStep(call, not parent, False), CallInStep(call, not parent, True)), forget
                )
            parent = self._replays[id(node)].in_step[False].call.recorded
        return self._replays[id(manager.current_node)]
