"""Tells which nodes of a joint graph belong to forward, and which to backward."""

from typing import Any

from torch import fx

from jointscope.internals import effects, fx_meta
from jointscope.model.records import Phase


def joint_phases(graph: fx.Graph) -> dict[fx.Node, Phase]:
    """Each node's tag. Without one: backward if it reads backward, or is only there to serve it."""
    phases: dict[fx.Node, Phase] = {}
    for node in graph.nodes:
        tagged = fx_meta.tagged_phase(node)
        if node.op == "placeholder":
            phases[node] = "backward" if fx_meta.is_tangent(node) else "forward"
        elif tagged or any(phases.get(source) == "backward" for source in node.all_input_nodes):
            phases[node] = tagged or "backward"
    output: Any = graph.output_node()
    returned = zip(fx_meta.gradient_positions(output), fx_meta.leaves(output.args), strict=False)
    past_forward, gradients = True, {node for position, node in returned if position is not None}
    for node in reversed(graph.nodes):
        # Inputs are written back at the very end, whichever phase changed them.
        if phases.get(node) == "forward" and "copy_" not in fx_meta.op_name(node):
            past_forward = False
        if node not in phases:
            users = [phases[user] for user in node.users if user.op != "output"]
            serves = users or node in gradients or effects.mutated_inputs(node)
            phases[node] = "backward" if past_forward and serves and "forward" not in users else "forward"
    return phases
