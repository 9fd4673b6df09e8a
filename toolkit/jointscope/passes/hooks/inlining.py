"""Inlines saved-tensor hooks into forward and backward, once per storage. A `Pair` is (pack, unpack)."""

from collections.abc import Mapping, Sequence

import torch
from torch import fx

from jointscope.internals import effects, fx_meta
from jointscope.internals.saved_hooks import Pair
from jointscope.passes.hooks.precision import Tolerance
from jointscope.passes.hooks.round_trip import RoundTrip
from jointscope.passes.partition.graphs import PartitionedGraphs


def activations(graphs: PartitionedGraphs) -> list[fx.Node]:
    """The saved tensors that get hooks by default: floating-point ones, other than inputs and outputs."""
    returned = {effects.base_of(node) for node in graphs.outputs if isinstance(node, fx.Node)}
    return [
        node
        for base, views in graphs.by_storage().items()
        if base.op == "call_function" and base not in returned
        for node in views
        if fx_meta.value_of(node).is_floating_point() or fx_meta.value_of(node).is_complex()
    ]


def inline(graphs: PartitionedGraphs, chosen: Mapping[fx.Node, Sequence[Pair]], backend: str) -> bool:
    """Returns False if the hooks change no tensor. If a first pair raises HookError, nothing is packed."""
    trips = []
    # as_strided can address a whole storage, but an unpacked view has only its own elements.
    nodes = (*graphs.forward.graph.nodes, *graphs.backward.graph.nodes)
    has_as_strided = any(effects.short_name(node).startswith("as_strided") for node in nodes)
    tolerance = Tolerance(graphs)
    storages = [
        (
            base,
            views,
            tolerance.allowed(next((chosen[view] for view in views if chosen.get(view)), ()), views),
        )
        for base, views in graphs.by_storage().items()
    ]
    for base, views, pairs in storages:
        if has_as_strided and base.op != "call_function":
            continue
        if pairs and all(_can_be_replaced(graphs, view) for view in views):
            if has_as_strided or not _is_single_slice(views, base):
                graphs.save_base(base, views)
                views = [base]
            trips.append((RoundTrip(pairs[0], views[0], views[0].name, backend), pairs[1:]))
    for trip, later in trips:  # the list grows: each further pair packs the results of the one before
        for packed in trip.splice(graphs):
            if later:
                trips.append((RoundTrip(later[0], packed, trip.tensor, backend), later[1:]))
    ops = (node for trip, _ in trips for node in trip.module.graph.nodes if node.op == "call_function")
    return not trips or any(effects.short_name(node) not in ("alias", "detach") for node in ops)


def packed_size(node: fx.Node, pairs: Sequence[Pair], backend: str) -> int | None:
    """The device bytes that `node` still takes after the first pair packs it. None if that saves nothing."""
    tensor = fx_meta.value_of(node)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    trip = RoundTrip(pairs[0], node, node.name, backend)
    packed = (each for each in trip.packing if not trip.packing.issuperset(each.users))
    parts = (part for each in packed for part in fx_meta.tensors_of(each))
    nbytes = sum(fx_meta.storage_bytes(part) for part in parts if part.device == tensor.device)
    return nbytes if nbytes < fx_meta.storage_bytes(tensor) else None


def _can_be_replaced(graphs: PartitionedGraphs, node: fx.Node) -> bool:
    placeholder = graphs.saved_to_placeholder[node]
    is_written = any(placeholder in effects.mutated_inputs(user) for user in placeholder.users)
    return fx_meta.value_of(node).layout == torch.strided and not is_written


def _is_single_slice(views: list[fx.Node], base: fx.Node) -> bool:
    """Whether backward reads one view alone, which is smaller than its base and repeats no element."""
    strides = map(fx_meta.size_hint, fx_meta.value_of(views[0]).stride())
    is_smaller = fx_meta.numel(fx_meta.value_of(views[0])) < fx_meta.numel(fx_meta.value_of(base))
    return len(views) == 1 and is_smaller and 0 not in strides
