"""Measures the peak memory of a `with` block, on a GPU or on the CPU."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from jointscope.internals import profiling
from jointscope.internals.patches import table


@dataclass
class Peak:
    """Bytes above what was allocated when the block began. None if that could not be measured."""

    nbytes: int | None = None


def peak_on(device: torch.device) -> AbstractContextManager[Peak]:
    return _cuda_peak(device) if device.type == "cuda" else _cpu_peak()


@contextmanager
def _cuda_peak(device: torch.device) -> Iterator[Peak]:
    baseline = highest = torch.cuda.memory_allocated(device)
    compiling = 0

    # Autotuning benchmarks kernels on scratch tensors, which no later step allocates.
    def exclude_from_peak(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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
        for name in ("_compile", "_compile_fx_inner", "bench", "_bench"):
            table.PEAK_WITHOUT_COMPILER.wrap(stack, name, exclude_from_peak)
        torch.cuda.reset_peak_memory_stats(device)
        yield peak
    peak.nbytes = max(highest, torch.cuda.max_memory_allocated(device)) - baseline


@contextmanager
def _cpu_peak() -> Iterator[Peak]:
    peak = Peak()
    if profiling.is_running():
        yield peak
        return
    with profiling.cpu_allocations() as sizes:
        yield peak
    peak.nbytes = max(itertools.accumulate(sizes), default=0)
