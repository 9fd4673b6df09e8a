"""Moves saved tensors to the host and back, and splits each move so that other work runs beside it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.internals import fx_meta, saved_hooks
from jointscope.internals.transfers import finish_move, move, start_move
from jointscope.passes.partition.graphs import PartitionedGraphs

# The moves under way hold at most this many times the largest. Two keep the link busy.
_WINDOW = 2


def _pack_offload(x: Tensor) -> Any:
    return (move(x.detach(), torch.device("cpu")), x.device) if x.is_cuda else x


def _unpack_offload(packed: Any) -> Tensor:
    return packed if isinstance(packed, Tensor) else move(*packed)


OFFLOAD = _pack_offload, _unpack_offload


def overlap_moves(graphs: PartitionedGraphs) -> None:
    leaving, coming = _leaving(graphs), _coming(graphs)[::-1]
    for node, later in zip(leaving, _beyond_window(leaving), strict=True):
        _leave(graphs, node, later or graphs.forward.graph.output_node())
    anchors = {node: _split(graphs, node, node.next) for node in coming}
    for node, earlier in zip(coming, _beyond_window(coming), strict=True):
        _start_after(node, earlier and anchors[earlier])


def place_moves(
    graphs: PartitionedGraphs, ends: Mapping[str, fx.Node], starts: Mapping[str, fx.Node | None]
) -> None:
    """By tensor: the node that its move out must precede, and the one that its move back follows, if any."""

    def tensor(node: fx.Node) -> str:
        return (saved_hooks.mark_of(node) or ("", "", ""))[2]

    for node in _leaving(graphs):
        _leave(graphs, node, max(ends.get(tensor(node), node), node.next))
    for node in reversed(_coming(graphs)):
        _split(graphs, node, node.next)
        if tensor(node) in starts and ((earlier := starts[tensor(node)]) is None or earlier < node):
            _start_after(node, earlier)


def _leaving(graphs: PartitionedGraphs) -> list[fx.Node]:
    """Any other reader would be on the host, which does not wait for a stream."""
    moves = (node for node in graphs.saved_to_placeholder if node.target is move)
    return sorted(node for node in moves if all(user.op == "output" for user in node.users))


def _coming(graphs: PartitionedGraphs) -> list[fx.Node]:
    moves = graphs.backward.graph.find_nodes(op="call_function", target=move)
    return [node for node in moves if node.all_input_nodes[0].op == "placeholder"]


def _leave(graphs: PartitionedGraphs, node: fx.Node, before: fx.Node) -> None:
    graphs.saved_to_placeholder[_split(graphs, node, before)] = graphs.saved_to_placeholder.pop(node)


def _start_after(node: fx.Node, earlier: fx.Node | None) -> None:
    """Or else first of all."""
    (earlier or node.graph.find_nodes(op="placeholder")[-1]).append(node)


def _beyond_window(moves: list[fx.Node]) -> list[fx.Node | None]:
    """For each, the next that does not fit into the window with it and those between."""
    sizes = [fx_meta.storage_bytes(fx_meta.value_of(node)) for node in moves]
    window, found = _WINDOW * max(sizes, default=0), []
    end = held = 0
    for size in sizes:
        while end < len(moves) and held + sizes[end] <= window:
            held, end = held + sizes[end], end + 1
        found.append(moves[end] if end < len(moves) else None)
        held -= size
    return found


def _split(graphs: PartitionedGraphs, node: fx.Node, before: fx.Node) -> fx.Node:
    """`node` becomes the start. Returns the finish."""
    finish = graphs.emit(before, node, "done", finish_move, node, node.args[0])
    node.replace_all_uses_with(finish, lambda user: user is not finish)
    node.target = start_move
    if mark := saved_hooks.mark_of(node):
        saved_hooks.mark(finish, *mark)
    return finish
