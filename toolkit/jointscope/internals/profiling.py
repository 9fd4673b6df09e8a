"""The private parts of torch's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

_CYCLES_PER_SECOND = 2e9  # roughly
_queued_ahead: list[None] = []  # not a ContextVar, since autograd's threads read it too


def is_running() -> bool:
    return bool(torch.autograd._profiler_enabled())


def stall_gpu(seconds: float) -> None:
    """Launches a kernel that spins on the current stream, so that later launches queue up behind it."""
    torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


@contextmanager
def queued_ahead() -> Iterator[None]:
    """Says that the block's steps are timed behind `stall_gpu`, in place of the replays of a CUDA graph."""
    _queued_ahead.append(None)
    try:
        yield
    finally:
        _queued_ahead.pop()


def is_queued_ahead() -> bool:
    return bool(_queued_ahead)


@contextmanager
def allocations() -> Iterator[list[tuple[int, int]]]:
    """Fills the list, when the block ends, with each allocation's host and GPU bytes. Frees are negative."""
    sizes: list[tuple[int, int]] = []
    # With op events off, the profiler does not slow a compile.
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    try:
        torch.autograd._enable_record_function(False)
        yield sizes
    finally:
        torch.autograd._enable_record_function(True)
        events = [event for thread in torch.autograd._disable_profiler_legacy() for event in thread]
    events.sort(key=events[0].cpu_elapsed_us)
    sizes += ((event.cpu_memory_usage(), event.cuda_memory_usage()) for event in events)
