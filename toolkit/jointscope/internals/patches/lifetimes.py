"""Marks where the user's code drops its last reference to a tensor that another stream has used."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, fx
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables import TensorVariable, VariableTracker

from jointscope.internals.fx_meta import storage_of, tensors_of, value_of
from jointscope.internals.listener import Listener
from jointscope.internals.patches import table

_DROPPED = "jointscope_dropped"


def observe(stack: ExitStack, listener: Listener) -> None:
    cross_stream: WeakKeyDictionary[SubgraphTracer, dict[object, int]] = WeakKeyDictionary()

    def create_node(
        original: Callable[..., fx.Node], tracer: SubgraphTracer, *args: Any, **kwargs: Any
    ) -> fx.Node:
        node = original(tracer, *args, **kwargs)
        if tracer.parent or not node.op.startswith("call"):
            return node
        if watched := cross_stream.get(tracer):
            gone = watched.keys() - _reachable(tracer.output_graph, node)
            node.meta[_DROPPED] = [watched.pop(storage) for storage in gone]
        for source in node.all_input_nodes:
            value = value_of(source)
            # Autograd may hold what needs a gradient, and the caller holds the inputs.
            can_be_freed = (
                isinstance(value, Tensor) and not value.requires_grad and source.op != "placeholder"
            )
            if can_be_freed and _stream_index(source) != _stream_index(node):
                cross_stream.setdefault(tracer, {})[storage_of(value)] = id(source)
        return node

    table.LIFETIMES.observe(stack, "create_node", create_node)


def dropped_before(node: fx.Node) -> list[int]:
    """The ids of earlier nodes whose memory no variable held any more when `node` ran."""
    return list(node.meta.get(_DROPPED, ()))


def _stream_index(node: fx.Node) -> Any:
    return node.meta.get("custom", {}).get("stream")


def _reachable(output: Any, node: fx.Node) -> set[object]:
    # Only those with a source: Dynamo also lists every tensor that the frame made, alive or not.
    older = [each for each in output.side_effects.id_to_variable.values() if each.source]
    roots = [output.side_effects.store_attr_mutations, older]
    frame = output.current_tx
    while frame:
        roots += [frame.symbolic_locals, frame.symbolic_globals, frame.stack]
        frame = frame.parent
    holders = [*node.all_input_nodes]

    def collect(variable: VariableTracker) -> None:
        if type.__instancecheck__(TensorVariable, variable):  # isinstance would realise a lazy variable
            holders.append(variable.as_proxy().node)

    VariableTracker.visit(collect, roots)
    return set(map(storage_of, tensors_of(*holders)))
