"""A partitioner's forward and backward graphs, with methods to change which values are saved."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.fx import editing
from jointscope.internals import effects, fx_meta, partitions


class PartitionedGraphs:
    """`saved_to_placeholder` maps each saved forward node to its input in backward. Call `finish` last."""

    def __init__(self, forward: fx.GraphModule, backward: fx.GraphModule, output_count: int) -> None:
        self.forward = forward
        self.backward = backward
        returned: Any = forward.graph.output_node().args[0]
        self.outputs = list(returned[:output_count])
        saved = returned[output_count:]
        received = _scalars_first(saved)
        self.saved_to_placeholder: dict[fx.Node, fx.Node] = dict(
            zip(received, backward.graph.find_nodes(op="placeholder"), strict=False)
        )
        self._names = {node.name for module in (forward, backward) for node in module.graph.nodes}

    def receive(self, node: fx.Node) -> fx.Node:
        """Saves forward's `node` for backward, and returns its placeholder there."""
        if node not in self.saved_to_placeholder:
            with self.backward.graph.inserting_before():
                placeholder = self.saved_to_placeholder[node] = self.backward.graph.placeholder(node.name)
            placeholder.meta = node.meta
        return self.saved_to_placeholder[node]

    def emit(
        self, before: fx.Node, like: fx.Node, role: str, op: Any, /, *args: Any, **kwargs: Any
    ) -> fx.Node:
        """Inserts a call of `op` at `before`, with the source line and the name stem of `like`."""
        return editing.insert(before, like, self._fresh_name(like, role), op, *args, **kwargs)

    def constant(self, before: fx.Node, like: fx.Node, tensor: Tensor, value: Tensor) -> fx.Node:
        name = self._fresh_name(like, "constant")
        (self.forward if before.graph is self.forward.graph else self.backward).register_buffer(name, tensor)
        with before.graph.inserting_before(before):
            node = before.graph.get_attr(name)
        node.meta["val"] = value
        return node

    def empty_like(self, node: fx.Node, before: fx.Node) -> fx.Node:
        """Inserts into backward an empty tensor with the sizes and strides of forward's `node`."""

        def number(op: Any, dimension: int, value: Any) -> Any:
            if isinstance(value, int):
                return value
            return self.receive(self.emit(following, node, "size", op, node, dimension))

        tensor = fx_meta.value_of(node)
        aten = torch.ops.aten
        following = after(node)
        sizes = [number(aten.sym_size.int, *each) for each in enumerate(tensor.shape)]
        strides = [number(aten.sym_stride.int, *each) for each in enumerate(tensor.stride())]
        op = aten.empty_strided.default
        return self.emit(before, node, "layout", op, sizes, strides, dtype=tensor.dtype, device=tensor.device)

    def by_storage(self) -> dict[fx.Node, list[fx.Node]]:
        """The saved tensors, grouped by the base tensor that they are views of."""
        groups = defaultdict(list)
        for node in self.saved_to_placeholder:
            if isinstance(fx_meta.value_of(node), Tensor):
                groups[effects.base_of(node)].append(node)
        return groups

    def save_base(self, base: fx.Node, views: Sequence[fx.Node]) -> None:
        """Saves `base` instead of its `views`, which backward then recreates."""

        def rebuild(node: fx.Node, before: fx.Node) -> fx.Node:
            if node is base or effects.is_scalar(node):
                return self.receive(node)
            if node not in copies:
                arguments = {source: rebuild(source, before) for source in node.all_input_nodes}
                copies[node] = self.repeat(node, before, arguments)
            return copies[node]

        copies: dict[fx.Node, fx.Node] = {}
        for view in sorted((view for view in views if view is not base), key=self.first_reader):
            substitute = rebuild(view, self.first_reader(view))
            placeholder = self.saved_to_placeholder.pop(view)
            placeholder.replace_all_uses_with(substitute)
            self.backward.graph.erase_node(placeholder)

    def save_each_storage_once(self) -> None:
        """Inductor may overwrite a saved tensor after its last use, unaware of a second view of it."""
        for base, views in self.by_storage().items():
            if len(views) > 1 and base.op == "call_function":
                self.save_base(base, views)

    def repeat(self, node: fx.Node, before: fx.Node, arguments: dict[fx.Node, fx.Node]) -> fx.Node:
        """Copies forward's `node` into backward. It keeps its name, which is how a recomputation is known."""
        with self.backward.graph.inserting_before(before):
            copy = self.backward.graph.node_copy(node, arguments.__getitem__)
        copy.name = node.name
        return copy

    def first_reader(self, node: fx.Node) -> fx.Node:
        return min(self.saved_to_placeholder[node].users, default=self.backward.graph.output_node())

    def _fresh_name(self, like: fx.Node, role: str) -> str:
        """Unused in both graphs, because the recorder takes nodes of equal name for the same value."""
        stem = f"{like.name}_{role}"
        names = (f"{stem}_{number}" if number else stem for number in itertools.count())
        name = next(each for each in names if each not in self._names)
        self._names.add(name)
        return name

    def drop_unread(self) -> None:
        for node, placeholder in list(self.saved_to_placeholder.items()):
            if not placeholder.users:
                self.backward.graph.erase_node(self.saved_to_placeholder.pop(node))

    def finish(self) -> tuple[fx.GraphModule, fx.GraphModule]:
        forward = self.forward.graph
        backward = self.backward.graph
        self.drop_unread()
        symbols = partitions.size_symbols(backward.nodes, forward)
        for symbol in symbols:
            self.receive(symbol)
        # A size such as s0 * s1 must come after the symbols that it is made of.
        saved = sorted(
            self.saved_to_placeholder,
            key=lambda node: (partitions.saved_sort_key(node), node not in symbols, node),
        )
        for node in reversed(_scalars_first(saved)):
            placeholder = self.saved_to_placeholder[node]
            placeholder.name = placeholder.target = node.name
            if (first := next(iter(backward.nodes))) is not placeholder:
                first.prepend(placeholder)
        taken = set()
        for node in backward.nodes:  # a value may now be saved, and also be recomputed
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


def _scalars_first(saved: Sequence[fx.Node]) -> list[fx.Node]:
    """The order in which AOTAutograd passes the saved values to backward."""
    return sorted(saved, key=lambda node: not effects.is_scalar(node))
