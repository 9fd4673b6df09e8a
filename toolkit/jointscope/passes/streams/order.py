"""Moves ops next to those that they fuse with, since nothing fuses across a wait between streams."""

from collections.abc import Collection

import torch
from torch import fx

from jointscope.internals import effects, fx_meta
from jointscope.internals.streams import stream_of

_ADD = torch.ops.aten.add.Tensor


def keep_fusions(graph: fx.Graph) -> None:
    _finish_results_early(graph)
    _add_late(graph)
    _write_back_early(graph)


def _finish_results_early(graph: fx.Graph) -> None:
    """The partitioner puts what only backward reads, such as a ReLU's mask, at the end of forward."""
    needed = set(fx_meta.with_ancestors(filter(effects.is_compute_intensive, graph.nodes), lambda node: True))
    for node in list(graph.nodes):
        is_cheap = (effects.is_pointwise(node) or effects.is_view(node)) and not effects.is_random(node)
        if is_cheap and node not in needed and not effects.mutated_inputs(node):
            _place_after(node, max(node.all_input_nodes, default=node))


def _write_back_early(graph: fx.Graph) -> None:
    """AOTAutograd writes to inputs at the end, where each of a batch norm's statistics would be a kernel."""
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        target = write.all_input_nodes[0]
        aliases = [target]
        for each in aliases:
            aliases += (user for user in each.users if user < write and _may_alias(user, target))
        readers = (user for each in aliases for user in each.users if user < write)
        _place_after(write, max([*write.all_input_nodes, *readers]))


def _place_after(node: fx.Node, other: fx.Node) -> None:
    if other is not node and other.op == "call_function" and stream_of(other) == stream_of(node):
        other.append(node)


def _add_late(graph: fx.Graph) -> None:
    """A chain of sums then is one kernel, after all of its terms."""
    for node in reversed(graph.find_nodes(op="call_function", target=_ADD)):
        user = min(node.users, default=node)
        if len(node.users) == 1 and user.target is _ADD and stream_of(user) == stream_of(node):
            user.prepend(node)


def delay(graph: fx.Graph, delayed: Collection[fx.Node]) -> None:
    """Moves them to the next matmul, convolution or attention. `delayed` includes all of their users."""
    held: list[fx.Node] = []
    for node in list(graph.nodes):
        if node in delayed:
            held.append(node)
        elif effects.is_compute_intensive(node):
            while held:
                node.prepend(held.pop(0))


def _may_alias(node: fx.Node, target: fx.Node) -> bool:
    return effects.is_view(node) or not {*fx_meta.storages(node)}.isdisjoint(fx_meta.storages(target))
