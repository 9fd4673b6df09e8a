"""Private state of autograd and nn.Module: version counters, graph nodes, hooks and reference counts."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def is_overwritten(tensor: Tensor) -> bool:
    """Whether this is an old output of a CUDA graph, which raises when it is read."""
    try:
        if tensor.is_cuda and tensor.layout == torch.strided and type(tensor) is Tensor:
            tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True
    return False


def has_memory(tensor: Tensor) -> bool:
    """False for fake, meta, sparse and lazy tensors, and for wrappers such as those of vmap."""
    try:
        is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not tensor.is_nested
        return is_plain and tensor.untyped_storage().data_ptr() != 0
    except (RuntimeError, ValueError):
        return False


def plain_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors that have memory of their own, also those inside a subclass such as DTensor."""
    for value in values:
        if issubclass(type(value), Tensor):
            if (inner := wrapped_tensors(value)) is not None:
                yield from plain_tensors(inner)
            elif has_memory(value):
                yield value


def without_torch_function() -> Any:
    return torch._C.DisableTorchFunction()


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def set_version(tensor: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def wrapped_tensors(tensor: Any) -> list[Any] | None:
    """What a subclass such as DTensor holds, or None for a tensor with a storage of its own."""
    if not is_traceable_wrapper_subclass(tensor):
        return None
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def attribute_dicts(module: nn.Module) -> list[dict[str, Any]]:
    tables: list[Any] = [vars(module), module._parameters, module._buffers, module._modules]
    return [table for table in tables if isinstance(table, dict)]  # TorchScript's are wrappers


def accumulation_hooks(tensor: Tensor) -> list[Any]:
    """Its post-accumulate-grad hooks, which hold any optimizer that steps during backward."""
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def next_sequence_number() -> int:
    return torch.autograd._get_sequence_nr()


def graph_boundary(loss: Tensor, first_number: int) -> tuple[list[Tensor], list[GradientEdge]]:
    """The leaves below `loss`, and the edges into whatever was computed before `first_number`."""
    leaves, older = [], []
    seen: set[Any] = set()
    pending: list[Any] = [(loss.grad_fn, 0)]
    while pending:
        node, output = edge = pending.pop()
        if node is None or edge in seen:
            continue
        seen.add(edge)
        if _is_leaf(node):
            leaves.append(node.variable)
        elif node._sequence_nr() < first_number:
            older.append(GradientEdge(node, output))
        else:
            pending.extend(node.next_functions)
    return leaves if loss.grad_fn else [loss], older


def compiled_node(outputs: Iterable[Any], first_number: int) -> Any:
    """The autograd node of the compiled call that began at `first_number` and returned these, if any."""
    pending = [each.grad_fn for each in outputs if isinstance(each, Tensor)]
    while pending:  # AOTAutograd makes views of its outputs anew, after the node
        node: Any = pending.pop()
        if node is not None and not _is_leaf(node) and node._sequence_nr() >= first_number:
            if hasattr(getattr(node, "_forward_cls", None), "_aot_id"):
                return node
            pending += (each for each, _ in node.next_functions)
    return None


def graph_tensors(roots: Iterable[Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The leaves of the graph below these tensors, and the tensors that it has saved."""
    leaves, saved = list[Tensor](), list[Any]()
    seen: set[Any] = set()
    pending: list[Any] = [each.grad_fn for each in roots if isinstance(each, Tensor)]
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if _is_leaf(node):
            leaves.append(node.variable)
        for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
            with contextlib.suppress(RuntimeError):  # an earlier backward has freed them
                found = getattr(node, name)
                saved += (each.data for each in (found if isinstance(found, tuple) else [found]))
        pending += (each for each, _ in node.next_functions)
    return leaves, [each for each in saved if isinstance(each, Tensor)]


def _is_leaf(node: Any) -> bool:
    return isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def reference_counts(tensors: list[Tensor]) -> list[list[int]]:
    """Three lists: Python's references to each tensor, C++'s, and those to its storage."""
    storages = map(torch._C._storage_address, tensors)  # type: ignore[attr-defined]
    return [
        list(map(sys.getrefcount, tensors)),
        list(map(Tensor._use_count, tensors)),  # type: ignore[attr-defined]
        list(map(torch._C._storage_Use_Count, storages)),
    ]
