"""The last stage of a memory plan: rewrites forward and backward to follow a solution."""

from collections.abc import Sequence

from torch import fx

from jointscope.internals import effects, partitions
from jointscope.internals.saved_hooks import Pair
from jointscope.passes.hooks import inlining, offload
from jointscope.passes.partition.graphs import PartitionedGraphs
from jointscope.passes.plan import copies
from jointscope.passes.plan.collect import ProblemBuilder
from jointscope.passes.plan.problem import Solution


def apply(
    graphs: PartitionedGraphs,
    collected: ProblemBuilder,
    solution: Solution,
    limit: int,
    pairs: Sequence[Pair],
    backend: str,
) -> None:
    _Recomputing(graphs, collected).follow(solution)
    for node in reversed(graphs.backward.graph.nodes):  # FX's own pass would object to names that repeat
        if not (node.users or partitions.must_run(node)):
            graphs.backward.graph.erase_node(node)
    graphs.drop_unread()
    graphs.save_each_storage_once()

    def tensors(at: int) -> list[fx.Node]:
        return collected.results[collected.ops[at]]

    chosen = {tensor: pairs for at in solution.compressed for tensor in tensors(at)}
    chosen |= {tensor: [offload.OFFLOAD] for at in solution.offloaded for tensor in tensors(at)}
    inlining.inline(graphs, chosen, backend)
    ends, starts = (
        copies.ends_of_copies_out(collected.problem, solution, limit),
        copies.starts_of_fetches(collected.problem, solution, limit),
    )
    offload.place_moves(
        graphs,
        {
            tensor.name: collected.forward.nodes[kernel][0]
            for at, kernel in ends.items()
            for tensor in tensors(at)
        },
        {
            tensor.name: collected.stages[stage - 1][-1] if stage else None
            for at, stage in starts.items()
            for tensor in tensors(at)
        },
    )


class _Recomputing:
    def __init__(self, graphs: PartitionedGraphs, collected: ProblemBuilder) -> None:
        self._halves, self._reading = graphs, collected
        self._present: dict[fx.Node, fx.Node] = {}  # backward's copies of the values

    def follow(self, solution: Solution) -> None:
        collected = self._reading
        for nodes, recomputed, dropped in zip(
            collected.stages, solution.recomputed, solution.dropped, strict=True
        ):
            passing: dict[fx.Node, fx.Node] = {}
            for op in (collected.ops[at] for at in recomputed):
                again = passing[op] = self._copy(op, nodes[0], passing)
                for tensor in collected.results[op]:
                    self._present[tensor] = again if tensor is op else self._copy(tensor, nodes[0], passing)
            for reader in nodes:
                for source in reader.all_input_nodes:
                    if collected.value_behind(source) is not None:
                        reader.replace_input_with(source, self._get(source, reader, passing))
            for tensor in (tensor for at in dropped for tensor in collected.results[collected.ops[at]]):
                self._present.pop(tensor, None)

    def _get(self, node: fx.Node, before: fx.Node, passing: dict[fx.Node, fx.Node]) -> fx.Node:
        """Backward's node for one of either graph."""
        if node.graph is self._halves.backward.graph:
            if self._reading.value_behind(node) is None:
                return node
            node = self._reading.origin_of(node) or node
        if node in self._present:
            return self._present[node]
        if not self._reading.is_rerun(node):
            return self._halves.receive(node)
        if node not in passing:
            passing[node] = self._copy(node, before, passing)
        return passing[node]

    def _copy(self, node: fx.Node, before: fx.Node, passing: dict[fx.Node, fx.Node]) -> fx.Node:
        is_part = effects.is_getitem(node) and node.args[0] in passing
        arguments = {
            source: passing[source] if is_part else self._get(source, before, passing)
            for source in node.all_input_nodes
        }
        return self._halves.repeat(node, before, arguments)
