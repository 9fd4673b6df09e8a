"""Rewrites forward and backward to recompute, compress, offload and chunk as a `Solution` says."""

from collections.abc import Sequence

from torch import fx

from jointscope.internals import effects, partitions
from jointscope.internals.saved_hooks import Pair
from jointscope.passes.chunking.unroll import unroll
from jointscope.passes.hooks import inlining, offload
from jointscope.passes.partition.graphs import PartitionedGraphs
from jointscope.passes.plan import copies
from jointscope.passes.plan.collect import ProblemBuilder
from jointscope.passes.plan.problem import Decision, Solution


def apply(builder: ProblemBuilder, decision: Decision, pairs: Sequence[Pair], backend: str) -> None:
    graphs, problem, solution, room = builder.graphs, decision.problem, decision.solution, decision.room
    _Rematerializer(graphs, builder).follow(solution)
    # Torch takes attention for random, and so would run an unread recomputation of it, and never free that.
    recomputed = {op.name for op in builder.ops}
    for node in reversed(graphs.backward.graph.nodes):  # eliminate_dead_code rejects duplicate names
        is_repeat = node.op == "call_function" and node.name in recomputed
        if not node.users and (is_repeat or not partitions.must_run(node)):
            graphs.backward.graph.erase_node(node)
    graphs.drop_unread()
    graphs.save_each_storage_once()

    def tensors(at: int) -> list[fx.Node]:
        return builder.results[builder.ops[at]]

    chosen = {tensor: pairs for at in solution.compressed for tensor in tensors(at)}
    chosen |= {tensor: [offload.OFFLOAD] for at in solution.offloaded for tensor in tensors(at)}
    inlining.inline(graphs, chosen, backend)
    ends = {
        tensor.name: builder.forward.nodes[kernel][0]
        for at, kernel in copies.offload_ends(problem, solution, room.forward).items()
        for tensor in tensors(at)
    }
    starts = {
        tensor.name: builder.stages[stage - 1][-1] if stage else None
        for at, stage in copies.reload_starts(problem, solution, room.backward).items()
        for tensor in tensors(at)
    }
    offload.place_moves(graphs, ends, starts)
    for op, count in zip(builder.loops, solution.chunks, strict=True):
        unroll(graphs, op, count)
    graphs.finish()


class _Rematerializer:
    def __init__(self, graphs: PartitionedGraphs, builder: ProblemBuilder) -> None:
        self._graphs = graphs
        self._builder = builder
        self._present: dict[fx.Node, fx.Node] = {}  # backward's copies of the values

    def follow(self, solution: Solution) -> None:
        builder = self._builder
        for nodes, recomputed, dropped in zip(
            builder.stages, solution.recomputed, solution.dropped, strict=True
        ):
            temporaries: dict[fx.Node, fx.Node] = {}
            for op in (builder.ops[at] for at in recomputed):
                again = temporaries[op] = self._copy(op, nodes[0], temporaries)
                for tensor in builder.results[op]:
                    self._present[tensor] = (
                        again if tensor is op else self._copy(tensor, nodes[0], temporaries)
                    )
            for reader in nodes:
                for source in reader.all_input_nodes:
                    if builder.value_index(source) is not None:
                        reader.replace_input_with(source, self._get(source, reader, temporaries))
            for tensor in (tensor for at in dropped for tensor in builder.results[builder.ops[at]]):
                self._present.pop(tensor, None)

    def _get(self, node: fx.Node, before: fx.Node, temporaries: dict[fx.Node, fx.Node]) -> fx.Node:
        """The backward node that has the value of `node`, which may belong to either graph."""
        if node.graph is self._graphs.backward.graph:
            if self._builder.value_index(node) is None:
                return node
            node = self._builder.origins.get(node) or node
        if node in self._present:
            return self._present[node]
        if not self._builder.is_always_recomputed(node):
            return self._graphs.receive(node)
        if node not in temporaries:
            temporaries[node] = self._copy(node, before, temporaries)
        return temporaries[node]

    def _copy(self, node: fx.Node, before: fx.Node, temporaries: dict[fx.Node, fx.Node]) -> fx.Node:
        is_member = effects.is_getitem(node) and node.args[0] in temporaries
        arguments = {
            source: temporaries[source] if is_member else self._get(source, before, temporaries)
            for source in node.all_input_nodes
        }
        return self._graphs.repeat(node, before, arguments)
