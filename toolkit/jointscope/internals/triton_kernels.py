"""Reads launches of users' Triton kernels out of FX graphs."""

import math
from typing import Any

from torch import Tensor, fx
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code
from torch._library.triton import triton_ops_to_kernels

from jointscope.internals.fx_meta import plain_sizes, qualified_op_name, value_of
from jointscope.model.records import Constant, Kernel, Phase


def is_launch(node: fx.Node) -> bool:
    return node.target in (
        triton_kernel_wrap.triton_kernel_wrapper_mutation,
        triton_kernel_wrap.triton_kernel_wrapper_functional,
    )


def is_repeatable_launch(node: fx.Node) -> bool:
    """A functional launch depends on its arguments alone, seeds included, unless it races through atomics."""
    if node.target is not triton_kernel_wrap.triton_kernel_wrapper_functional:
        return False
    kernel: Any = triton_kernel_wrap.kernel_side_table.get_kernel(launch_key(node)[0])
    while not hasattr(kernel, "src"):  # autotuners wrap it
        kernel = kernel.fn
    return "atomic_" not in user_defined_triton_kernel_transitive_closure_source_code(kernel)


def launch_key(node: fx.Node) -> tuple[int, int]:
    """Identifies one launch across Dynamo's, AOTAutograd's and Inductor's graphs."""
    call: Any = node.kwargs
    return call["kernel_idx"], call["constant_args_idx"]


def launch_of(node: fx.Node, phase: Phase) -> Kernel | None:
    if not is_launch(node):
        return None
    call: Any = fx.node.map_arg(node.kwargs, value_of)
    table = triton_kernel_wrap.kernel_side_table
    kernel: Any = table.get_kernel(call["kernel_idx"])
    configs = tuple(_config_text(config) for config in getattr(kernel, "configs", ()))
    while not hasattr(kernel, "src"):  # under an autotuner
        kernel = kernel.fn
    given = {**call["kwargs"], **table.get_constant_args(call["constant_args_idx"])}
    arguments = {name: given[name] for name in kernel.arg_names if name in given} | given
    return Kernel(
        name=kernel.fn.__name__,
        source=kernel.src,
        phase=phase,
        grid=plain_sizes(call["grid"][0]),
        constants={name: _for_json(each) for name, each in arguments.items() if not isinstance(each, Tensor)},
        tensors=tuple(name for name, value in arguments.items() if isinstance(value, Tensor)),
        configs=configs,
    )


def copied_arguments(node: fx.Node) -> tuple[str, ...]:
    """The arguments that a functional launch writes to a copy of."""
    names: Any = node.kwargs.get("tensors_to_clone", ())
    return tuple(names)


def triton_op_name(target: Any) -> str | None:
    """The name of an op that `torch.library.triton_op` made."""
    name = qualified_op_name(target)
    return name if name in triton_ops_to_kernels else None


def _for_json(value: Any) -> Constant:
    is_finite = type(value) is float and math.isfinite(value)  # JSON has no infinity
    return value if value is None or type(value) in (bool, int, str) or is_finite else str(value)


def _config_text(config: Any) -> str:
    settings = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in settings.items())
