"""Times eager launches of Triton kernels on a GPU, and reads what Triton built for them."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jointscope.internals.patches.patching import wrap

_REPEATS = 20
# Keeps the GPU busy for about half a millisecond, so that the launch is queued before the clock starts.
_BUSY_CYCLES = 1_000_000


@dataclass(frozen=True)
class TimedLaunch:
    name: str
    constants: dict[str, Any]
    ttir: str
    ptx: str
    registers: int
    spills: int
    shared_bytes: int
    microseconds: float


def time_launches(stack: ExitStack, names: set[str]) -> list[TimedLaunch]:
    """The list fills as kernels with these `names` run, once for each set of constants."""
    from triton.runtime import Autotuner, JITFunction

    timed: list[TimedLaunch] = []
    tuning = False

    def try_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal tuning
        tuning = True
        try:
            return original(*args, **kwargs)
        finally:
            tuning = False

    def launch(original: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
        name, arguments = kernel.fn.__name__, dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        tensors = [value for value in arguments.values() if isinstance(value, Tensor) and value.is_cuda]
        constants = {
            key: value for key, value in arguments.items() if isinstance(value, bool | int | float | str)
        }
        is_timed = any((known.name, known.constants) == (name, constants) for known in timed)
        if tuning or kwargs.get("warmup") or name not in names or not tensors or is_timed:
            return original(kernel, *args, **kwargs)
        built, microseconds = _time(lambda: original(kernel, *args, **kwargs), tensors)
        code = built.asm["ttir"], built.asm.get("ptx", "")
        timed.append(
            TimedLaunch(
                name, constants, *code, built.n_regs, built.n_spills, built.metadata.shared, microseconds
            )
        )
        return built

    wrap(stack, Autotuner, "_bench", try_config)
    wrap(stack, JITFunction, "run", launch)
    return timed


def _time(launch: Callable[[], Any], tensors: list[Tensor]) -> tuple[Any, float]:
    # Each repeat starts from the same data, so a kernel that works in place stays right.
    before = [(tensor.untyped_storage(), tensor.untyped_storage().clone()) for tensor in tensors]
    built = launch()
    clocks = [
        (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(_REPEATS)
    ]
    for start, end in clocks:
        for storage, data in before:
            storage.copy_(data)
        torch.cuda._sleep(_BUSY_CYCLES)
        start.record()
        launch()
        end.record()
    torch.cuda.synchronize()
    return built, 1e3 * statistics.median(start.elapsed_time(end) for start, end in clocks)
