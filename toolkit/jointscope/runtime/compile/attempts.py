"""Compiles a frame once under one memory plan, and reads what the generated code will allocate."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from jointscope.internals import backends, fusion, padding
from jointscope.internals.listener import listeners
from jointscope.internals.partitions import Partitioner
from jointscope.internals.saved_hooks import Pair
from jointscope.model.plan import Plan
from jointscope.passes.partition.graphs import PartitionedGraphs
from jointscope.passes.plan.apply import apply
from jointscope.passes.plan.drafts import Drafts
from jointscope.passes.plan.floor import Floor, explain
from jointscope.passes.plan.prediction import Prediction
from jointscope.passes.plan.problem import Decision, Usage
from jointscope.runtime.compile.plan_cache import Entry, PlanFile
from jointscope.runtime.compile.sizes import Sizes


@dataclass(frozen=True)
class Attempt:
    """`usage` is that of the generated code. `floor` says what sets the peak, if this is the lowest plan."""

    decision: Decision
    usage: Usage
    prediction: Prediction
    file: PlanFile
    floor: Floor | None
    planning_seconds: float

    def keep(self) -> None:
        self.file.write(Entry(self.decision, self.usage))


@dataclass(frozen=True)
class Compiler:
    """`compile_with` compiles the frame with a given partitioner. A plan starts from `partition`'s.

    Heads and outputs count as large relative to `limit`.
    """

    compile_with: Callable[[Partitioner], Any]
    partition: Partitioner
    backend: str
    settings: dict[str, Any]
    pairs: Sequence[Pair]
    limit: int
    side_outputs: Collection[int]
    sizes: Sizes

    def attempt(
        self,
        goal: object,
        decide: Callable[[Drafts], Decision],
        is_retry: bool = False,
        look: Callable[[Drafts], None] = lambda drafts: None,
    ) -> tuple[Any, Attempt | None]:
        """The compiled graph, and its plan unless it has no backward.

        A plan that was kept for the same `goal` replaces `decide`. `look` gets the drafts in either case.
        """
        planned: list[tuple[Attempt, Entry | None]] = []
        reader = backends.AllocationReader()
        uses_inductor = self.backend == "inductor"
        settings = goal, self.limit, self.backend, self.settings, backends.inductor_config_hash()

        def partition_fn(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
            def partition(module: fx.GraphModule) -> PartitionedGraphs:
                return PartitionedGraphs(
                    *self.partition(module, inputs, **options), options["num_fwd_outputs"]
                )

            with self.sizes.assumed():
                file = PlanFile(joint, settings)
                drafts = Drafts(joint, partition, self.backend, self.pairs, self.limit, self.side_outputs)
                look(drafts)
                entry = None if is_retry else file.read()
                entry = entry if entry and drafts.suit(entry.decision) else None
                decision = entry.decision if entry else decide(drafts)
                planned.append((self._apply(drafts, decision, file), entry))
            if uses_inductor and entry is None:
                reader.read_during(stack)  # this makes Inductor generate the code, even if it has it cached
            if decision.is_unfused:
                fusion.disable_horizontal_fusion(stack)
            graphs = drafts.get(decision.is_chunked).graphs
            return graphs.forward, graphs.backward

        with ExitStack() as stack:
            if uses_inductor:
                backends.follow_memory_plan(stack)
                padding.keep_rows_unpadded(stack)
                fusion.keep_matmuls_in_place(stack)
                fusion.keep_kernels_in_place(stack)
            compiled = self.compile_with(partition_fn)
        if not planned:
            return compiled, None
        attempt, entry = planned[-1]
        with self.sizes.assumed():
            usage = entry.usage if entry else attempt.prediction.usage(reader.allocations)
        return compiled, replace(attempt, usage=usage)

    def _apply(self, drafts: Drafts, decision: Decision, file: PlanFile) -> Attempt:
        draft = drafts.get(decision.is_chunked)
        reason = explain(draft, decision, drafts.obstacles) if decision.is_lowest else None
        apply(draft.builder, decision, self.pairs, self.backend)
        prediction = Prediction(draft, decision)
        return Attempt(decision, decision.solution.usage, prediction, file, reason, drafts.seconds())


def record_of(attempts: Sequence[Attempt], limit: int) -> Plan:
    last = attempts[-1].prediction
    planning = sum(attempt.planning_seconds for attempt in attempts)
    peak = attempts[-1].usage.peak
    return Plan(limit, peak, last.seconds, last.added_seconds, planning, len(attempts), last.choices)


def report(plan: Plan | None) -> None:
    """None says that the latest graphs are discarded."""
    for listener in listeners:
        listener.on_plan(plan)
