"""Times eager launches of Triton kernels on a GPU, and reads what Triton built for them."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from jointscope.internals.patches import table
from jointscope.measure import timer

_REPEATS = 20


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

    table.KERNEL_TIMES.wrap(stack, "_bench", try_config)
    table.KERNEL_TIMES.wrap(stack, "run", launch)
    return timed


def _time(launch: Callable[[], Any], tensors: list[Tensor]) -> tuple[Any, float]:
    # Each repeat starts from the same data, so a kernel that works in place stays right.
    before = [(tensor.untyped_storage(), tensor.untyped_storage().clone()) for tensor in tensors]
    built = launch()
    times = timer.seconds(
        launch, tensors[0].device, _REPEATS, lambda: [now.copy_(old) for now, old in before]
    )
    return built, 1e6 * statistics.median(times)
