"""Reports which of its arguments a user's Triton kernel reads and writes."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch._higher_order_ops import triton_kernel_wrap

from jointscope.internals.listener import KernelAccess, Listener
from jointscope.internals.patches import table

_LOADS = ("tt.load", "tt.descriptor_load", "tt.atomic_rmw", "tt.atomic_cas")


class _WarningSpy:
    """A logged warning is the only sign that torch's analysis gave up, and its logger may be off."""

    def __init__(self, log: Any) -> None:
        self._log, self.warned = log, False

    def __getattr__(self, name: str) -> Any:
        self.warned |= name == "warning"
        return getattr(self._log, name)


def observe(stack: ExitStack, listener: Listener) -> None:
    def analyse(original: Callable[..., Any], kernel: int, constants: int, *args: Any, **kwargs: Any) -> Any:
        results: dict[str, Any] = {}

        def keep_result(name: str, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            results[name] = step(*args, **kwargs)
            return results[name]

        spy = _WarningSpy(triton_kernel_wrap.log)
        with ExitStack() as patches:
            table.KERNEL_ACCESS.assign(patches, "log", spy)
            for name in ("generate_ttir", "ttir_to_functions"):
                table.KERNEL_ACCESS.wrap(patches, name, functools.partial(keep_result, name))
            written = original(kernel, constants, *args, **kwargs)
        read = None
        if (functions := results.get("ttir_to_functions")) and not spy.warned:
            positions = _loaded_parameters(functions, next(iter(functions)))
            read = [name for at, name in enumerate(results["generate_ttir"][1]) if at in positions]
        listener.on_kernel_access((kernel, constants), KernelAccess(written, read, spy.warned))
        return written

    table.KERNEL_ACCESS.observe(stack, "get_mutated_tensors", analyse)


def _loaded_parameters(functions: dict[str, Any], name: str) -> set[int]:
    """The parameters of one function of the kernel's IR that some load's address is computed from."""
    producers = functions[name]
    pending = []
    for op in (op for ops in producers.values() for op in ops):
        if op.name in _LOADS:
            pending.append(op.args[0])
        elif op.name == "tt.call":
            loaded = _loaded_parameters(functions, op.fn_call_name)
            pending += [argument for at, argument in enumerate(op.args) if at in loaded]
    seen = set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += [
                source for op in producers.get(value, ()) if op.name not in _LOADS for source in op.args
            ]
    return {value.idx for value in seen if isinstance(value, triton_kernel_wrap.Param)}
