"""Records the calls of autograd.Functions and Triton ops in a graph that Dynamo traced."""

from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from jointscope.fx.sources import class_text, user_source
from jointscope.internals import fx_meta, triton_kernels
from jointscope.internals.listener import DynamoGraph, FunctionCall
from jointscope.model.records import Function, Graph, Node, Phase, Saved, listing
from jointscope.record.graphs import GraphConverter, triton_op_calls
from jointscope.record.saved import by_name, describe


def record_functions(traced: DynamoGraph, converter: GraphConverter, dynamo: Graph) -> tuple[Function, ...]:
    functions = [_function(call, converter, dynamo) for call in traced.functions]
    for node in triton_op_calls(traced):
        provenance = converter.provenance.of_dynamo(node)
        name = triton_kernels.triton_op_name(node.target) or ""
        functions.append(
            Function(name, provenance.source, True, provenance.origin, call_code=_call_code(node))
        )
    return tuple(functions)


def with_bodies_from(function: Function, number: int, lowered: Graph | None) -> Function:
    """Takes a Triton op's forward and backward from AOTAutograd's graph. Dynamo sees one opaque node."""
    if function.forward or lowered is None:
        return function

    def body(phase: Phase) -> Graph | None:
        nodes = tuple(node for node in lowered.nodes if number in node.functions and node.phase == phase)
        return Graph(f"{function.name} {phase}", nodes, listing(nodes)) if nodes else None

    return replace(function, forward=body("forward"), backward=body("backward"))


def _function(call: FunctionCall, converter: GraphConverter, dynamo: Graph) -> Function:
    name = call.function.__name__
    function = Function(name, user_source(call.stack), True, definition=class_text(call.function))
    if call.apply is None:
        return replace(function, forward=converter.excerpt(f"{name}.forward", call.inlined))
    forward = converter.body(f"{name}.forward", call.bodies[0], "forward")
    return replace(
        function,
        node=forward.nodes[-1].origin,
        forward=forward,
        backward=converter.body(f"{name}.backward", call.bodies[1], "backward"),
        saved=_saved_tensors(call, call.apply, forward, dynamo),
        ctx_values={
            attribute: value if isinstance(value, str) else str(fx_meta.value_of(value))
            for attribute, value in call.on_ctx.items()
            if isinstance(value, str) or not isinstance(fx_meta.value_of(value), Tensor)
        },
        non_differentiable=fx_meta.non_differentiable(call.apply),
        call_code=_call_code(call.apply),
    )


def _saved_tensors(call: FunctionCall, apply: fx.Node, forward: Graph, dynamo: Graph) -> tuple[Saved, ...]:
    body = call.bodies[0].graph
    # The body's inputs are whatever the caller passed: parameters, inputs or activations.
    records = by_name(forward)
    outer = by_name(dynamo)
    arguments = dict(zip(body.find_nodes(op="placeholder"), apply.args[2:], strict=False))
    for placeholder, argument in arguments.items():
        passed = outer.get(getattr(argument, "name", ""), Node("", ""))
        records[placeholder.name] = replace(records[placeholder.name], kind=passed.kind, label=passed.label)
    returned: Any = body.output_node().args[0]
    saved = list(returned[1])

    def reason(node: fx.Node) -> str:
        if not fx_meta.stashed_on_ctx(apply, saved.index(node)):
            return "save_for_backward"
        names = (name for name, value in call.on_ctx.items() if value in (node, arguments.get(node)))
        return next((f"set as ctx.{name}" for name in names), "set on ctx")

    return describe(saved, records, reason)


def _call_code(node: fx.Node) -> str:
    arguments = [*map(str, node.args), *(f"{name}={value}" for name, value in node.kwargs.items())]
    return f"{node.name} = {fx_meta.op_name(node)}({', '.join(arguments)})"
