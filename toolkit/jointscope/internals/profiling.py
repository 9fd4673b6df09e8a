"""The private parts of torch's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

_CYCLES_PER_SECOND = 2e9  # roughly


def is_running() -> bool:
    return bool(torch.autograd._profiler_enabled())


def stall_gpu(seconds: float) -> None:
    """Launches a kernel that spins on the current stream, so that later launches queue up behind it."""
    torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


@contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """Fills the list, when the block ends, with the size of each allocation in order. Frees are negative."""
    sizes: list[int] = []
    # The CPU allocator reports only to a profiler. With op events off, that does not slow a compile.
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    try:
        torch.autograd._enable_record_function(False)
        yield sizes
    finally:
        torch.autograd._enable_record_function(True)
        events = [event for thread in torch.autograd._disable_profiler_legacy() for event in thread]
    sizes += (event.cpu_memory_usage() for event in sorted(events, key=events[0].cpu_elapsed_us))
