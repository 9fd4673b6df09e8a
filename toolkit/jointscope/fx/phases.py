"""Tells which nodes of a joint graph belong to forward, and which to backward."""

from typing import Any

from torch import fx

from jointscope.internals import effects, fx_meta
from jointscope.model.records import Phase


def joint_phases(graph: fx.Graph) -> dict[fx.Node, Phase]:
    """By `partitioner_tag`. An untagged node is backward if it reads a backward node, or only feeds such."""
    phases: dict[fx.Node, Phase] = {}
    for node in graph.nodes:
        tagged = fx_meta.tagged_phase(node)
        if node.op == "placeholder":
            phases[node] = "backward" if fx_meta.is_tangent(node) else "forward"
        elif tagged or any(phases.get(source) == "backward" for source in node.all_input_nodes):
            phases[node] = tagged or "backward"
    output: Any = graph.output_node()
    returned = zip(fx_meta.gradient_positions(output), fx_meta.leaves(output.args), strict=False)
    gradients = {node for position, node in returned if position is not None}
    is_after_forward = True
    for node in reversed(graph.nodes):
        # The `copy_` of an input mutation is at the very end, so it does not show where forward ends.
        if phases.get(node) == "forward" and "copy_" not in fx_meta.op_name(node):
            is_after_forward = False
        if node not in phases:
            users = [phases[user] for user in node.users if user.op != "output"]
            is_needed = users or node in gradients or effects.mutated_inputs(node)
            phases[node] = (
                "backward" if is_after_forward and is_needed and "forward" not in users else "forward"
            )
    return {node: phases[node] for node in graph.nodes}
