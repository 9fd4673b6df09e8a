"""Splits each move of a saved tensor into a start and a finish, with other work between them."""

from torch import fx

from jointscope.internals import fx_meta, saved_hooks
from jointscope.internals.transfers import finish_move, move, start_move
from jointscope.passes.halves import Halves

# The moves under way hold at most this many times the largest. Two keep the link busy.
_WINDOW = 2


def overlap_moves(halves: Halves) -> None:
    leaving = [node for node in halves.crossing if node.target is move]
    # Any other reader would be on the host, which does not wait for a stream.
    leaving = sorted(node for node in leaving if all(user.op == "output" for user in node.users))
    for node, later in zip(leaving, _beyond_window(leaving), strict=True):
        halves.crossing[_split(halves, node, later or halves.forward.graph.output_node())] = (
            halves.crossing.pop(node)
        )

    backward = halves.backward.graph
    moves = backward.find_nodes(op="call_function", target=move)
    coming = [node for node in moves if node.all_input_nodes[0].op == "placeholder"][::-1]
    first_op = next(node for node in backward.nodes if node.op != "placeholder")
    anchors = {node: _split(halves, node, node.next) for node in coming}
    for node, earlier in zip(coming, _beyond_window(coming), strict=True):
        if earlier:
            anchors[earlier].append(node)
        elif node is not first_op:
            first_op.prepend(node)
            first_op = node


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


def _split(halves: Halves, node: fx.Node, before: fx.Node) -> fx.Node:
    """`node` becomes the start. Returns the finish."""
    finish = halves.emit(before, node, "done", finish_move, node, node.args[0])
    node.replace_all_uses_with(finish, lambda user: user is not finish)
    node.target = start_move
    if mark := saved_hooks.mark_of(node):
        saved_hooks.mark(finish, *mark)
    return finish
