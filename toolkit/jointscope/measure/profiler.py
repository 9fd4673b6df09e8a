"""Profiles the kernels of one step, with the stream that each ran on."""

import time
from collections.abc import Callable, Mapping

import torch

from jointscope.internals import profiling
from jointscope.model.records import MeasuredKernel

_MAX_STALL_SECONDS = 0.5


def kernels_of(step: Callable[[], object], streams: Mapping[str, torch.Stream]) -> tuple[MeasuredKernel, ...]:
    """Runs `step` twice, the second time under the profiler. `streams` has the names to report."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    host_seconds = time.perf_counter() - start
    torch.cuda.synchronize()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        # The profiler numbers streams in its own way, so a marker kernel on each reveals its number.
        for stream in streams.values():
            with stream:
                profiling.stall_gpu(1e-9)
            torch.cuda.synchronize()
        # The whole step queues up behind this stall, so small kernels overlap as they do in a CUDA graph.
        profiling.stall_gpu(min(4 * host_seconds, _MAX_STALL_SECONDS))
        step()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    on_gpu = [
        event for event in events if event.device_type().name == "CUDA" and not event.is_user_annotation()
    ]
    on_gpu.sort(key=lambda event: event.correlation_id())
    names = {marker.device_resource_id(): name for marker, name in zip(on_gpu, streams, strict=False)}
    kernels = on_gpu[len(streams) + 1 :]
    first = min((kernel.start_ns() for kernel in kernels), default=0)
    return tuple(
        MeasuredKernel(
            kernel.name(),
            names.get(kernel.device_resource_id(), f"CUDA stream {kernel.device_resource_id()}"),
            (kernel.start_ns() - first) / 1e3,
            kernel.duration_ns() / 1e3,
        )
        for kernel in kernels
    )
