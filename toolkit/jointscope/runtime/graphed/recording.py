"""One training step captured as a CUDA graph, with the copies that make a replay act like an eager call."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jointscope.fx import objects
from jointscope.fx.callables import describe_callable
from jointscope.fx.objects import reachable
from jointscope.fx.sources import user_source
from jointscope.internals import autograd, cuda_capture, tree_nodes
from jointscope.internals.cuda_capture import CaptureChecker, Uncapturable
from jointscope.internals.fx_meta import storage_of
from jointscope.internals.graph_calls import GraphKey, RecordingInfo
from jointscope.model.cudagraphs import GraphInput
from jointscope.model.source import Source
from jointscope.runtime.graphed.arguments import Arguments, name_of
from jointscope.runtime.graphed.gradients import Gradients
from jointscope.runtime.graphed.snapshot import Snapshot

_PLAIN_RESULTS = "Return tensors, or tuples, lists, dicts and dataclasses of them."
_IN_PLACE = "Update a tensor on the GPU in place, or do that outside the step."


class CaptureError(RuntimeError):
    """A step that cannot be a CUDA graph."""


class Recording:
    """Recording runs no kernel, and leaves the caller's tensors as they were."""

    def __init__(
        self,
        step: Callable[..., Any],
        arguments: Arguments,
        snapshot: Snapshot,
        graph: torch.cuda.CUDAGraph,
        pool: Any,
        graph_key: GraphKey,
    ) -> None:
        self.key = arguments.key
        self.snapshot = snapshot
        self._graph = graph
        self._buffers = [_buffer_like(tensor) for tensor in arguments.copied.values()]
        self._targets = [_unexpanded(buffer.detach()) for buffer in self._buffers]
        self._is_plain = not any(buffer.requires_grad or 0 in buffer.stride() for buffer in self._buffers)
        static = [(name, tensor) for name, tensor in snapshot.found.tensors.values() if tensor.is_cuda]
        names = (name_of(path, step) for path in arguments.copied)
        copied = list(zip(names, self._buffers, strict=True))
        self.gradients = Gradients([tensor for _, tensor in static])
        versions = [autograd.version_of(tensor) for _, tensor in static]
        inspector = CaptureChecker(
            {storage_of(buffer): name for name, buffer in copied},
            dict.fromkeys(self.gradients.replaced_storages, "a gradient"),
        )
        self.gradients.before_recording()
        try:
            self._output = self._capture(step, arguments, pool, inspector)
        finally:
            rebound, self.counters = snapshot.undo_step()
            self.gradients.after_recording(inspector.touched)
        if rebound:
            raise _error(step, None, f"gives {rebound[0]} a new value in Python", _IN_PLACE)
        for name, buffer in copied:
            if autograd.version_of(buffer):  # a compiled kernel wrote to it, unseen by the inspector
                raise _error(step, None, *cuda_capture.writes_to_input(name).args)
        self._written = [
            each for (_, each), old in zip(static, versions, strict=True) if autograd.version_of(each) != old
        ]
        in_pool = tree_nodes.ranges_of_pool(pool)
        if self._returns_hidden_tensors(in_pool):
            raise _error(step, None, "returns tensors inside an object that cannot be cloned", _PLAIN_RESULTS)
        self._watch_other_tensors(inspector, in_pool)
        copied += (("a gradient", each) for each in self.gradients.buffers.values())
        inputs = [GraphInput(name, "static", tensor.nbytes) for name, tensor in static]
        inputs += (GraphInput(name, "copied", _unexpanded(each.detach()).nbytes) for name, each in copied)
        output_bytes = sum(each.nbytes for each in (*objects.tensors_in(self._output), *self.gradients.new))
        self.summary = RecordingInfo(graph_key, None, inputs, output_bytes, sum(map(len, in_pool)))

    def matches(self, arguments: Arguments) -> bool:
        return arguments.key == self.key and self.snapshot.is_valid() and self.gradients.match()

    def replay(self, arguments: Arguments) -> Any:
        given = list(arguments.copied.values())
        sources = given if self._is_plain else [_unexpanded(tensor.detach()) for tensor in given]
        cuda_capture.copy_all(self._targets, sources)
        old_gradients = self.gradients.copy_in()
        self._graph.replay()
        self.gradients.copy_out(old_gradients)
        for tensor, buffer in () if self._is_plain else zip(given, self._buffers, strict=True):
            if buffer.grad is not None:
                tensor.backward(buffer.grad.clone())
        if self._written:
            torch.autograd.graph.increment_version(self._written)
        # Clones, since the next replay of any recording may write over the pool.
        return objects.map_tensors(self._output, Tensor.clone)

    def _returns_hidden_tensors(self, in_pool: list[range]) -> bool:
        cloned = set(map(id, objects.tensors_in(self._output)))
        others = (
            each for each in reachable([self._output]) if isinstance(each, Tensor) and id(each) not in cloned
        )
        return any(each.data_ptr() in part for each in others for part in in_pool)

    def _watch_other_tensors(self, inspector: CaptureChecker, in_pool: list[range]) -> None:
        ours = set(map(id, (*self.gradients.buffers.values(), *self._buffers)))
        alive = (each for reference in inspector.touched.values() if (each := reference()) is not None)
        on_gpu = (each for each in alive if each.is_cuda and id(each) not in ours)
        self.snapshot.also_watch(
            each for each in on_gpu if not any(each.data_ptr() in part for part in in_pool)
        )

    def _capture(
        self, step: Callable[..., Any], arguments: Arguments, pool: Any, inspector: CaptureChecker
    ) -> Any:
        buffers = dict(zip(map(id, arguments.copied.values()), self._buffers, strict=True))
        unused = iter(self._buffers)
        args, kwargs = objects.map_tensors(
            (arguments.args, arguments.kwargs), lambda each: next(unused) if id(each) in buffers else each
        )
        try:
            with (
                cuda_capture.restoring_on_error(objects.live_objects(torch.GradScaler)),
                cuda_capture.own_workspaces(),
                cuda_capture.capturing(self._graph, pool, self.snapshot.found.generators),
                inspector,
            ):
                return objects.map_tensors(step(*args, **kwargs), Tensor.detach)
        except torch.OutOfMemoryError:
            raise
        except (Uncapturable, RuntimeError, AssertionError) as error:
            source = user_source(traceback.extract_tb(error.__traceback__))
            raise _error(step, source, *_cause_and_fix(error)) from error


def _cause_and_fix(error: Exception) -> tuple[str, str]:
    text = str(error).strip().partition("\n")[0]
    if isinstance(error, Uncapturable):
        return error.args[0], error.args[1]
    if "synchronizing CUDA operation" in text:
        return (
            "makes the host wait for the GPU, or copies between the two",
            "Return the tensor, and read it after the step.",
        )
    if "capturable" in text:
        return (
            "steps an optimizer that keeps its state on the host",
            "Make the optimizer with capturable=True.",
        )
    return f"failed during the capture ({text})", "Move it out of the step."


def _error(step: Callable[..., Any], source: Source | None, what: str, fix: str) -> CaptureError:
    name, definition = describe_callable(step)
    where = f"{source} (`{source.text}`)" if source else f"the step ({definition})"
    return CaptureError(
        f"js.graphed cannot record {name}: {where} {what}. {fix} This call changed no tensor."
    )


def _buffer_like(tensor: Tensor) -> Tensor:
    buffer = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return buffer.requires_grad_(tensor.requires_grad)


def _unexpanded(tensor: Tensor) -> Tensor:
    """Narrows each stride-0 dimension to one element, because copy_ rejects an expanded destination."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
