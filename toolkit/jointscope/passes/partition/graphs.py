"""A forward and a backward graph, and what the one hands to the other."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.internals import effects, fx_meta, partitions

# What places a node in the user's code and on a stream.
_PLACE = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "from_node", "custom")


class PartitionedGraphs:
    """`saved_to_placeholder` maps each saved forward node to its input in backward. Call `finish` last."""

    def __init__(self, forward: fx.GraphModule, backward: fx.GraphModule, output_count: int) -> None:
        self.forward, self.backward = forward, backward
        returned: Any = forward.graph.output_node().args[0]
        self.outputs, saved = list(returned[:output_count]), returned[output_count:]
        received = _numbers_first(saved)
        self.saved_to_placeholder: dict[fx.Node, fx.Node] = dict(
            zip(received, backward.graph.find_nodes(op="placeholder"), strict=False)
        )
        self._names = {node.name for module in (forward, backward) for node in module.graph.nodes}

    def receive(self, node: fx.Node) -> fx.Node:
        """Backward's node for a value of forward, which is saved from now on."""
        if node not in self.saved_to_placeholder:
            with self.backward.graph.inserting_before():
                placeholder = self.saved_to_placeholder[node] = self.backward.graph.placeholder(node.name)
            placeholder.meta = node.meta
        return self.saved_to_placeholder[node]

    def replace(self, node: fx.Node, substitute: fx.Node) -> None:
        """Backward reads its own `substitute`, and `node` is saved no more."""
        placeholder = self.saved_to_placeholder.pop(node)
        placeholder.replace_all_uses_with(substitute)
        self.backward.graph.erase_node(placeholder)

    def emit(
        self,
        before: fx.Node,
        like: fx.Node,
        role: str,
        op: Any,
        /,
        *args: Any,
        value: Any = None,
        **kwargs: Any,
    ) -> fx.Node:
        """Adds an op to the graph of `before`. It is named and placed after the node `like`."""
        with before.graph.inserting_before(before):
            node = before.graph.create_node("call_function", op, args, kwargs, self._fresh_name(like, role))
        if value is None:
            given: Any = fx.node.map_arg((args, kwargs), fx_meta.value_of)
            with partitions.fake_mode():
                value = op(*given[0], **given[1])
        node.meta = {key: like.meta[key] for key in _PLACE if key in like.meta} | {"val": value}
        return node

    def constant(self, before: fx.Node, like: fx.Node, tensor: Tensor, value: Tensor) -> fx.Node:
        name = self._fresh_name(like, "constant")
        (self.forward if before.graph is self.forward.graph else self.backward).register_buffer(name, tensor)
        with before.graph.inserting_before(before):
            node = before.graph.get_attr(name)
        node.meta["val"] = value
        return node

    def layout_of(self, node: fx.Node) -> list[list[Any]]:
        """The sizes and the strides of a forward tensor, as arguments for backward's ops."""

        def number(op: Any, dimension: int, value: Any) -> Any:
            if isinstance(value, int):
                return value
            return self.receive(self.emit(following, node, "size", op, node, dimension))

        tensor, aten = fx_meta.value_of(node), torch.ops.aten
        following = after(node)
        return [
            [number(op, dimension, value) for dimension, value in enumerate(values)]
            for op, values in ((aten.sym_size.int, tensor.shape), (aten.sym_stride.int, tensor.stride()))
        ]

    def empty_like(self, node: fx.Node, before: fx.Node) -> fx.Node:
        """In backward, a tensor with the layout of forward's `node`."""
        tensor, op = fx_meta.value_of(node), torch.ops.aten.empty_strided.default
        layout = self.layout_of(node)
        return self.emit(before, node, "layout", op, *layout, dtype=tensor.dtype, device=tensor.device)

    def by_storage(self) -> dict[fx.Node, list[fx.Node]]:
        """The saved tensors, under the node that made or received their memory."""
        groups = defaultdict(list)
        for node in self.saved_to_placeholder:
            if isinstance(fx_meta.value_of(node), Tensor):
                groups[effects.base_of(node)].append(node)
        return groups

    def save_base(self, base: fx.Node, views: Sequence[fx.Node]) -> None:
        """Saves one tensor in the place of its views, which backward then takes again."""

        def again(node: fx.Node, before: fx.Node) -> fx.Node:
            if node is base or effects.is_scalar(node):
                return self.receive(node)
            if node not in copies:
                arguments = {source: again(source, before) for source in node.all_input_nodes}
                copies[node] = self.repeat(node, before, arguments)
            return copies[node]

        copies: dict[fx.Node, fx.Node] = {}
        for view in sorted((view for view in views if view is not base), key=self.first_reader):
            self.replace(view, again(view, self.first_reader(view)))

    def save_each_storage_once(self) -> None:
        """Inductor may overwrite a saved tensor after its last use, unaware of a second view of it."""
        for base, views in self.by_storage().items():
            if len(views) > 1 and base.op == "call_function":
                self.save_base(base, views)

    def repeat(self, node: fx.Node, before: fx.Node, arguments: dict[fx.Node, fx.Node]) -> fx.Node:
        """The same op in backward, under the same name."""
        with self.backward.graph.inserting_before(before):
            copy = self.backward.graph.node_copy(node, arguments.__getitem__)
        copy.name = node.name
        return copy

    def first_reader(self, node: fx.Node) -> fx.Node:
        return min(self.saved_to_placeholder[node].users, default=self.backward.graph.output_node())

    def _fresh_name(self, like: fx.Node, role: str) -> str:
        """New to both graphs, since the records tell by its name that a node is in both."""
        stem = f"{like.name}_{role}"
        name = next(
            each
            for number in itertools.count()
            if (each := stem + f"_{number}" * bool(number)) not in self._names
        )
        self._names.add(name)
        return name

    def drop_unread(self) -> None:
        for node, placeholder in list(self.saved_to_placeholder.items()):
            if not placeholder.users:
                self.backward.graph.erase_node(self.saved_to_placeholder.pop(node))

    def finish(self) -> tuple[fx.GraphModule, fx.GraphModule]:
        forward, backward = self.forward.graph, self.backward.graph
        self.drop_unread()
        symbols = partitions.size_symbols(backward.nodes, forward)
        for symbol in symbols:
            self.receive(symbol)
        # A size that is a sum or a product of symbols must come after those.
        saved = sorted(
            self.saved_to_placeholder,
            key=lambda node: (partitions.saved_rank(node), node not in symbols, node),
        )
        for node in reversed(_numbers_first(saved)):
            self.saved_to_placeholder[node].name = self.saved_to_placeholder[node].target = node.name
            if (first := next(iter(backward.nodes))) is not self.saved_to_placeholder[node]:
                first.prepend(self.saved_to_placeholder[node])
        taken = set()
        for node in backward.nodes:  # a value may now be saved, and also be computed again
            if node.name in taken:
                node.name = self._fresh_name(node, "again")
            taken.add(node.name)
        output = forward.output_node()
        output.args = ((*self.outputs, *saved),)
        described = output.meta.get("desc") or [None] * len(self.outputs)
        output.meta["desc"] = [*described[: len(self.outputs)], *partitions.describe_saved(saved)]
        for module in (self.forward, self.backward):
            module.graph.eliminate_dead_code(partitions.must_run)
            module.graph.lint()
            module.recompile()
        return self.forward, self.backward


def after(node: fx.Node) -> fx.Node:
    """The first node before which an op that reads `node` can go."""
    following = node.next
    while following.op == "placeholder":
        following = following.next
    return following


def _numbers_first(saved: Sequence[fx.Node]) -> list[fx.Node]:
    """The order in which backward takes them."""
    return sorted(saved, key=lambda node: not effects.is_scalar(node))
