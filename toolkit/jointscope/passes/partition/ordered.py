"""A partitioner that keeps each op in forward or backward, wherever eager mode runs it.

Unlike min-cut, it recomputes only the ops under the user's activation checkpointing.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.fx.phases import joint_phases
from jointscope.fx.sources import line_of
from jointscope.internals import effects, fx_meta, partitions
from jointscope.passes.partition.graphs import PartitionedGraphs

_SIZE_QUERIES = ("sym_size", "sym_stride", "sym_numel", "sym_storage_offset")


class PartitionError(RuntimeError):
    """A joint graph that cannot be partitioned as requested."""


def partition(joint: fx.GraphModule, output_count: int) -> tuple[fx.GraphModule, fx.GraphModule]:
    returned: Any = joint.graph.output_node().args[0]
    results = list(returned[:output_count])
    gradients = list(returned[output_count:])
    joint.graph.eliminate_dead_code(partitions.must_run)
    return _Splitter(joint, _forward_nodes(joint.graph, results), results).build_backward(gradients)


def _forward_nodes(joint: fx.Graph, results: list[Any]) -> set[fx.Node]:
    phases = joint_phases(joint)
    forward_nodes = {node for node, phase in phases.items() if phase == "forward" and node.op != "output"}
    # A pass may have merged a forward op into an equal one of backward.
    forward_nodes |= {result for result in results if isinstance(result, fx.Node)}
    forward_nodes = set(fx_meta.with_ancestors(forward_nodes, lambda _: True))
    for node in joint.nodes:
        is_accessor = effects.is_getitem(node) or effects.short_name(node) in _SIZE_QUERIES
        if is_accessor and node.all_input_nodes[0] in forward_nodes:
            forward_nodes.add(node)
    return forward_nodes


def _recomputable(joint: fx.Graph, forward_nodes: set[fx.Node]) -> set[fx.Node]:
    """The forward nodes that backward computes again, if it needs them."""
    written = {
        fx_meta.memory_owner(target)
        for node in forward_nodes
        if not partitions.is_input_mutation(node)
        for target in effects.mutated_inputs(node)
    }
    found = set()
    for node in (node for node in joint.nodes if node in forward_nodes and node.op == "call_function"):
        sources = node.all_input_nodes
        asked = partitions.checkpoint_policy(node)
        if asked == "recompute" and partitions.is_impure(effects.producer_of(node)):
            raise PartitionError(
                f"{effects.unwrapped_op_name(node)}{line_of(node)} has a side effect, and the checkpoint "
                "around it would repeat that in backward. Move it out of the checkpoint, or have a "
                "selective checkpoint's policy save it."
            )
        if effects.is_scalar(node):  # arithmetic on sizes is free, and Inductor takes no booleans
            if all(map(effects.is_scalar, sources)):
                found.add(node)
        elif asked == "recompute" and not partitions.cannot_be_recomputed(effects.producer_of(node)):
            regions = {
                partitions.checkpoint_of(each) for each in (node, *node.users) if each in forward_nodes
            }
            is_changed = isinstance(fx_meta.value_of(node), Tensor) and fx_meta.memory_owner(node) in written
            if len(regions - {None}) < 2 and not is_changed:  # two: the next checkpoint's input
                found.add(node)
    return found


class _Splitter:
    """Copies the joint graph's nodes into a new forward graph, and then into a new backward graph."""

    def __init__(self, joint: fx.GraphModule, forward_nodes: set[fx.Node], results: list[Any]) -> None:
        self._joint = joint
        self._recomputable = _recomputable(joint.graph, forward_nodes)
        self._is_functional = all(
            partitions.is_input_mutation(node) for node in joint.graph.nodes if effects.mutated_inputs(node)
        )
        self._writers: dict[object, list[fx.Node]] = defaultdict(list)
        self._in_forward: dict[fx.Node, fx.Node] = {}
        self._in_backward: dict[fx.Node, fx.Node] = {}
        self._copies: dict[tuple[fx.Node, fx.Node], fx.Node] = {}
        self._shape_only: list[tuple[fx.Node, fx.Node]] = []  # a saved tensor, and an op like zeros_like
        forward = fx.Graph()
        backward = fx.Graph()
        for node in joint.graph.nodes:
            if node in forward_nodes and not partitions.is_backward_only_input(node):
                self._in_forward[node] = forward.node_copy(node, self._in_forward.__getitem__)
                for target in effects.mutated_inputs(node):
                    self._writers[fx_meta.memory_owner(target)].append(node)
        for is_backward_input in (partitions.is_backward_only_input, partitions.is_backward_state):
            for node in filter(is_backward_input, joint.graph.find_nodes(op="placeholder")):
                self._in_backward[node] = backward.node_copy(node)
        described = joint.graph.output_node().meta.get("desc") or []
        forward.output(tuple(fx.node.map_arg(results, self._in_forward.__getitem__)))
        forward.output_node().meta["desc"] = described[: len(results)]
        self._end = backward.output(())
        self._end.meta["desc"] = described[len(results) :]
        self._graphs = PartitionedGraphs(
            fx.GraphModule(joint, forward), fx.GraphModule(joint, backward), len(results)
        )

    def build_backward(self, gradients: list[Any]) -> tuple[fx.GraphModule, fx.GraphModule]:
        graphs = self._graphs
        for node in self._joint.graph.nodes:
            if node.op == "call_function" and node not in self._in_forward:
                self._recompute(node.all_input_nodes)
                self._add(node)
        self._recompute(node for node in gradients if isinstance(node, fx.Node))
        self._end.args = (tuple(fx.node.map_arg(gradients, lambda node: self._read(node, None))),)
        for source, reader in self._shape_only:
            if all((source, each) in self._shape_only for each in graphs.saved_to_placeholder[source].users):
                reader.replace_input_with(
                    graphs.saved_to_placeholder[source], graphs.empty_like(source, reader)
                )
        graphs.drop_unread()
        if self._is_functional:
            graphs.save_each_storage_once()
        for module in (graphs.forward, graphs.backward):
            _free_tuples_early(module.graph)
        return graphs.finish()

    def _recompute(self, wanted: Iterable[fx.Node]) -> None:
        """Adds the checkpointed ops that `wanted` takes, and that backward has not computed yet."""

        def is_missing(node: fx.Node) -> bool:
            return node in self._recomputable and node not in self._in_backward

        for node in sorted(fx_meta.with_ancestors(filter(is_missing, wanted), is_missing)):
            self._add(node)

    def _add(self, node: fx.Node) -> None:
        if node in self._in_backward:
            return
        arguments = {source: self._read(source, node) for source in node.all_input_nodes}
        with self._end.graph.inserting_before(self._end):
            copy = self._in_backward[node] = self._end.graph.node_copy(node, arguments.__getitem__)
        if node in self._in_forward and partitions.draws_random_numbers(node):
            self._repeat_random_numbers(node, copy)
        for source in set(node.all_input_nodes) - set(effects.read_inputs(node)):
            original = self._in_forward.get(source)
            is_dense = getattr(fx_meta.value_of(source), "layout", None) == torch.strided
            if is_dense and effects.is_builtin(node) and original in self._graphs.saved_to_placeholder:
                self._shape_only.append((original, copy))

    def _read(self, source: fx.Node, reader: fx.Node | None) -> fx.Node:
        if source.op == "get_attr" and source not in self._in_backward:
            backward = self._graphs.backward
            name = str(source.target)
            setattr(backward, name, getattr(self._joint, name))
            with backward.graph.inserting_before(self._end):
                self._in_backward[source] = backward.graph.node_copy(source)
        if source in self._in_backward:
            return self._in_backward[source]
        value = self._in_forward[source]
        if writer := self._overwriter(source, reader):
            if (source, writer) not in self._copies:
                clone = torch.ops.aten.clone.default
                self._copies[source, writer] = self._graphs.emit(
                    self._in_forward[writer], value, "kept", clone, value
                )
            value = self._copies[source, writer]
        return self._graphs.receive(value)

    def _overwriter(self, source: fx.Node, reader: fx.Node | None) -> fx.Node | None:
        """The in-place op in forward that destroys the value of `source` which `reader` needs, if any."""
        if not self._writers or not isinstance(fx_meta.value_of(source), Tensor):
            return None
        if reader and source in effects.mutated_inputs(reader):
            return None
        writers = self._writers.get(fx_meta.memory_owner(source), ())
        is_recomputed = reader in self._in_forward
        for writer in writers:
            if partitions.is_input_mutation(writer) or (reader and is_recomputed and reader < writer):
                return writer
        return None

    def _repeat_random_numbers(self, node: fx.Node, recomputed: fx.Node) -> None:
        emit = self._graphs.emit
        first = self._in_forward[node]
        state_and_value = partitions.random_state_like(node), fx_meta.value_of(node)
        save = partitions.run_and_save_rng_state
        both = emit(first, node, "and_state", save, node.target, *first.args, value=state_and_value)
        both.kwargs = first.kwargs
        state = emit(first, node, "random_state", operator.getitem, both, 0, value=state_and_value[0])
        first.target = operator.getitem
        first.args = (both, 1)
        first.kwargs = {}
        op: Any = node.target
        recomputed.args = (self._graphs.receive(state), op, *recomputed.args)
        recomputed.target = partitions.run_with_rng_state


def _free_tuples_early(graph: fx.Graph) -> None:
    """A tuple keeps all of its members alive until the last is taken out."""
    for node in list(graph.nodes):
        for member in sorted(filter(effects.is_getitem, node.users), reverse=True):
            node.append(member)
