"""Benchmarks eager launches of Triton kernels on a GPU, and reads their registers, spills and IR."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from jointscope.internals.patches import table
from jointscope.measure import timer
from jointscope.model.records import Binary

_REPEATS = 20

# By kernel name: the scalar arguments of each distinct launch, and what was measured for it.
Timings = dict[str, list[tuple[dict[str, Any], Binary]]]


def time_launches(stack: ExitStack, names: set[str]) -> Timings:
    """The result fills as kernels with these `names` run, until `stack` closes."""
    timings: Timings = {name: [] for name in names}
    is_autotuning = False

    def try_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_autotuning
        is_autotuning = True
        try:
            return original(*args, **kwargs)
        finally:
            is_autotuning = False

    def launch(original: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
        name = kernel.fn.__name__
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        tensors = [value for value in arguments.values() if isinstance(value, Tensor) and value.is_cuda]
        constants = {
            key: value for key, value in arguments.items() if isinstance(value, bool | int | float | str)
        }
        is_timed = any(known == constants for known, _ in timings.get(name, ()))
        if is_autotuning or kwargs.get("warmup") or name not in names or not tensors or is_timed:
            return original(kernel, *args, **kwargs)
        compiled, microseconds = _time(lambda: original(kernel, *args, **kwargs), tensors)
        ttir = compiled.asm["ttir"]
        ptx = compiled.asm.get("ptx", "")
        binary = Binary(
            compiled.n_regs, compiled.n_spills, compiled.metadata.shared, microseconds, None, ttir, ptx
        )
        timings[name].append((constants, binary))
        return compiled

    table.KERNEL_TIMES.wrap(stack, "_bench", try_config)  # Triton's autotuner times one config
    table.KERNEL_TIMES.wrap(stack, "run", launch)  # every launch, also the autotuner's
    return timings


def _time(launch: Callable[[], Any], tensors: list[Tensor]) -> tuple[Any, float]:
    # Each repeat starts from the same data, so a kernel that works in place stays right.
    before = [(tensor.untyped_storage(), tensor.untyped_storage().clone()) for tensor in tensors]
    compiled = launch()
    times = timer.seconds(
        launch, tensors[0].device, _REPEATS, lambda: [now.copy_(old) for now, old in before]
    )
    return compiled, 1e6 * statistics.median(times)
