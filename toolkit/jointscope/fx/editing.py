"""Copies ATen graphs, and inserts nodes that keep the source line and the module of another."""

from typing import Any

from torch import fx

from jointscope.internals import fx_meta, partitions

# The metadata that ties a node to the user's source line, module and stream.
_PROVENANCE = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "from_node", "custom")


def provenance(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in _PROVENANCE if key in node.meta}


def insert(
    before: fx.Node, like: fx.Node, name: str, op: Any, /, *args: Any, value: Any = None, **kwargs: Any
) -> fx.Node:
    """Inserts a call of `op`. Without a `value`, it runs `op` on the fake tensors for one."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", op, args, kwargs, name)
    if value is None:
        given: Any = fx.node.map_arg((args, kwargs), fx_meta.value_of)
        with partitions.fake_mode():
            value = op(*given[0], **given[1])
    node.meta = provenance(like) | {"val": value}
    return node


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """A copy with the same node names and fake tensors, for a pass that edits its argument."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    duplicate = fx.GraphModule(module, graph)
    duplicate.meta = dict(module.meta)
    return duplicate
