"""Reads launches of users' Triton kernels out of FX graphs."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx
from torch._higher_order_ops import triton_kernel_wrap

from jointscope.internals.dynamo import current_compile_id
from jointscope.internals.fx_meta import value_of
from jointscope.internals.listener import Listener
from jointscope.internals.patching import wrap


@dataclass(frozen=True)
class Launch:
    key: tuple[int, int]
    name: str
    source: str
    grid: tuple[Any, ...]
    constants: dict[str, Any]
    tensors: tuple[str, ...]


def observe(stack: ExitStack, listener: Listener) -> None:
    def analyse(original: Callable[..., Any], kernel: int, constants: int, *args: Any, **kwargs: Any) -> Any:
        written = original(kernel, constants, *args, **kwargs)
        listener.analysed_kernel(current_compile_id(), (kernel, constants), written)
        return written

    wrap(stack, triton_kernel_wrap, "get_mutated_tensors", analyse)


def is_launch(node: fx.Node) -> bool:
    return node.target in (
        triton_kernel_wrap.triton_kernel_wrapper_mutation,
        triton_kernel_wrap.triton_kernel_wrapper_functional,
    )


def launch_key(node: fx.Node) -> tuple[int, int]:
    """The same for one launch in every stage."""
    call: Any = node.kwargs
    return call["kernel_idx"], call["constant_args_idx"]


def launch_of(node: fx.Node) -> Launch | None:
    if not is_launch(node):
        return None
    call: Any = fx.node.map_arg(node.kwargs, value_of)
    table = triton_kernel_wrap.kernel_side_table
    kernel: Any = table.get_kernel(call["kernel_idx"])
    while not hasattr(kernel, "src"):  # under an autotuner
        kernel = kernel.fn
    given = {**call["kwargs"], **table.get_constant_args(call["constant_args_idx"])}
    arguments = {name: given[name] for name in kernel.arg_names if name in given} | given
    return Launch(
        key=launch_key(node),
        name=kernel.fn.__name__,
        source=kernel.src,
        grid=tuple(call["grid"][0]),
        constants={name: value for name, value in arguments.items() if not isinstance(value, Tensor)},
        tensors=tuple(name for name, value in arguments.items() if isinstance(value, Tensor)),
    )
