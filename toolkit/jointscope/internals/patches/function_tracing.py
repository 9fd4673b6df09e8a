"""Describes a call of an autograd.Function that Dynamo has just traced."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext

from jointscope.internals import errors
from jointscope.internals.listener import FunctionCall
from jointscope.internals.patches import table


def trace_call(trace: Callable[[], Any], function: type, output: Any) -> tuple[Any, FunctionCall]:
    graph = output.current_tracer.graph
    last = next(iter(reversed(graph.nodes)), None)
    on_ctx: dict[str, fx.Node | str] = {}

    def trace_backward(
        original: Callable[..., Any], variable: Any, tx: Any, ctx: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # Now, because Dynamo later points these variables at nodes outside the body.
        attributes = tx.output.side_effects.store_attr_mutations.get(ctx, {})
        on_ctx.clear()
        on_ctx.update((name, _value(value)) for name, value in attributes.items())
        on_ctx.pop("needs_input_grad", None)  # Dynamo's own
        return original(variable, tx, ctx, *args, **kwargs)

    try:
        with ExitStack() as only_now:
            table.FUNCTIONS.observe(only_now, "trace_backward_graph", trace_backward)
            result = trace()
    except Exception as error:
        errors.blame_function(error, function)
        raise
    added = itertools.takewhile(lambda node: node is not last, reversed(graph.nodes))
    nodes = [node for node in added if node.op != "placeholder"][::-1]
    stack = TracingContext.extract_stack()
    apply = next(
        (node for node in nodes if node.target is torch.ops.higher_order.autograd_function_apply), None
    )
    if apply is None:
        return result, FunctionCall(function, stack, None, (), nodes, {})
    bodies = tuple(output.nn_modules[str(body.target)] for body in apply.all_input_nodes[:2])
    return result, FunctionCall(function, stack, apply, bodies, [], on_ctx)


def _value(variable: Any) -> fx.Node | str:
    """The node of a traced value, or else the value as text."""
    if not variable.is_realized():  # realising it would add a guard
        value = variable.peek_value()
        return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
    if isinstance(proxy := getattr(variable.unwrap(), "proxy", None), fx.Proxy):
        return proxy.node
    return (
        repr(variable.as_python_constant()) if variable.is_python_constant() else variable.python_type_name()
    )
