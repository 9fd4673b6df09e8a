"""Classifies FX nodes, Dynamo's or AOTAutograd's: what each reads, mutates, aliases and synchronizes."""

import inspect
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops import triton_kernel_wrap
from torch.utils.flop_counter import flop_registry

from jointscope.internals.fx_meta import op_name, size_hint, subgraphs_of, tensors_of, value_of
from jointscope.model.records import COLLECTIVES

# `+=` and its like, and setitem. On tensors, `@=` makes a new one.
_INPLACE_OPERATORS = fx.graph.inplace_methods.keys() - {"imatmul"}
_METADATA_ONLY = {"requires_grad_", "detach_", "t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_"}
_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
DATA_DEPENDENT_OPS = {"item", "_local_scalar_dense", "tolist", "nonzero"}
# Higher-order ops that call their first subgraph exactly once.
_RUN_BODY_ONCE = ("autograd_function_apply", "tag_activation_checkpoint", "wrap")


def short_name(node: fx.Node) -> str:
    """The op's name without namespace and overload: "add" for aten.add.Tensor."""
    name = op_name(node)
    return name.split(".")[1] if "." in name else name


def mutated_inputs(node: fx.Node) -> list[fx.Node]:
    """The arguments whose elements `node` changes."""
    written: list[fx.Node] = []
    if node.op.startswith("call"):
        fx.node.map_arg(list(_written(node)), written.append)
    return written


def _written(node: fx.Node) -> Iterator[Any]:
    target, name = node.target, short_name(node)
    call: Any = node.kwargs
    if target is triton_kernel_wrap.triton_kernel_wrapper_mutation:
        values: Any = fx.node.map_arg(call["kwargs"], value_of)
        analysis = call["kernel_idx"], call["constant_args_idx"], values, call["tma_descriptor_metadata"]
        yield from (call["kwargs"].get(key) for key in triton_kernel_wrap.get_mutated_tensors(*analysis))
    elif name in _METADATA_ONLY:
        return
    elif isinstance(overload := getattr(target, "default", target), torch._ops.OpOverload):
        yield from written_arguments(overload, node.args, call)
    elif name.strip("_") in _INPLACE_OPERATORS or (name.endswith("_") and name not in dir(operator)):
        yield node.args[:1] or call.get("input")
    elif names := _argument_names(target):
        given = dict(zip(names, node.args, strict=False)) | call
        if given.get("inplace"):
            yield given.get("input")
        if given.get("training") or given.get("use_input_stats", name == "instance_norm"):
            yield given.get("running_mean"), given.get("running_var")
        if given.get("max_norm") is not None:
            yield given.get("weight")
    yield call.get("out")


