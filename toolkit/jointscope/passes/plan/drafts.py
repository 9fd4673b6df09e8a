"""Partitions a joint graph with its heads whole and with them chunked, and decides between the two."""

import itertools
import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch import fx

from jointscope.internals import effects, fx_meta
from jointscope.internals.saved_hooks import Pair
from jointscope.passes.chunking import heads
from jointscope.passes.partition.graphs import PartitionedGraphs
from jointscope.passes.plan import embedding, solver
from jointscope.passes.plan.collect import ProblemBuilder
from jointscope.passes.plan.problem import Decision, Problem, Solution, Usage

LARGE = 1 / 20  # a head or an output matters from this share of the limit
Problems = dict[bool, Problem]  # by whether the heads are chunked


@dataclass(frozen=True)
class Draft:
    """Graphs that are yet to be planned. The caller may free the `droppable` outputs before backward."""

    builder: ProblemBuilder
    droppable: list[fx.Node]

    @property
    def graphs(self) -> PartitionedGraphs:
        return self.builder.graphs

    def problem(self, drops_outputs: bool) -> Problem:
        return self.builder.without(self.droppable) if drops_outputs else self.builder.problem


class Drafts:
    """`side_outputs` are the positions of the Dynamo graph's large outputs that get no gradient."""

    def __init__(
        self,
        joint: fx.GraphModule,
        partition: Callable[[fx.GraphModule], PartitionedGraphs],
        backend: str,
        pairs: Sequence[Pair],
        limit: int,
        side_outputs: Collection[int],
    ) -> None:
        self._start = time.perf_counter()
        embedding.compact_gradients(joint)
        chunked, self.obstacles = heads.chunk_heads(joint, int(LARGE * limit))
        self._joints = {False: joint} | ({True: chunked} if chunked else {})
        self._partition = partition
        self._backend = backend
        self._pairs = pairs
        self._limit = limit
        self._side_outputs = {f"output {at}" for at in side_outputs}
        self._drafts: dict[bool, Draft] = {}

    def seconds(self) -> float:
        """The time spent on planning so far, without that of one partition, which any compile needs."""
        return time.perf_counter() - self._start

    def get(self, is_chunked: bool) -> Draft:
        if is_chunked not in self._drafts:
            began = time.perf_counter()
            graphs = self._partition(self._joints[is_chunked])
            self._start += 0.0 if self._drafts else time.perf_counter() - began
            builder = ProblemBuilder(graphs, self._backend, self._pairs)
            self._drafts[is_chunked] = Draft(builder, self._droppable(graphs))
        return self._drafts[is_chunked]

    def _droppable(self, graphs: PartitionedGraphs) -> list[fx.Node]:
        """The side outputs whose memory neither another output nor backward holds."""
        labels = fx_meta.output_labels(graphs.forward.graph.output_node(), str)
        outputs = [pair for pair in zip(graphs.outputs, labels, strict=False) if isinstance(pair[0], fx.Node)]
        others = [node for node, label in outputs if label not in self._side_outputs]
        held = set(map(effects.base_of, (*others, *graphs.saved_to_placeholder)))
        bases = {effects.base_of(node) for node, _ in outputs}
        return sorted(base for base in bases - held if base.op == "call_function")

    def suit(self, decision: Decision) -> bool:
        """Whether a decision that was made earlier is one for these graphs and their measured costs."""
        draft = self.get(decision.is_chunked) if decision.is_chunked in self._joints else None
        return draft is not None and draft.problem(decision.drops_outputs) == decision.problem

    def problems(self, drops_outputs: bool) -> Problems:
        return {each: self.get(each).problem(drops_outputs) for each in self._joints}

    def fastest(self, target: Usage) -> Decision | None:
        """It counts on the caller to free outputs only if nothing else fits."""
        if found := fastest_of(self.problems(False), target):
            return found
        return fastest_of(
            {key: each for key, each in self.problems(True).items() if each.freed_bytes}, target
        )

    def holding_least(self, pinned: int) -> Decision:
        """Like `lowest`, for a region after which others may run. None follows one that ends in the loss."""
        is_chunked, problem = min(self.problems(True).items(), key=lambda each: each[1].floor)
        tangents = fx_meta.tensors_of(
            *filter(fx_meta.is_tangent, self.get(is_chunked).graphs.backward.graph.nodes)
        )
        solve = solver.holding_least if any(each.dim() for each in tangents) else solver.lowest
        return _decision(is_chunked, problem, solve(problem, pinned))

    def lowest(self, may_drop_outputs: bool = True) -> Decision:
        is_chunked = min(self._joints, key=lambda each: self.get(each).builder.problem.floor)
        draft = self.get(is_chunked)
        holding, dropping = draft.problem(False), draft.problem(True)
        decision = _decision(is_chunked, holding, solver.lowest(holding))
        if may_drop_outputs and 0 < decision.room.peak - self._limit <= dropping.freed_bytes:
            other = _decision(is_chunked, dropping, solver.lowest(dropping))
            return min(decision, other, key=lambda each: each.room.peak)
        return decision


def fastest_of(problems: Problems, room: Usage) -> Decision | None:
    bounds = {key: solver.least_added_seconds(problem, room) for key, problem in problems.items()}
    possible = sorted((key for key in bounds if bounds[key] < math.inf), key=bounds.__getitem__)
    for solve, is_chunked in itertools.product((solver.fastest, solver.aiming_lower), possible):
        if solution := solve(problems[is_chunked], room):
            return Decision(is_chunked, problems[is_chunked], solution, room)
    return None


def _decision(is_chunked: bool, problem: Problem, lowest: Solution) -> Decision:
    return Decision(is_chunked, problem, lowest, Usage.under(lowest.peak_bytes), is_lowest=True)
