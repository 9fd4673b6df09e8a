"""Assigns a CUDA stream to every node of an AOTAutograd graph."""

import torch
from torch import fx

from jointscope.fx import backward_streams
from jointscope.internals import effects
from jointscope.internals.streams import Stream, has_stream_set, set_stream, side_stream, stream_of


def assign_backward(joint: fx.Graph) -> None:
    """A backward node gets its forward op's stream, and a gradient sum that of its users or its inputs."""
    for node, (stream, rule) in backward_streams.decide(joint).items():
        if stream or rule != "forward op" or has_stream_set(node):
            set_stream(node, stream)
        node.meta[backward_streams.RULE] = rule


def assign_backward_of_lanes(joint: fx.Graph) -> None:
    """As `assign_backward`, but the caller's stream counts as chosen, so that a chain of sums stays whole."""
    for node, (stream, rule) in reversed(backward_streams.decide(joint).items()):
        user = min(node.users, default=node)
        follows_user = rule != "forward op" and has_stream_set(user)
        set_stream(node, stream_of(user) if follows_user else stream)
        node.meta[backward_streams.RULE] = "first user" if follows_user else rule


def assign_remaining(graph: fx.Graph) -> None:
    """A node that the compiler added gets the stream of its users, or else that of its inputs."""
    ops = [node for node in graph.nodes if node.op == "call_function"]
    for node in ops:
        if node.target is torch.ops.aten.copy_.default:  # an input mutation runs where its value was made
            set_stream(node, stream_of(node.args[1]))
    for nodes, look_ahead in ((ops[::-1], True), (ops, False)):
        for node in nodes:
            neighbours = node.users if look_ahead else node.all_input_nodes
            known = {stream_of(other) for other in neighbours if has_stream_set(other)}
            if len(known) == 1 and not has_stream_set(node):
                set_stream(node, known.pop())
    for node in ops:
        # A wait returns the collective's own memory, which the allocator ties to that one's stream.
        if collective := effects.awaited_collective(node):
            set_stream(node, stream_of(collective))


def stream_key(node: fx.Node) -> str:
    return getattr(side_stream(stream_of(node)), "key", "")


def side_streams(graph: fx.Graph) -> list[Stream]:
    used = (side_stream(stream_of(node)) for node in graph.nodes if node.op == "call_function")
    return list(dict.fromkeys(filter(None, used)))
