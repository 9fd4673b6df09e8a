"""Moves saved-tensor hooks into the graphs, once for each storage that they are meant for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import fx

from jointscope.internals import effects, fx_meta
from jointscope.internals.saved_hooks import Pair
from jointscope.passes.hooks.precision import elements, must_be_exact
from jointscope.passes.hooks.round_trip import RoundTrip
from jointscope.passes.partition.graphs import PartitionedGraphs

Hook = TypeVar("Hook", bound=Callable[..., Any])
_lossy: list[Any] = []


def lossy(pack: Hook) -> Hook:
    """Such a pack is kept from the tensors that backward needs exactly."""
    _lossy.append(pack)
    return pack


def activations(graphs: PartitionedGraphs) -> list[fx.Node]:
    """The saved tensors that a pair is for, unless a policy says otherwise."""
    held_anyway = {effects.base_of(node) for node in graphs.outputs if isinstance(node, fx.Node)}
    return [
        node
        for base, views in graphs.by_storage().items()
        if base.op == "call_function" and base not in held_anyway
        for node in views
        if fx_meta.value_of(node).is_floating_point() or fx_meta.value_of(node).is_complex()
    ]


def inline(graphs: PartitionedGraphs, chosen: Mapping[fx.Node, Sequence[Pair]], backend: str) -> bool:
    """Returns False if the hooks only looked on. A HookError from a first pair leaves the graphs usable."""
    trips = []
    # That op addresses a whole storage, of which an unpacked tensor has only its own part.
    reads_around = any(
        effects.short_name(node).startswith("as_strided")
        for module in (graphs.forward, graphs.backward)
        for node in module.graph.nodes
    )
    for base, views in list(graphs.by_storage().items()):
        pairs = next((chosen[view] for view in views if chosen.get(view)), ())
        if spares(pairs, base, map(graphs.saved_to_placeholder.get, views)):
            pairs = [pair for pair in pairs if pair[0] not in _lossy]
        if reads_around and base.op != "call_function":
            continue
        if pairs and all(_can_be_replaced(graphs, view) for view in views):
            if reads_around or not _is_one_part(views, base):
                graphs.save_base(base, views)
                views = [base]
            trips.append((RoundTrip.of(pairs[0], views[0], views[0].name, backend), pairs[1:]))
    for trip, later in trips:  # grows, since each later pair gets the tensors that the one before made
        for packed in trip.splice(graphs):
            if later:
                trips.append((RoundTrip.of(later[0], packed, trip.tensor, backend), later[1:]))
    ops = (node for trip, _ in trips for node in trip.module.graph.nodes if node.op == "call_function")
    return not trips or any(effects.short_name(node) not in ("alias", "detach") for node in ops)


def packed_size(node: fx.Node, pairs: Sequence[Pair], backend: str) -> int | None:
    """The bytes that the first pair leaves on the device of forward's `node`. None if that spares nothing."""
    tensor = fx_meta.value_of(node)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    trip = RoundTrip.of(pairs[0], node, node.name, backend)
    handed_over = (each for each in trip.packing if not trip.packing.issuperset(each.users))
    parts = (part for each in handed_over for part in fx_meta.tensors_of(each))
    nbytes = sum(fx_meta.storage_bytes(part) for part in parts if part.device == tensor.device)
    return nbytes if nbytes < fx_meta.storage_bytes(tensor) else None


def spares(pairs: Sequence[Pair], base: fx.Node, in_backward: Iterable[fx.Node | None]) -> bool:
    """Whether the lossy ones among `pairs` leave this tensor alone."""
    return any(pair[0] in _lossy for pair in pairs) and must_be_exact(base, in_backward)


def _can_be_replaced(graphs: PartitionedGraphs, node: fx.Node) -> bool:
    placeholder = graphs.saved_to_placeholder[node]
    is_written = any(placeholder in effects.mutated_inputs(user) for user in placeholder.users)
    return fx_meta.value_of(node).layout == torch.strided and not is_written


def _is_one_part(views: list[fx.Node], base: fx.Node) -> bool:
    """Whether backward reads one view alone, which is smaller than its base and repeats no element."""
    strides = map(fx_meta.size_hint, fx_meta.value_of(views[0]).stride())
    return len(views) == 1 and elements(views[0]) < elements(base) and 0 not in strides
