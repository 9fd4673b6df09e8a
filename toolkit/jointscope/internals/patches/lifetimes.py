"""Notes where the user's code lets go of a tensor that has crossed streams. No graph shows that."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, fx
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables import TensorVariable, VariableTracker

from jointscope.internals.fx_meta import storage_of, tensors_in, value_of
from jointscope.internals.listener import Listener
from jointscope.internals.patches import table

_DROPPED = "jointscope_dropped"


def observe(stack: ExitStack, listener: Listener) -> None:
    crossed: WeakKeyDictionary[SubgraphTracer, dict[object, int]] = WeakKeyDictionary()

    def create_node(
        original: Callable[..., fx.Node], tracer: SubgraphTracer, *args: Any, **kwargs: Any
    ) -> fx.Node:
        node = original(tracer, *args, **kwargs)
        if tracer.parent or not node.op.startswith("call"):
            return node
        if watched := crossed.get(tracer):
            gone = watched.keys() - _reachable(tracer.output_graph, node)
            node.meta[_DROPPED] = [watched.pop(storage) for storage in gone]
        for source in node.all_input_nodes:
            value = value_of(source)
            # Autograd may hold what needs a gradient, and the caller holds the inputs.
            is_ours_to_free = (
                isinstance(value, Tensor) and not value.requires_grad and source.op != "placeholder"
            )
            if is_ours_to_free and _annotation(source) != _annotation(node):
                crossed.setdefault(tracer, {})[storage_of(value)] = id(source)
        return node

    table.LIFETIMES.observe(stack, "create_node", create_node)


def dropped_before(node: fx.Node) -> list[int]:
    """The ids of earlier nodes whose memory no variable held any more when `node` ran."""
    identities: list[int] = node.meta.get(_DROPPED, [])
    return identities


def _annotation(node: fx.Node) -> Any:
    return node.meta.get("custom", {}).get("stream")


def _reachable(output: Any, node: fx.Node) -> set[object]:
    # Dynamo also lists every tensor that it made here, alive or not.
    older = [each for each in output.side_effects.id_to_variable.values() if each.source]
    roots, frame = [output.side_effects.store_attr_mutations, older], output.current_tx
    while frame:
        roots += [frame.symbolic_locals, frame.symbolic_globals, frame.stack]
        frame = frame.parent
    holders = [*node.all_input_nodes]

    def note(variable: VariableTracker) -> None:
        if type.__instancecheck__(TensorVariable, variable):  # isinstance would realise a lazy variable
            holders.append(variable.as_proxy().node)

    VariableTracker.visit(note, roots)
    return {storage_of(tensor) for holder in holders for tensor in tensors_in(value_of(holder))}
