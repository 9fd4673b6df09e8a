"""Recognises the allocators' out-of-memory errors, and reports those on a GPU that a program catches."""

import re
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from jointscope.internals.listener import call_or_report
from jointscope.internals.patches import table

# Running frames, outermost first, each with its line.
Frames = list[tuple[FrameType, int]]

_CPU_FAILURE = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory")
_REQUEST = re.compile(r"(?:ried to allocate|Requested +:) ([\d.]+) (bytes|KiB|MiB|GiB)")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
# The compiler, its autotuning and our benchmarks catch the error, and go on without the measurement.
_BENCHMARKING = re.compile(
    r"_inductor[/\\](runtime[/\\]|fx_passes|graph\.py|select_algorithm)|_dynamo[/\\]convert_frame"
    r"|triton[/\\]runtime[/\\]autotuner|jointscope[/\\]measure[/\\]benchmarks"
)
_observers: list[Callable[[int, int], None]] = []
_attached = threading.Event()


def cause_of(error: BaseException | None) -> BaseException | None:
    """The allocator's error, if `error` is one or wraps one."""
    if error is None or isinstance(error, torch.OutOfMemoryError):
        return error
    if type(error) is RuntimeError and _CPU_FAILURE.search(str(error)):
        return error
    return cause_of(getattr(error, "inner_exception", error.__cause__))


def request_of(error: BaseException) -> tuple[torch.device, int | None]:
    """The device, and the size that was asked for. CUDA's message rounds it."""
    size, gpu = _REQUEST.search(str(error)), re.search(r"GPU (\d+) has", str(error))
    device = torch.device("cuda", int(gpu[1])) if gpu else torch.device("cpu")
    if not gpu and isinstance(error, torch.OutOfMemoryError) and torch.cuda.is_initialized():
        device = torch.device("cuda", torch.cuda.current_device())
    return device, int(float(size[1]) * _UNITS[size[2]]) if size else None


def observe(stack: ExitStack, on_failure: Callable[[Frames, torch.device, int], None], on_raise: Any) -> None:
    """Calls `on_failure` when CUDA's allocator fails, and `on_raise` if that error then reaches Python.

    It does not where C++ catches it, as cuDNN's search for an algorithm does.
    """
    thread = threading.get_ident()

    def failed(device: int, nbytes: int) -> None:
        # Backward runs in autograd's thread, while the user's frames wait in theirs.
        tops = sys._current_frames()
        threads = dict.fromkeys((threading.get_ident(), thread))
        frames = [each for at in threads if at in tops for each in traceback.walk_stack(tops[at])][::-1]
        try:
            if not any(_BENCHMARKING.search(frame.f_code.co_filename) for frame, _ in frames):
                on_failure(frames, torch.device("cuda", device), nbytes)
        finally:
            del tops, frames  # they hold this frame, and that cycle would keep the step's tensors alive

    def raised(original: Callable[..., None], *args: Any) -> None:
        original(*args)
        on_raise()

    table.CAUGHT_OUT_OF_MEMORY.wrap(stack, "__init__", raised)
    _observers.append(failed)
    stack.callback(_observers.remove, failed)
    if not _attached.is_set():  # torch cannot detach an observer
        _attached.set()
        torch.cuda._lazy_call(_attach)  # attaching now would initialise CUDA


def _attach() -> None:
    def notify(device: int, nbytes: int, limit: int, free: int) -> None:
        for observer in _observers:
            call_or_report(observer, device, nbytes)

    if torch.cuda.get_allocator_backend() == "native":  # the others have no observers
        torch._C._cuda_attach_out_of_memory_observer(torch.compiler.disable(notify))  # type: ignore[attr-defined]
