"""Measures the most memory that a block allocates at once."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._dynamo import convert_frame
from torch._inductor import compile_fx
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from jointscope.internals.patches.patching import wrap
from jointscope.measure import profiler


@dataclass
class Peak:
    """Bytes above what was allocated when the block began. None if that could not be measured."""

    nbytes: int | None = None


@contextmanager
def cuda_peak(device: torch.device) -> Iterator[Peak]:
    from triton.runtime import Autotuner

    baseline = highest = torch.cuda.memory_allocated(device)
    compiling = 0

    # The compiler times candidate kernels on tensors of its own, which no later step allocates.
    def uncounted(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal highest, compiling
        if not compiling:
            highest = max(highest, torch.cuda.max_memory_allocated(device))
        compiling += 1
        try:
            return original(*args, **kwargs)
        finally:
            compiling -= 1
            torch.cuda.reset_peak_memory_stats(device)

    peak = Peak()
    with ExitStack() as stack:
        wrap(stack, convert_frame, "_compile", uncounted)
        wrap(stack, compile_fx, "_compile_fx_inner", uncounted)
        wrap(stack, CachingAutotuner, "bench", uncounted)
        wrap(stack, Autotuner, "_bench", uncounted)
        torch.cuda.reset_peak_memory_stats(device)
        yield peak
    peak.nbytes = max(highest, torch.cuda.max_memory_allocated(device)) - baseline


@contextmanager
def cpu_peak() -> Iterator[Peak]:
    peak = Peak()
    if profiler.is_running():
        yield peak
        return
    # Only a profiler hears of CPU allocations. With op events off, it does not slow the compile.
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    try:
        torch.autograd._enable_record_function(False)
        yield peak
    finally:
        torch.autograd._enable_record_function(True)
        threads = torch.autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread]
    events.sort(key=events[0].cpu_elapsed_us)
    peak.nbytes = max(itertools.accumulate(event.cpu_memory_usage() for event in events), default=0)
