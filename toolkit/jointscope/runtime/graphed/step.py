"""`js.graphed`: decides at each call whether to replay a CUDA graph, capture one, or warm up eagerly."""

import functools
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from jointscope.fx import objects
from jointscope.fx.callables import describe_callable
from jointscope.internals import cuda_capture, graph_calls
from jointscope.internals.cuda_capture import NeedsCompiling
from jointscope.internals.graph_calls import Difference, GraphCall
from jointscope.internals.listener import listeners
from jointscope.runtime.graphed.arguments import Arguments, Path, name_of
from jointscope.runtime.graphed.learning_rates import LearningRates
from jointscope.runtime.graphed.recording import CaptureError, Recording
from jointscope.runtime.graphed.snapshot import Snapshot
from jointscope.runtime.limit.limit import Limit

_MISSES_TO_WARN_AT = 20


class Graphed:
    def __init__(self, step: Callable[..., Any], static: list[Any], max_graphs: int) -> None:
        functools.update_wrapper(self, step, updated=())
        self._step = step
        self._static = static
        self._max_graphs = max_graphs
        self._name, self._source = describe_callable(step)
        self._graph_key = graph_calls.GraphKey("step", name=self._name)
        # Both are ordered most recently used first.
        self._recordings: list[tuple[Recording, GraphCall]] = []
        self._warm: list[tuple[dict[Path, Any], Snapshot]] = []
        self._static_tensors: dict[int, Tensor] = {}
        self._rates = LearningRates()
        self._generators: set[torch.Generator] = set()
        self._misses = 0
        self._pool: Any = None
        self._stream: torch.cuda.Stream | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        start = perf_counter()
        try:
            with self._rates.in_tensors():
                output, call = self._run(args, kwargs)
        except CaptureError as error:
            if not self._rates.give_up():
                raise
            # With a float that keeps changing, every call is a warm-up, and that works for any step.
            warnings.warn(f"{error} It runs eagerly for as long as the learning rate changes.", stacklevel=2)
            output, call = self._run(args, kwargs)
        for listener in listeners:
            listener.on_cudagraph_call(
                graph_calls.CallInStep(call, at_root=True, is_marked=True), perf_counter() - start
            )
        return output

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, GraphCall]:
        arguments = Arguments(args, kwargs, self._static_tensors)
        at = next((at for at, (each, _) in enumerate(self._recordings) if each.matches(arguments)), None)
        if self._recordings:
            self._recordings[0][0].gradients.reclaim(replays_next=at == 0)
        if at is None:
            for _, warm in self._warm[:1]:  # a rate that changes before a recording is made keeps changing
                self._rates.follow_changed(warm.found)
            with self._rates.in_tensors():
                return self._warm_up_or_record(args, kwargs, arguments)
        recording, call = used = self._recordings.pop(at)
        self._recordings.insert(0, used)
        self._misses = 0
        return recording.replay(arguments), call

    def _warm_up_or_record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: Arguments
    ) -> tuple[Any, GraphCall]:
        snapshot = self._take_snapshot(arguments)
        arguments = Arguments(args, kwargs, self._static_tensors)
        device = self._device(arguments, snapshot)
        self._graph_key = replace(self._graph_key, device=str(device))
        is_warm = [key == arguments.key and warm.is_valid() for key, warm in self._warm]
        older = [(recording.key, recording.snapshot) for recording, _ in self._recordings]
        differences = self._differences(arguments, older if any(is_warm) else self._warm[:1] or older[:1])
        stack = traceback.extract_stack()
        if any(is_warm) or any(key == arguments.key and each.is_valid() for key, each in older):
            self._warm = [each for each, is_this in zip(self._warm, is_warm, strict=True) if not is_this]
            if recording := self._record(arguments, snapshot, device):
                recording.gradients.count_references()
                for name in recording.counters:
                    warnings.warn(
                        f"{self._name} changes {name} in Python, which a replay does not run. It "
                        "will stand still, and so will every branch on it. Change it outside the step.",
                        stacklevel=4,
                    )
                recorded = recording.summary
                replay = GraphCall(self._graph_key, "replay", "a recording fitted the call", recorded)
                self._recordings = [(recording, replay), *self._recordings][: self._max_graphs]
                differences = differences or self._differences(arguments, older)
                return recording.replay(arguments), GraphCall(
                    self._graph_key, "record", "", recorded, differences, stack=stack
                )
        self._count_miss(differences)
        before = _host_progress(snapshot)
        with self._on_own_stream(device), cuda_capture.hidden_generators(self._generators):
            output = objects.map_tensors(self._step(*args, **kwargs), Tensor.detach)
        after = self._take_snapshot(arguments)  # afresh, since a first step makes the optimizer's state
        after.ignore_what_changed_since(snapshot)
        if _host_progress(snapshot) == before:
            self._warm = [(arguments.key, after), *self._warm][: self._max_graphs]
        return output, GraphCall(
            self._graph_key, "warm-up", "the step had not run like this yet", None, differences, stack=stack
        )

    def _record(self, arguments: Arguments, snapshot: Snapshot, device: torch.device) -> Recording | None:
        """None if the step turns out to need another warm-up."""
        # Torch frees a pool with its last graph, and asserts if that handle is used again.
        self._pool = self._pool if self._recordings and self._pool else torch.cuda.graph_pool_handle()
        snapshot.found.generators += self._generators
        graph = cuda_capture.new_graph(len(snapshot.found.generators))
        try:
            with self._on_own_stream(device):
                return Recording(self._step, arguments, snapshot, graph, self._pool, self._graph_key)
        except NeedsCompiling:
            return None
        except CaptureError:
            self._warm.insert(0, (arguments.key, self._take_snapshot(arguments)))  # the next call raises too
            raise
        finally:
            if cuda_capture.is_broken(graph):
                self._pool = None

    def _take_snapshot(self, arguments: Arguments) -> Snapshot:
        given = [(name_of(path, self._step), value) for path, value in arguments.in_place.items()]
        named = [(f"static[{at}]", value) for at, value in enumerate(self._static)]
        snapshot = Snapshot([("", self._step), *given, *named])
        static = snapshot.found.state | set(map(id, self._static))
        self._static_tensors = {
            key: tensor for key, (_, tensor) in snapshot.found.tensors.items() if key in static
        }
        return snapshot

    def _differences(
        self, arguments: Arguments, older: list[tuple[dict[Path, Any], Snapshot]]
    ) -> dict[Difference, int]:
        found: Counter[Difference] = Counter()
        for key, snapshot in older:
            these = [*arguments.differences(key, self._step), *snapshot.differences()]
            found.update(dict.fromkeys(these or [Difference("value", "which parameters have a .grad")], 1))
        return found

    def _count_miss(self, differences: dict[Difference, int]) -> None:
        self._misses += 1
        if self._misses == _MISSES_TO_WARN_AT:
            what = next((each.what for each in differences), "something")
            warnings.warn(
                f"js.graphed has not replayed {self._graph_key.name} in {self._misses} calls, because {what} "
                "keeps changing. Keep it in a tensor on the GPU, of one size, and update that in place.",
                stacklevel=5,
            )

    def _device(self, arguments: Arguments, snapshot: Snapshot) -> torch.device:
        given = arguments.copied | {
            path: each for path, each in arguments.in_place.items() if isinstance(each, Tensor)
        }
        for path, tensor in given.items():
            if not tensor.is_cuda:
                raise CaptureError(
                    f"js.graphed cannot record {self._name} ({self._source}): its argument "
                    f"{name_of(path, self._step)} is on the {tensor.device.type.upper()}. Move it to the GPU."
                )
        found = (tensor for _, tensor in snapshot.found.tensors.values() if tensor.is_cuda)
        first = next(iter((*given.values(), *found)), None)
        return torch.device("cuda", torch.cuda.current_device()) if first is None else first.device

    @contextmanager
    def _on_own_stream(self, device: torch.device) -> Iterator[None]:
        """Autograd ties parameters to the stream that they ran on, and the default one cannot be captured."""
        caller = torch.cuda.current_stream(device)
        self._stream = self._stream or torch.cuda.Stream(device)
        self._stream.wait_stream(caller)
        torch.clear_autocast_cache()  # or the graph reads stale cached casts (pytorch/pytorch#71631)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.clear_autocast_cache()
            caller.wait_stream(self._stream)


def _host_progress(snapshot: Snapshot) -> object:
    """A step that advances this is not recorded.

    A replay would keep memory='s slowest plans for good, or let a scaler unscale a second time.
    """
    return Limit.settling_passes, cuda_capture.scaler_stages(snapshot.found.scalers)
