"""Measures the peak memory of a `with` block, on a GPU or on the CPU."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from jointscope.internals import profiling
from jointscope.internals.listener import report_limitation
from jointscope.internals.patches import table

# While the compiler works, it holds a host buffer of this unlikely size, which marks that time in the events.
_MARKER_BYTES = 1_000_003


@dataclass
class Peak:
    """Bytes above what was allocated when the block began. None if that could not be measured."""

    nbytes: int | None = None


@contextmanager
def peak_on(device: torch.device) -> Iterator[Peak]:
    """Adds up the profiler's allocation events, since CUDA's own peak counter is the user's."""
    peak = Peak()
    is_gpu = device.type == "cuda"
    if profiling.is_running():
        if is_gpu:
            report_limitation(
                "A profiler was running, so peak_bytes comes from torch.cuda.max_memory_allocated, which "
                "was reset for that. It may include autotuning's buffers."
            )
            baseline = torch.cuda.memory_allocated(device)
            torch.cuda.reset_peak_memory_stats(device)
        yield peak
        peak.nbytes = torch.cuda.max_memory_allocated(device) - baseline if is_gpu else None
        return
    with ExitStack() as stack:
        for name in ("_compile", "_compile_fx_inner"):
            table.PEAK_WITHOUT_COMPILER.wrap(stack, name, _marked)
        for name in ("bench", "_bench") if is_gpu else ():
            table.PEAK_WITHOUT_AUTOTUNING.wrap(stack, name, _marked)
        events = stack.enter_context(profiling.allocations())
        yield peak
    allocated = compiling = peak.nbytes = 0
    for on_host, on_gpu in events:
        if abs(on_host) == _MARKER_BYTES:
            compiling += on_host
        else:
            allocated += on_gpu if is_gpu else on_host
        if not compiling:
            peak.nbytes = max(peak.nbytes, allocated)


def release_free_pages() -> None:
    """glibc seldom reuses a freed tensor's place, so without this each step adds to the resident memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _marked(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The compiler and autotuning work on scratch tensors, which no later step allocates."""
    marker = torch.UntypedStorage(_MARKER_BYTES, device="cpu")
    try:
        return original(*args, **kwargs)
    finally:
        del marker  # a traceback would keep it
