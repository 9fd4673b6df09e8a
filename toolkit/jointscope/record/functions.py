"""Records one call of an autograd.Function from the bodies that Dynamo traced."""

from dataclasses import replace
from typing import Any

from jointscope.internals import fx_meta
from jointscope.internals.listener import FunctionCall
from jointscope.model.records import Function, Graph
from jointscope.record.graphs import Copier
from jointscope.record.saved import by_name, describe
from jointscope.record.sources import user_source


def record_function(call: FunctionCall, copier: Copier, dynamo: Graph) -> Function:
    source, apply = user_source(call.stack), call.apply
    if apply is None:
        return Function(call.name, source, True, forward=copier.excerpt(f"{call.name}.forward", call.inlined))
    forward_body, backward_body = call.bodies
    forward = copier.body(f"{call.name}.forward", forward_body, "forward")
    backward = copier.body(f"{call.name}.backward", backward_body, "backward")

    # The body's inputs are whatever the caller passed: parameters, inputs or activations.
    records, outer = by_name(forward), by_name(dynamo)
    for placeholder, argument in zip(
        forward_body.graph.find_nodes(op="placeholder"), apply.args[2:], strict=False
    ):
        passed = outer.get(getattr(argument, "name", ""))
        kind, label = (passed.kind, passed.label) if passed else ("op", None)
        records[placeholder.name] = replace(records[placeholder.name], kind=kind, label=label)

    returned: Any = forward_body.graph.output_node().args[0]
    handed_over = list(returned[1])

    def reason(node: Any) -> str:
        return "set on ctx" if fx_meta.stashed_on_ctx(apply, handed_over.index(node)) else "save_for_backward"

    saved = describe(handed_over, records, reason)
    return Function(call.name, source, True, forward.nodes[-1].origin, forward, backward, saved)
