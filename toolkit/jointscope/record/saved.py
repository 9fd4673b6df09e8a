"""Lists the tensors that forward saves for backward and those that backward recomputes, with reasons."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.internals import effects, fx_meta, partitions, saved_hooks
from jointscope.model.records import Graph, Node, Saved, SavedKind
from jointscope.record.graphs import dtype_name

_INPUT_KINDS: dict[str, SavedKind] = {kind: kind for kind in ("parameter", "buffer", "input", "constant")}


def saved_by_partition(
    module: fx.GraphModule, count: int, forward: Graph, backward: Graph, joint: Graph
) -> tuple[Saved, ...]:
    """The last `count` outputs of `module`, which is the forward graph."""
    returned: Any = module.graph.output_node().args[0]
    readers = {name: node for node in reversed(backward.nodes) for name in node.inputs}
    in_joint = by_name(joint)
    records = by_name(forward)

    def reason(node: fx.Node) -> str:
        reader = readers.get(node.name)
        while reader and (reader.is_view or reader.hook) and reader.name in readers:
            reader = readers[reader.name]
        if reader is None or not reader.computes:
            return "backward returns it" if reader else "kept for backward"
        use = f"backward reads it in {reader.name}"
        if reader.fate == "recomputed":
            use = f"backward recomputes {reader.name} from it"
        if hook := records[node.name].hook:
            return f"{hook.name} made it from {hook.tensor}; {use}"
        spared = (why := saved_hooks.why_spared(node)) and f"it is not compressed, because {why}"
        return "; ".join(filter(None, (use, _why_not_recomputed(node, in_joint, reader), spared)))

    split = len(returned) - count
    outputs = {effects.base_of(node) for node in returned[:split] if isinstance(node, fx.Node)}
    shared = {node.name for node in returned[split:] if effects.base_of(node) in outputs}
    on_cpu = {node.name: all(each.is_cpu for each in fx_meta.tensors_of(node)) for node in module.graph.nodes}
    on_host = set() if all(on_cpu.values()) else set(filter(on_cpu.get, on_cpu))
    found = describe(returned[split:], records, reason)
    return tuple(replace(each, is_output=each.node in shared, on_host=each.node in on_host) for each in found)


def _why_not_recomputed(node: fx.Node, joint: dict[str, Node], reader: Node) -> str | None:
    base = effects.base_of(node)
    producer = effects.producer_of(base)
    in_joint = joint.get(base.name)
    if producer.op != "call_function":
        return None
    if in_joint and in_joint.checkpoint_asks == "save":
        return "the checkpoint's policy saves it"
    if reader.fate == "recomputed" and reader.checkpoint not in (None, in_joint and in_joint.checkpoint):
        return "it is the input of a checkpoint"
    if partitions.draws_random_numbers(producer):
        return "it is random"
    if effects.is_compute_intensive(producer):
        return f"it comes from {effects.short_name(producer)}, which is costly to repeat"
    if not effects.is_builtin(producer):
        return f"it comes from {fx_meta.op_name(producer)}, which the compiler cannot look into"
    is_hoisted = in_joint and in_joint.phase == "backward"
    return "it is a part of backward that was computed early" if is_hoisted else None


def with_inductors_copies(saved: tuple[Saved, ...], forward: Graph, computed: set[str]) -> tuple[Saved, ...]:
    """Inductor may save a copy of an input in its place, as it does to make convolutions channels-last."""
    nodes = by_name(forward)
    return tuple(
        replace(
            each,
            name=f"copy of {each.name}",
            kind="activation",
            nbytes=nodes[each.node].nbytes or 0,
            shares=None,
            reason=f"Inductor saves a copy in a layout of its own; {each.reason}",
        )
        if each.kind != "activation" and each.node in computed
        else each
        for each in saved
    )


def recomputed_by_partition(module: fx.GraphModule, backward: Graph, joint: Graph) -> tuple[Saved, ...]:
    records = by_name(backward)
    in_joint = by_name(joint)

    def reason(node: fx.Node) -> str:
        if in_joint[node.name].checkpoint_asks == "recompute":
            return "it is inside a checkpoint"
        return "the partitioner saves fewer bytes, or no more, by computing it again"

    nodes = (node for node in module.graph.nodes if records[node.name].fate == "recomputed")
    found = describe(itertools.filterfalse(_is_view, nodes), records, reason)
    return tuple(replace(saved, kind="activation") for saved in found)


def describe(
    nodes: Iterable[Any], records: dict[str, Node], reason: Callable[[fx.Node], str]
) -> tuple[Saved, ...]:
    """A view of a graph input is described as that input, since that is the memory it holds."""
    first_by_storage: dict[object, str] = {}
    described = []
    for node in nodes:
        tensor = fx_meta.value_of(node) if isinstance(node, fx.Node) else None
        if not isinstance(tensor, Tensor):
            continue
        storage = fx_meta.memory_owner(node)
        record = records[node.name]
        owner = records[storage[0].name]
        base = owner if owner.kind in _INPUT_KINDS else None
        described.append(
            Saved(
                name=(base and base.label) or node.name,
                node=node.name,
                kind=_INPUT_KINDS[base.kind] if base else "activation",
                shape=fx_meta.plain_sizes(tensor.shape),
                dtype=dtype_name(tensor),
                stride=fx_meta.plain_sizes(tensor.stride()) if tensor.layout == torch.strided else (),
                nbytes=0 if storage in first_by_storage else fx_meta.storage_bytes(tensor),
                module=(base and base.module) or record.module,
                source=record.source,
                reason=reason(node),
                shares=first_by_storage.get(storage),
                packs=record.hook.tensor if record.hook else None,
            )
        )
        first_by_storage.setdefault(storage, node.name)
    return tuple(described)


def by_name(graph: Graph) -> dict[str, Node]:
    return {node.name: node for node in graph.nodes}


def _is_view(node: fx.Node) -> bool:
    if not isinstance(fx_meta.value_of(node), Tensor) or fx_meta.op_name(node) == "getitem":
        return False
    return fx_meta.memory_owner(node)[0] is not node
