"""Measures the peak memory of a `with` block, on a GPU or on the CPU."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from jointscope.internals import autograd, profiling
from jointscope.internals.listener import report_limitation
from jointscope.internals.patches import table

# While the compiler works, it holds a host buffer of this unlikely size, which marks that time in the events.
_MARKER_BYTES = 1_000_003
_CUT_BYTES = 1_000_033  # one of this size is allocated at each cut between stretches


@dataclass
class Peak:
    """Bytes above what was allocated when the block began. None if that could not be measured."""

    nbytes: int | None = None


class Stretch(NamedTuple):
    """The bytes allocated at its start, at its peak and at its end, above those when measuring began."""

    first: int
    highest: int
    last: int


def cut() -> None:
    """Ends a stretch. Autograd's threads may call it too."""
    torch.UntypedStorage(_CUT_BYTES, device="cpu")


@contextmanager
def stretches_on(device: torch.device) -> Iterator[list[Stretch]]:
    """Fills the list when the block ends. It needs the profiler: CUDA's own peak counter is the user's."""
    is_gpu = device.type == "cuda"
    stretches = list[Stretch]()
    with ExitStack() as stack:
        for name in ("_compile", "_compile_fx_inner"):
            table.PEAK_WITHOUT_COMPILER.wrap(stack, name, _marked)
        for name in ("bench", "_bench") if is_gpu else ():
            table.PEAK_WITHOUT_AUTOTUNING.wrap(stack, name, _marked)
        events = stack.enter_context(profiling.allocations())
        yield stretches
    allocated = compiling = first = highest = 0
    for on_host, on_gpu in (*events, (_CUT_BYTES, 0)):
        if on_host == _CUT_BYTES:
            stretches.append(Stretch(first, highest, allocated))
            first = highest = allocated
        elif abs(on_host) == _MARKER_BYTES:
            compiling += on_host
        elif on_host != -_CUT_BYTES:
            allocated += on_gpu if is_gpu else on_host
        if not compiling:
            highest = max(highest, allocated)


@contextmanager
def peak_on(device: torch.device) -> Iterator[Peak]:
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
    with stretches_on(device) as stretches:
        yield peak
    peak.nbytes = max(each.highest for each in stretches)


def blocks_on(device: torch.device, values: Iterable[Any]) -> dict[int, int]:
    """The bytes of each storage of these tensors, by its address."""
    with autograd.without_torch_function():
        tensors = (each for each in autograd.plain_tensors(values) if each.device == device)
        return {each.data_ptr(): each.nbytes() for each in map(torch.Tensor.untyped_storage, tensors)}


def allocated(device: torch.device, tensors: Iterable[Any]) -> int:
    """The host has no counter of what torch has allocated, so there it is what `tensors` hold."""
    return (
        torch.cuda.memory_allocated(device)
        if device.type == "cuda"
        else sum(blocks_on(device, tensors).values())
    )


def capacity(device: torch.device) -> int:
    """All that torch may use of a GPU, or the host's memory."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    total = torch.cuda.get_device_properties(device).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(device))


def release_free_pages() -> None:
    """glibc seldom reuses a freed tensor's place, so without this each step adds to the resident memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def uncounted() -> Iterator[None]:
    """For the compiler and autotuning, which work on scratch tensors that no later step allocates."""
    marker = torch.UntypedStorage(_MARKER_BYTES, device="cpu")
    try:
        yield
    finally:
        del marker  # a traceback would keep it


def _marked(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with uncounted():
        return original(*args, **kwargs)
