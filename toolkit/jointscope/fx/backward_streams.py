"""Works out the CUDA stream of each backward node: the one that js.compile picks, and eager autograd's."""

from collections.abc import Mapping

from torch import fx

from jointscope.fx.phases import joint_phases
from jointscope.internals import fx_meta
from jointscope.internals.patches import accumulation
from jointscope.internals.streams import Stream, stream_of
from jointscope.model.records import StreamRule

RULE = "jointscope_rule"  # the key in `node.meta` for the rule that picked the stream


def decide(joint: fx.Graph) -> dict[fx.Node, tuple[Stream | None, StreamRule]]:
    """Each backward node's stream, and the rule that picked it.

    A node gets the stream of its forward op. In a custom Function's backward, it keeps its own.
    A gradient accumulation has no forward op, and gets the stream of a user or else of an argument.
    """
    forward = _streams_by_seq_nr(joint)
    phases = joint_phases(joint)
    backward = [node for node in joint.nodes if node.op == "call_function" and phases[node] == "backward"]
    sums = [node for node in backward if fx_meta.is_accumulation(node)]
    chosen = {node: stream_of(node) for node in joint.nodes} | dict.fromkeys(sums)
    rules: dict[fx.Node, StreamRule] = dict.fromkeys(backward, "forward op")
    for node in backward:
        if (number := fx_meta.sequence_number(node)) in forward:
            chosen[node] = forward[number]
    # Last to first, so that an accumulation which feeds another finds that one's stream set.
    for node in reversed(sums):
        of_user = next(filter(None, map(chosen.get, node.users)), None)
        of_argument = next(filter(None, map(chosen.get, node.all_input_nodes)), None)
        chosen[node] = of_user or of_argument
        rules[node] = "first user" if of_user else "first argument" if of_argument else "unassigned"
    return {node: (chosen[node], rule) for node, rule in rules.items()}


def in_eager(joint: fx.Graph, leaves: Mapping[fx.Node, fx.Node]) -> dict[fx.Node, Stream | None]:
    """The stream of each gradient accumulation in eager autograd.

    That is the stream of the op that made the tensor or, for a leaf, of the op that first read it.
    `leaves` maps each returned gradient of a leaf tensor to the leaf's placeholder.
    """
    forward = _streams_by_seq_nr(joint)
    sums = {}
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


def _streams_by_seq_nr(joint: fx.Graph) -> dict[int | None, Stream | None]:
    # An op that needs no gradient repeats the previous op's seq_nr, so the first op with each one wins.
    numbered = (node for node in reversed(joint.nodes) if fx_meta.tagged_phase(node) == "forward")
    return {
        number: stream_of(node) for node in numbered if (number := fx_meta.sequence_number(node)) is not None
    }
