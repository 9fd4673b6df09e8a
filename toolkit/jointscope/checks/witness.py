"""Watches a Function's own code: which line touches which tensor, and in which dtypes."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jointscope.checks.buffers import roomy_copy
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
class Touch:
    use: Use
    addresses: frozenset[int]
    kernel: str | None
    line: Source | None
    line_in_backward: Source | None


class Witness(TorchFunctionMode):
    """With `make_room`, it also gives what the code allocates room to spare."""

    def __init__(self, backward_name: str, make_room: bool = False) -> None:
        self.dtypes: set[torch.dtype] = set()
        self._touches: list[Touch] = []
        self._backward_name, self._make_room = backward_name, make_room

    def watch(self, stack: ExitStack) -> None:
        function_calls.on_each_launch(
            stack, lambda kernel, arguments: self._touch("memory", arguments, kernel)
        )
        stack.enter_context(self)

    def first_touch(self, tensors: Iterable[Tensor], *uses: Use) -> Touch | None:
        addresses = _addresses(tensors)
        return next(
            (
                each
                for use in uses
                for each in self._touches
                if each.use == use and each.addresses & addresses
            ),
            None,
        )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.partition(".")[0] in ("stride", "sym_stride"):
            self._touch("strides", args[:1])
        elif name in ("as_strided", "data_ptr") or function_calls.is_custom_op(func):
            self._touch("memory", [args, kwargs], str(func) if function_calls.is_custom_op(func) else None)
        elif (name.endswith("_") and not name.endswith("__")) or name == "__setitem__" or "out" in kwargs:
            self._touch("write", [kwargs.get("out", args[:1])])
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
            if self._make_room and name in _ALLOCATORS and not result.requires_grad:
                return roomy_copy(result)
        return result

    def _touch(self, use: Use, arguments: Any, kernel: str | None = None) -> None:
        stack = function_calls.stack_here()
        in_backward = [frame for frame in stack if frame.name == self._backward_name]
        self._touches.append(
            Touch(
                use, _addresses(tensors_in(arguments)), kernel, user_source(stack), user_source(in_backward)
            )
        )


def _addresses(tensors: Iterable[Tensor]) -> frozenset[int]:
    plain = (
        each
        for each in tensors
        if type(each) in (Tensor, torch.nn.Parameter) and each.layout == torch.strided
    )
    return frozenset(each.untyped_storage().data_ptr() for each in plain)
