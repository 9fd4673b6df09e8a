"""Gives every node of an AOTAutograd graph its stream."""

import torch
from torch import fx

from jointscope.fx import backward_streams
from jointscope.internals import backends
from jointscope.internals.streams import Stream, has_stream_set, set_stream, side_stream, stream_of


def assign_backward(joint: fx.Graph) -> None:
    """Backward nodes follow their forward ops, and sums of gradients their users or else their arguments."""
    for node, (stream, rule) in backward_streams.decide(joint).items():
        if stream or rule != "forward op" or has_stream_set(node):
            set_stream(node, stream)
        node.meta[backward_streams.RULE] = rule


def fill_gaps(graph: fx.Graph) -> None:
    """A node that the compiler added joins the ops that it serves, or else those that it reads."""
    ops = [node for node in graph.nodes if node.op == "call_function"]
    for node in ops:
        if node.target is torch.ops.aten.copy_.default:  # wherever the input was last changed
            set_stream(node, stream_of(node.args[1]))
    for nodes, look_ahead in ((ops[::-1], True), (ops, False)):
        for node in nodes:
            neighbours = node.users if look_ahead else node.all_input_nodes
            known = {stream_of(other) for other in neighbours if has_stream_set(other)}
            if len(known) == 1 and not has_stream_set(node):
                set_stream(node, known.pop())


def merge_within_streams(joint: fx.GraphModule) -> None:
    backends.cse_within_groups(joint, lambda node: getattr(side_stream(stream_of(node)), "key", ""))


def side_streams(graph: fx.Graph) -> list[Stream]:
    used = (side_stream(stream_of(node)) for node in graph.nodes if node.op == "call_function")
    return list(dict.fromkeys(filter(None, used)))
