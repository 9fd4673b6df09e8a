"""Traces a Function's eager code: which line accesses a tensor's memory or strides, and in what dtypes."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jointscope.checks.layouts import padded_copy
from jointscope.fx.objects import tensors_in
from jointscope.fx.sources import user_source
from jointscope.internals.patches import function_calls
from jointscope.model.records import Source

Use = Literal["strides", "memory", "write"]

_ALLOCATORS = {
    f"{before}{name}{after}"
    for name in ("empty", "zeros", "ones", "full")
    for before, after in (("", ""), ("new_", ""), ("", "_like"))
} | {"clone"}


@dataclass(frozen=True)
class Access:
    use: Use
    addresses: frozenset[int]
    kernel: str | None
    line: Source | None
    line_in_backward: Source | None


class Tracer(TorchFunctionMode):
    """With `pad`, it also replaces the tensors that the code allocates with `padded_copy`s."""

    def __init__(self, backward_name: str, pad: bool = False) -> None:
        self.dtypes: set[torch.dtype] = set()
        self._accesses: list[Access] = []
        self._backward_name = backward_name
        self._pad = pad

    def watch(self, stack: ExitStack) -> None:
        function_calls.on_each_launch(
            stack, lambda kernel, arguments: self._record("memory", arguments, kernel)
        )
        stack.enter_context(self)

    def first_access(self, tensors: Iterable[Tensor], *uses: Use) -> Access | None:
        addresses = _addresses(tensors)
        matching = [each for each in self._accesses if each.addresses & addresses]
        return next((each for use in uses for each in matching if each.use == use), None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name.partition(".")[0] in ("stride", "sym_stride"):
            self._record("strides", args[:1])
        elif name in ("as_strided", "data_ptr") or function_calls.is_custom_op(func):
            self._record("memory", [args, kwargs], str(func) if function_calls.is_custom_op(func) else None)
        elif (name.endswith("_") and not name.endswith("__")) or name == "__setitem__" or "out" in kwargs:
            self._record("write", [kwargs.get("out", args[:1])])
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
            if self._pad and name in _ALLOCATORS and not result.requires_grad:
                return padded_copy(result)
        return result

    def _record(self, use: Use, arguments: Any, kernel: str | None = None) -> None:
        stack = function_calls.current_stack()
        in_backward = [frame for frame in stack if frame.name == self._backward_name]
        addresses = _addresses(tensors_in(arguments))
        self._accesses.append(Access(use, addresses, kernel, user_source(stack), user_source(in_backward)))


def _addresses(tensors: Iterable[Tensor]) -> frozenset[int]:
    plain = (each for each in tensors if type(each) in (Tensor, torch.nn.Parameter))
    return frozenset(each.untyped_storage().data_ptr() for each in plain if each.layout == torch.strided)
