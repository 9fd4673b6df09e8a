"""Which stream each node of backward belongs on: by our rules, and in eager autograd."""

from collections.abc import Mapping

from torch import fx

from jointscope.fx.phases import joint_phases
from jointscope.internals import fx_meta
from jointscope.internals.patches import accumulation
from jointscope.internals.streams import Stream, stream_of
from jointscope.model.records import StreamRule

RULE = "jointscope_rule"


def decide(joint: fx.Graph) -> dict[fx.Node, tuple[Stream | None, StreamRule]]:
    """Reads the streams of forward, and of Functions' backward bodies, which no forward op stands for."""
    forward, phases = _forward_streams(joint), joint_phases(joint)
    backward = [node for node in joint.nodes if node.op == "call_function" and phases[node] == "backward"]
    sums = [node for node in backward if fx_meta.is_accumulation(node)]
    chosen = {node: stream_of(node) for node in joint.nodes} | dict.fromkeys(sums)
    rules: dict[fx.Node, StreamRule] = dict.fromkeys(backward, "forward op")
    for node in backward:
        if (number := fx_meta.sequence_number(node)) in forward:
            chosen[node] = forward[number]
    # Last to first, so that a sum which feeds another finds that one's stream.
    for node in reversed(sums):
        of_user = next(filter(None, map(chosen.get, node.users)), None)
        of_argument = next(filter(None, map(chosen.get, node.all_input_nodes)), None)
        chosen[node] = of_user or of_argument
        rules[node] = "first user" if of_user else "first argument" if of_argument else "unassigned"
    return {node: (chosen[node], rule) for node, rule in rules.items()}


def note_rules(joint: fx.Graph) -> None:
    for node, (_, rule) in decide(joint).items():
        node.meta[RULE] = rule


def in_eager(joint: fx.Graph, leaves: Mapping[fx.Node, fx.Node]) -> dict[fx.Node, Stream | None]:
    """Eager adds gradients on the stream of the op that made the tensor, or that first read a leaf.

    `leaves` has the input that each returned gradient is for, where that is a leaf.
    """
    forward, sums = _forward_streams(joint), {}
    for node in filter(fx_meta.is_accumulation, reversed(joint.nodes)):
        number = accumulation.consumer_sequence_number(node)
        if number is not None:
            sums[node] = forward.get(number)
        elif node in leaves:
            readers = (user for user in leaves[node].users if fx_meta.tensors_of(user))
            sums[node] = stream_of(min(readers))
        else:
            sums[node] = next((sums[user] for user in node.users if user in sums), None)
    return sums


def _forward_streams(joint: fx.Graph) -> dict[int | None, Stream | None]:
    # Ops that need no gradient repeat the last number, so the first holder is the owner.
    numbered = (node for node in reversed(joint.nodes) if fx_meta.tagged_phase(node) == "forward")
    return {
        number: stream_of(node) for node in numbered if (number := fx_meta.sequence_number(node)) is not None
    }