def named_arguments(node: fx.Node) -> dict[str, Any]:
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def written_arguments(op: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    for at, argument in enumerate(op._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield args[at] if at < len(args) else kwargs.get(argument.name)


def _argument_names(target: Any) -> list[str]:
    if target in (torch.batch_norm, torch.instance_norm):
        return [each.name for each in getattr(torch.ops.aten, target.__name__).default._schema.arguments]
    is_functional = inspect.isfunction(target) and target.__module__ == "torch.nn.functional"
    return list(inspect.signature(target).parameters) if is_functional else []


def span(tensor: Tensor, index: Any = ...) -> tuple[int, ...]:
    """The bytes that `tensor[index]` covers: an offset, then a size and a stride for each dimension."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return ()
    sizes, strides = list(map(size_hint, tensor.shape)), list(map(size_hint, tensor.stride()))
    if 0 in sizes:  # a size that depends on the data
        return ()
    offset, width = size_hint(tensor.storage_offset()), tensor.element_size()
    if index is not ... and _is_basic_index(index):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            part = torch.empty_strided(sizes, strides, device="meta")[index]
        sizes, strides, offset = list(part.shape), list(part.stride()), offset + int(part.storage_offset())
    dimensions = (
        number for size, stride in zip(sizes, strides, strict=True) for number in (size, stride * width)
    )
    return (offset * width, *dimensions, width, 1)  # an element's bytes are the last dimension


def index_written(node: fx.Node) -> Any:
    """The `index` of `tensor[index] = value`, with dynamic sizes as traced. For other ops, an ellipsis."""

    def concrete(part: fx.Node) -> Any:
        return size_hint(value) if isinstance(value := value_of(part), torch.SymInt) else part

    return fx.node.map_arg(node.args[1], concrete) if node.target is operator.setitem else ...


def _is_basic_index(index: Any) -> bool:
    if isinstance(index, slice):
        return _is_basic_index((index.start, index.stop, index.step))
    return (
        all(map(_is_basic_index, index))
        if isinstance(index, tuple)
        else index in (None, ...) or type(index) is int
    )


def is_view(node: fx.Node) -> bool:
    """Judged by the operator: after a pass, fake tensors may not share storage as the real ones do."""
    if is_getitem(node):
        return isinstance(node.args[0], fx.Node) and is_view(node.args[0])
    if not node.all_input_nodes:  # the conjugate of a complex number
        return False
    return isinstance(node.target, torch._ops.OpOverload) and (
        node.target.is_view or node.target is torch.ops.aten._unsafe_view.default
    )


def is_getitem(node: fx.Node) -> bool:
    """Whether it selects one of an op's several results."""
    return node.target is operator.getitem


def base_of(node: fx.Node) -> fx.Node:
    """The tensor that `node` is a view of, or else `node`."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def producer_of(node: fx.Node) -> fx.Node:
    """The op that `node` is one result of, or else `node`."""
    return producer_of(node.all_input_nodes[0]) if is_getitem(node) else node


def is_scalar(node: fx.Node) -> bool:
    return isinstance(value_of(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def is_empty_op(node: fx.Node) -> bool:
    return short_name(node) in _EMPTY


def read_inputs(node: fx.Node) -> list[fx.Node]:
    """The arguments whose elements it takes, and not just their shape or type."""
    name = short_name(node)
    if name.endswith("_like") or name.startswith("new_"):
        return []
    return node.all_input_nodes[:1] if name in ("to", "type_as", "reshape_as") else node.all_input_nodes


def syncs_with_host(node: fx.Node) -> bool:
    """Whether the host waits for the node's stream, because it needs a value from the device."""
    if short_name(node) in DATA_DEPENDENT_OPS:
        return True
    # By position, non_blocking is the first flag of both `to` and `copy_`.
    by_position = next((each for each in node.args[2:] if isinstance(each, bool)), False)
    return copies_to_host(node) and not node.kwargs.get("non_blocking", by_position)


def copies_to_host(node: fx.Node) -> bool:
    results = tensors_of(node)
    sources = tensors_of(*node.all_input_nodes)
    return bool(results) and all(each.is_cpu for each in results) and any(each.is_cuda for each in sources)


def unwrapped_op_name(node: fx.Node) -> str:
    """The op's name, also inside the `with_effects` node that keeps its side effects in order."""
    return str(node.args[1]) if op_name(node) == "with_effects" else op_name(node)


def is_collective(node: fx.Node) -> bool:
    """Whether it communicates with other ranks, or waits for that."""
    return op_name(node).startswith(COLLECTIVES)


def may_communicate(node: fx.Node) -> bool:
    """Among ranks, any custom op may hide a collective."""
    op = node.args[0] if op_name(node).startswith("auto_functionalized") else node.target
    is_custom = isinstance(op, torch._ops.OpOverload) and op.namespace not in ("aten", "prims")
    return is_custom and torch.distributed.is_available() and torch.distributed.is_initialized()


def awaited_collective(node: fx.Node) -> fx.Node | None:
    """The collective of this graph that `node` waits for, if it is such a wait."""
    if not (is_collective(node) and short_name(node) == "wait_tensor"):
        return None
    producer = producer_of(base_of(node.all_input_nodes[0]))
    return producer if is_collective(producer) else None


def has_hidden_effects(node: fx.Node) -> bool:
    """Whether a node of a functional graph has ordered effects or changes a storage."""
    name = op_name(node)
    if name.startswith("c10d.") or short_name(node) in ("with_effects", "_make_token", "_sink_tokens"):
        return True
    is_op = isinstance(node.target, torch._ops.OpOverload)
    is_harmless = name.startswith(("aten.copy_.", "aten._assert", "_c10d_functional.wait_tensor"))
    return is_op and node.is_impure(impure_random=False) and not is_harmless


def is_random(node: fx.Node) -> bool:
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return seeded or "rng_state" in short_name(node)


def draws_random_numbers(node: fx.Node) -> bool:
    """Attention and dropout are tagged as random even where their arguments turn that off."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = node.target._schema.arguments  # type: ignore[union-attr]
    given = {each.name: each.default_value for each in arguments}
    given |= dict(zip(list(given), node.args, strict=False)) | dict(node.kwargs)
    return all(given.get(name) != 0 for name in ("dropout_p", "dropout", "p", "train", "training"))


def is_compute_intensive(node: fx.Node) -> bool:
    """A matmul, a convolution or attention: a kernel of its own, which nothing fuses with."""
    return getattr(node.target, "overloadpacket", None) in flop_registry


def is_pointwise(node: fx.Node) -> bool:
    return (
        torch.Tag.pointwise in getattr(node.target, "tags", ()) or short_name(node) == "convert_element_type"
    )


def is_reduction(node: fx.Node) -> bool:
    return torch.Tag.reduction in getattr(node.target, "tags", ()) or "softmax" in short_name(node)


def is_builtin(node: fx.Node) -> bool:
    return op_name(node).startswith(("aten.", "prims."))


def is_custom_op(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and not is_builtin(node)


def wrapped_body(node: fx.Node) -> fx.GraphModule | None:
    """The graph that a Function's forward or a checkpoint runs."""
    if node.op != "call_function" or not op_name(node).startswith(_RUN_BODY_ONCE):
        return None
    return next(iter(subgraphs_of(node)), None)
