"""Adds to a launch what the compiler and the GPU tell about it later."""

from collections.abc import Sequence
from dataclasses import replace

from jointscope.internals.listener import KernelAccess
from jointscope.measure.triton_launches import TimedLaunch
from jointscope.model.records import Binary, Copy, Kernel


def with_access(kernel: Kernel, access: KernelAccess | None, still_copied: Sequence[str] | None) -> Kernel:
    if access is None:
        return kernel
    written = tuple(name for name in kernel.tensors if name in access.written)
    return replace(
        kernel,
        written=written,
        read=None if access.read is None else tuple(name for name in kernel.tensors if name in access.read),
        analysis_failed=access.analysis_failed,
        copies=tuple(
            Copy(name, None if still_copied is None else name not in still_copied) for name in written
        ),
    )


def with_timing(kernel: Kernel, timed: Sequence[TimedLaunch]) -> Kernel:
    def fits(launch: TimedLaunch) -> bool:
        # A dynamic size is text, and fits any number.
        fixed = {name: value for name, value in kernel.constants.items() if isinstance(value, int | float)}
        return launch.name == kernel.name and all(
            launch.constants.get(name, value) == value for name, value in fixed.items()
        )

    launch = next(filter(fits, timed), None)
    if launch is None:
        return kernel
    settings = {f"{name}={value}" for name, value in launch.constants.items()}
    chosen = next((config for config in kernel.configs if set(config.split(", ")) <= settings), None)
    measured = launch.registers, launch.spills, launch.shared_bytes, launch.microseconds
    return replace(kernel, binary=Binary(*measured, chosen, launch.ttir, launch.ptx))
