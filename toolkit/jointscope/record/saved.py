"""Lists what crosses from forward to backward, and what backward computes again."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.internals import fx_meta
from jointscope.model.records import Graph, Node, Saved, SavedKind
from jointscope.record.graphs import dtype_name, sizes

_HELD_ANYWAY: dict[str, SavedKind] = {kind: kind for kind in ("parameter", "buffer", "input", "constant")}


def saved_by_partition(
    module: fx.GraphModule, count: int, forward: Graph, backward: Graph
) -> tuple[Saved, ...]:
    returned: Any = module.graph.output_node().args[0]
    readers = {name: node for node in reversed(backward.nodes) for name in node.inputs}

    def reason(node: fx.Node) -> str:
        reader = readers.get(node.name)
        if reader is None or not reader.computes:
            return "backward returns it" if reader else "kept for backward"
        verb = "recomputes" if reader.fate == "recomputed" else "reads it in"
        return f"backward {verb} {reader.name}" + (" from it" if reader.fate == "recomputed" else "")

    return describe(returned[len(returned) - count :], module.graph, by_name(forward), reason)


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


def recomputed_by_partition(module: fx.GraphModule, backward: Graph) -> tuple[Saved, ...]:
    records = by_name(backward)
    nodes = [
        node for node in module.graph.nodes if records[node.name].fate == "recomputed" and not _is_view(node)
    ]
    found = describe(
        nodes, module.graph, records, lambda node: "the partitioner computes it again in backward"
    )
    return tuple(replace(saved, kind="activation") for saved in found)


def describe(
    nodes: Iterable[Any], graph: fx.Graph, records: dict[str, Node], reason: Callable[[fx.Node], str]
) -> tuple[Saved, ...]:
    """A view of a graph input is described as that input, since that is the memory it holds."""
    given = {
        fx_meta.storage_of(tensor)[0]: records[node.name]
        for node in graph.nodes
        if records[node.name].kind in _HELD_ANYWAY and isinstance(tensor := fx_meta.value_of(node), Tensor)
    }
    holders: dict[object, str] = {}
    described = []
    for node in nodes:
        tensor = fx_meta.value_of(node) if isinstance(node, fx.Node) else None
        if not isinstance(tensor, Tensor):
            continue
        storage, nbytes = fx_meta.storage_of(tensor)
        record, base = records[node.name], given.get(storage)
        described.append(
            Saved(
                name=(base and base.label) or node.name,
                node=node.name,
                kind=_HELD_ANYWAY[base.kind] if base else "activation",
                shape=sizes(tensor.shape),
                dtype=dtype_name(tensor),
                stride=sizes(tensor.stride()) if tensor.layout == torch.strided else (),
                nbytes=0 if storage in holders else nbytes,
                module=(base and base.module) or record.module,
                source=record.source,
                reason=reason(node),
                shares=holders.get(storage),
            )
        )
        holders.setdefault(storage, node.name)
    return tuple(described)


def by_name(graph: Graph) -> dict[str, Node]:
    return {node.name: node for node in graph.nodes}


def _is_view(node: fx.Node) -> bool:
    value, inputs = fx_meta.value_of(node), map(fx_meta.value_of, node.all_input_nodes)
    storages = {fx_meta.storage_of(source)[0] for source in inputs if isinstance(source, Tensor)}
    return isinstance(value, Tensor) and fx_meta.storage_of(value)[0] in storages
