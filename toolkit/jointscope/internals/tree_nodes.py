"""Reads the state of Inductor's CUDAGraphTreeManager. `wrapped` is its WrappedFunction, `node` a recording.

The reasons for a re-recording are worked out here, because torch's `check_invariants` clears the inputs.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.cudagraph_trees import UnaliasedStorage, is_live

from jointscope.internals.graph_calls import Difference, GraphCall, GraphKey
from jointscope.model.cudagraphs import GraphInput


@dataclass
class Function:
    """One compiled graph at one set of sizes. `new_sizes` is how those differ from the graph's first."""

    graph_key: GraphKey
    sizes: list[Any]
    new_sizes: dict[Difference, int]
    misaligned: set[int]
    fallback: GraphCall | None = None


def describe_function(
    manager: Any, function_id: Any, inputs: Sequence[Any], misaligned: set[int], known: dict[Any, Function]
) -> Function:
    """`known` has the manager's earlier functions by their ids, oldest first."""
    wrapped = manager.ids_to_funcs[function_id]
    sizes = _sizes(inputs)
    same_graph = (known[other].sizes for other in known if manager.ids_to_funcs[other].model is wrapped.model)
    new_sizes = dict.fromkeys(_size_differences(wrapped, next(same_graph, sizes), sizes), 1)
    return Function(key_of(manager, function_id), sizes, new_sizes, misaligned)


def key_of(manager: Any, function_id: Any) -> GraphKey:
    name = getattr(manager.ids_to_funcs[function_id].model, "__name__", "")
    part = int(number) if (number := name.removeprefix("partition_")).isdigit() else None
    phase = manager.id_to_mode[function_id].name.lower()
    return GraphKey(
        phase, str(manager.id_to_compile_id[function_id]), part, device=f"cuda:{manager.device_index}"
    )


def placeholder(wrapped: Any, at: int) -> str:
    return str(wrapped.placeholders[at].name) if at < len(wrapped.placeholders) else f"input {at}"


def why_warm_up(manager: Any, function_id: Any) -> str:
    if function_id not in manager.warmed_up_functions:
        return "this graph had not run yet"
    if config.triton.force_cudagraphs_warmup:
        return "force_cudagraphs_warmup is set"
    return "an earlier call of this step was a warm-up, and its outputs are still alive"


def fallback(manager: Any, function_id: Any, described: GraphKey) -> GraphCall:
    wrapped = manager.ids_to_funcs[function_id]
    mutated = [at for at in wrapped.mutated_input_idxs if at not in wrapped.static_input_idxs]
    if function_id not in manager.warned_mutation:
        return GraphCall(described, "fallback", "it hit torch's limit on recordings")
    return GraphCall(described, "fallback", mutated=[placeholder(wrapped, at) for at in mutated])


def differences(manager: Any, function_id: Any, inputs: Sequence[Any]) -> dict[Difference, int]:
    """Why none of the recordings at the manager's place in the tree fits a call."""
    wrapped = manager.ids_to_funcs[function_id]
    sizes = _sizes(inputs)
    addresses = [value.data_ptr() if isinstance(value, Tensor) else None for value in inputs]
    siblings = manager.roots if manager.current_node is None else manager.current_node.children
    found: Counter[Difference] = Counter()
    for sibling in (node for nodes in siblings.values() for node in nodes):
        if sibling.wrapped_function is wrapped:
            found.update(dict.fromkeys(_broken_invariants(sibling, addresses), 1))
        elif sibling.wrapped_function.model is wrapped.model:
            found.update(_size_differences(wrapped, _sizes(sibling.reconstructed_inputs), sizes))
        else:
            found[Difference("graph")] += 1
    return found


def _broken_invariants(node: Any, addresses: list[int | None]) -> Iterator[Difference]:
    for at in node.static_input_idxs:
        if at not in _copied(node) and addresses[at] != node.static_input_data_ptrs[at]:
            cause: Literal["pool", "moved"] = "pool" if at in node.cudagraph_managed_idxs else "moved"
            yield Difference(cause, placeholder(node.wrapped_function, at))
    for depth, at in node.expected_dead_indices_before_graph:
        if is_live(node.path_weakrefs[depth][at]):
            yield Difference("alive", node.path_stacktraces[depth][at] or "")


def _copied(node: Any) -> Sequence[int]:
    """The inputs that each replay copies. Torch 2.16 adds those from the pool that kept moving."""
    return getattr(node, "input_copy_idxs", node.non_static_input_idx)  # type: ignore[no-any-return]


def _sizes(inputs: Sequence[Any]) -> list[Any]:
    return [
        tuple(value.shape) if isinstance(value, Tensor) else value if isinstance(value, int) else None
        for value in inputs
    ]


def _size_differences(wrapped: Any, old: list[Any], new: list[Any]) -> list[Difference]:
    """Dimensions of tensors, or if none differs, integer arguments."""
    changed = [
        (placeholder(wrapped, at), one, other)
        for at, (one, other) in enumerate(zip(old, new, strict=False))
        if one != other
    ]
    return [
        Difference("size", name, dimension, pair)
        for name, one, other in changed
        if isinstance(one, tuple)
        for dimension, pair in enumerate(zip(one, other, strict=True))
        if pair[0] != pair[1]
    ] or [Difference("size", name, None, (one, other)) for name, one, other in changed]


def inputs_of(node: Any, misaligned: set[int]) -> list[GraphInput]:
    inputs = [GraphInput("a constant", "static", tensor.nbytes) for tensor in node.wrapped_function.constants]
    for at, value in enumerate(node.reconstructed_inputs):
        if isinstance(value, Tensor):
            in_place: Any = "pool" if at in node.cudagraph_managed_idxs else "static"
            role: Any = "copied" if at in _copied(node) else in_place
            # An expanded dimension is copied once.
            elements = math.prod(
                size for size, stride in zip(value.shape, value.stride(), strict=True) if stride
            )
            name = placeholder(node.wrapped_function, at)
            inputs.append(GraphInput(name, role, elements * value.element_size(), at in misaligned))
    return inputs


def output_bytes(node: Any) -> int:
    """The size of those outputs that have memory of their own in the pool."""
    outputs = zip(node.outputs_metadata, node.output_storage_alias, node.outputs_weakrefs, strict=True)
    return sum(
        output["nbytes"] for output, alias, in_pool in outputs if in_pool and alias is UnaliasedStorage
    )


def ranges_of_pool(pool: Any) -> list[range]:
    segments = (each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == pool)
    return [range(each["address"], each["address"] + each["total_size"]) for each in segments]
