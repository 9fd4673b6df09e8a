"""Runs a graph in its fastest way: on one stream or on several, as timed at its first call."""

import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jointscope.internals import cuda_capture, profiling
from jointscope.internals.backends import BoxedFn
from jointscope.measure import memory, timer
from jointscope.model.records import Phase, StreamChoice

ONE_STREAM = "on one stream"
_ROUNDS = 3
_LEAST_GAIN = 1.03  # less is within the error of so short a trial


class Times(NamedTuple):
    """In a CUDA graph, and from Python, where the slower of the host and the GPU sets the pace."""

    replayed: float
    launched: float


class Fastest:
    """`ways` are by their description, `ONE_STREAM` among them. Each writes to the inputs at `mutated`."""

    def __init__(
        self,
        ways: Mapping[str, BoxedFn],
        phase: Phase,
        device: torch.device,
        mutated: Collection[int],
        report: Callable[[StreamChoice], None],
    ) -> None:
        self._ways = dict(ways)
        self._phase: Phase = phase
        self._device = device
        self._mutated = mutated
        self._report = report
        self._chosen: dict[bool, BoxedFn] = {}  # by whether the call is replayed

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        is_captured = torch.cuda.is_current_stream_capturing()
        if not self._chosen and not is_captured:
            self._choose(args)
        return self._chosen.get(is_captured or profiling.is_queued_ahead(), self._ways[ONE_STREAM])(args)

    def _choose(self, args: Sequence[Any]) -> None:
        with memory.uncounted(), torch.random.fork_rng([self._device]):
            try:
                times, obstacle = self._time_all(args)
            except torch.OutOfMemoryError:
                times, obstacle = {}, "there was no memory to time it on several"
        for is_replayed in (True, False):
            seconds = {way: each.replayed if is_replayed else each.launched for way, each in times.items()}
            best = min(
                seconds, key=lambda way: seconds[way] * _LEAST_GAIN ** (way != ONE_STREAM), default=ONE_STREAM
            )
            self._chosen[is_replayed] = self._ways[best]
            reason = obstacle or "; ".join(f"{1e3 * each:.3f} ms {way}" for way, each in seconds.items())
            self._report(StreamChoice(self._phase, is_replayed, best, reason))

    def _time_all(self, args: Sequence[Any]) -> tuple[dict[str, Times], str]:
        given = Scratch(args, self._mutated)
        if self._phase == "forward":  # backward is compiled for the strides of what one stream saves
            wanted = _strides(self._ways[ONE_STREAM](given.restored()))
            for name, way in self._ways.items():
                if name == ONE_STREAM or _strides(way(given.restored())) == wanted:
                    continue
                if any(isinstance(each, int) for each in args):
                    return {}, "Inductor gives its tensors other layouts, which needs dynamic=False"
                self._ways[name] = WithStrides(way, wanted)
        return {name: measure(way, given, self._device) for name, way in self._ways.items()}, ""


@dataclass(frozen=True)
class WithStrides:
    """Copies those results of `way` whose strides differ. Inductor may pad them, or go channels-last."""

    way: BoxedFn
    strides: list[tuple[int, ...] | None]

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        results = list(self.way(args))
        for at, (found, wanted) in enumerate(zip(_strides(results), self.strides, strict=True)):
            if wanted and found != wanted:
                unexpanded = results[at][tuple(slice(None if step else 1) for step in wanted)]
                copy = unexpanded.new_empty_strided(unexpanded.shape, wanted).copy_(unexpanded)
                results[at] = copy.expand(results[at].shape)
        return results


class Scratch:
    """The arguments for a trial, which must leave the caller's tensors and generators as they are."""

    def __init__(self, args: Sequence[Any], mutated: Collection[int]) -> None:
        self.args: list[Any] = [
            each.clone_state() if isinstance(each, torch.Generator) else each for each in args
        ]
        self._originals = {at: args[at].detach() for at in mutated if isinstance(args[at], Tensor)}
        for at, each in self._originals.items():
            self.args[at] = each.new_empty_strided(each.shape, each.stride())

    def restored(self) -> list[Any]:
        """Call it before each run, or a position that the graph advances would leave its cache."""
        for at, each in self._originals.items():
            self.args[at].copy_(each)
        return list(self.args)


def measure(way: BoxedFn, given: Scratch, device: torch.device) -> Times:
    on_host = []

    def work() -> None:
        began = time.perf_counter()
        way(list(given.args))
        on_host.append(time.perf_counter() - began)

    on_gpu = min(timer.seconds(work, device, _ROUNDS, given.restored))
    return Times(_replay_seconds(way, given, device) or on_gpu, max(on_gpu, min(on_host)))


def _replay_seconds(way: BoxedFn, given: Scratch, device: torch.device) -> float | None:
    """None if it cannot be captured. A wait between streams costs far less in a CUDA graph than outside."""
    generators = [each for each in given.args if isinstance(each, torch.Generator)]
    graph = cuda_capture.new_graph(len(generators))
    with torch.cuda.stream(_capture_stream(device)):  # the timer has waited for all earlier work
        way(given.restored())  # so that cuBLAS takes this stream's workspace outside the graph's pool
        try:
            with cuda_capture.capturing(graph, torch.cuda.graph_pool_handle(), generators):
                way(list(given.args))
        except torch.OutOfMemoryError:
            raise
        except (cuda_capture.Uncapturable, RuntimeError):
            return None
        return min(timer.seconds(graph.replay, device, _ROUNDS, given.restored))


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _strides(results: Sequence[Any]) -> list[tuple[int, ...] | None]:
    """That of a dimension of size 1 does not matter, and is given as 1."""
    return [
        tuple(step if size > 1 else 1 for step, size in zip(each.stride(), each.shape, strict=True))
        if isinstance(each, Tensor)
        else None
        for each in results
    ]
