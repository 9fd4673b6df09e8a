"""Offloads saved tensors to the CPU in forward and reloads them in backward, overlapped with compute.

Each blocking `move` op is split into `start_move`, on a side stream, and a later `finish_move` that waits.
"""

import bisect
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.internals import fx_meta, saved_hooks
from jointscope.internals.transfers import finish_move, move, start_move
from jointscope.passes.partition.graphs import PartitionedGraphs

# Copies in flight total at most this many times the largest tensor. Two are enough to keep PCIe busy.
_WINDOW = 2


def _pack_offload(x: Tensor) -> Any:
    return (move(x.detach(), torch.device("cpu")), x.device) if x.is_cuda else x


def _unpack_offload(packed: Any) -> Tensor:
    return packed if isinstance(packed, Tensor) else move(*packed)


OFFLOAD = _pack_offload, _unpack_offload


def overlap_moves(graphs: PartitionedGraphs) -> None:
    """Without a memory plan: keeps each copy in flight for as long as `_WINDOW` allows."""
    offloads = _offloads(graphs)
    reloads = _reloads(graphs)[::-1]
    for node, later in zip(offloads, _beyond_window(offloads), strict=True):
        _split_offload(graphs, node, later or graphs.forward.graph.output_node())
    anchors = {node: _split(graphs, node, node.next) for node in reloads}
    for node, earlier in zip(reloads, _beyond_window(reloads), strict=True):
        _start_after(node, earlier and anchors[earlier])


def place_moves(
    graphs: PartitionedGraphs, ends: Mapping[str, fx.Node], starts: Mapping[str, fx.Node | None]
) -> None:
    """With a plan. By tensor name, an offload finishes before `ends`, and a reload starts after `starts`."""

    def tensor(node: fx.Node) -> str:
        return (saved_hooks.mark_of(node) or ("", "", ""))[2]

    for node in _offloads(graphs):
        _split_offload(graphs, node, max(ends.get(tensor(node), node), node.next))
    for node in reversed(_reloads(graphs)):
        _split(graphs, node, node.next)
        if tensor(node) in starts and ((earlier := starts[tensor(node)]) is None or earlier < node):
            _start_after(node, earlier)


def _offloads(graphs: PartitionedGraphs) -> list[fx.Node]:
    """The moves that only backward reads. A reader in forward runs on the CPU, and waits for no stream."""
    moves = (node for node in graphs.saved_to_placeholder if node.target is move)
    return sorted(node for node in moves if all(user.op == "output" for user in node.users))


def _reloads(graphs: PartitionedGraphs) -> list[fx.Node]:
    moves = graphs.backward.graph.find_nodes(op="call_function", target=move)
    return [node for node in moves if node.all_input_nodes[0].op == "placeholder"]


def _split_offload(graphs: PartitionedGraphs, node: fx.Node, before: fx.Node) -> None:
    graphs.saved_to_placeholder[_split(graphs, node, before)] = graphs.saved_to_placeholder.pop(node)


def _start_after(node: fx.Node, earlier: fx.Node | None) -> None:
    """Moves `node` to just after `earlier`, or to the top of the graph if that is None."""
    (earlier or node.graph.find_nodes(op="placeholder")[-1]).append(node)


def _beyond_window(moves: list[fx.Node]) -> list[fx.Node | None]:
    """For each move, the first later one that cannot be in flight together with it and those between."""
    sizes = [fx_meta.storage_bytes(fx_meta.value_of(node)) for node in moves]
    window = _WINDOW * max(sizes, default=0)
    totals = list(itertools.accumulate(sizes))
    ends = (bisect.bisect(totals, total - size + window) for total, size in zip(totals, sizes, strict=True))
    return [moves[end] if end < len(moves) else None for end in ends]


def _split(graphs: PartitionedGraphs, node: fx.Node, before: fx.Node) -> fx.Node:
    """Turns the move `node` into a `start_move`, and returns its `finish_move`, placed at `before`."""
    finish = graphs.emit(before, node, "done", finish_move, node, node.args[0])
    node.replace_all_uses_with(finish, lambda user: user is not finish)
    node.target = start_move
    if mark := saved_hooks.mark_of(node):
        saved_hooks.mark(finish, *mark)
    return finish
