"""Compiles a frame under `peak=`: plans, finds the generated code's peak, and replans if that is too high."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import fx

from jointscope.internals import backends, fusion
from jointscope.internals.listener import listeners
from jointscope.internals.partitions import Partitioner
from jointscope.internals.saved_hooks import Pair
from jointscope.model.plan import PeakError, Plan
from jointscope.model.text import byte_size
from jointscope.passes.partition.graphs import PartitionedGraphs
from jointscope.passes.plan import floor
from jointscope.passes.plan.apply import apply
from jointscope.passes.plan.drafts import Drafts
from jointscope.passes.plan.prediction import Prediction
from jointscope.passes.plan.problem import Decision
from jointscope.runtime.compile.plan_cache import Entry, PlanFile
from jointscope.runtime.compile.sizes import Sizes

_TRIES = 4  # before it takes the plan with the lowest peak
_MARGIN = 0.008  # the share of the limit by which each try aims lower than the last
_MODEL_ERROR = 1.1  # the factor by which the peak of Inductor's code may differ from the solver's


class Planned(NamedTuple):
    """`peak` is 0 for a graph that has no backward, and so no plan."""

    graph: Any
    peak: int = 0
    drops_outputs: bool = False


@dataclass
class _Attempt:
    """The plan of one compile. `peak` is known at once if it came from disk."""

    decision: Decision
    prediction: Prediction
    file: PlanFile
    floor: str
    planning_seconds: float
    peak: int | None


@dataclass(frozen=True)
class Planner:
    """`compile_with` compiles the frame with a given partitioner. A plan starts from `partition`'s."""

    compile_with: Callable[[Partitioner], Any]
    partition: Partitioner
    limit: int
    backend: str
    settings: dict[str, Any]
    pairs: Sequence[Pair]
    side_outputs: Collection[int]
    sizes: Sizes

    def compile(self) -> Planned:
        """Raises PeakError if no plan fits."""
        target = int((1 - _MARGIN) * self.limit)
        attempts = list[_Attempt]()
        peaks = list[int]()
        while True:
            compiled, attempt = self._try(target, attempts[-1].decision if attempts else None)
            if attempt is None or attempt.peak is None:
                return Planned(compiled)
            attempts.append(attempt)
            peaks.append(peak := attempt.peak)
            decision = attempt.decision
            if peak <= self.limit:
                attempt.file.write(Entry(decision, peak))
                _report(self._record(attempts, peak))
                return Planned(compiled, peak, decision.drops_outputs)
            if decision.is_lowest and (decision.is_unfused or self.backend != "inductor"):
                raise self._refusal(min(peaks), attempt.floor)
            _report(None)
            # With offloading, copies in flight use all memory up to the target, whatever the solution's peak.
            if not decision.solution.offloaded:
                target = decision.solution.peak_bytes
            excess = peak - self.limit + int(len(attempts) * _MARGIN * self.limit)
            is_spent = decision.is_lowest or decision.is_unfused or len(attempts) >= _TRIES
            target = 0 if is_spent else max(0, target - excess)

    def _try(self, target: int, previous: Decision | None) -> tuple[Any, _Attempt | None]:
        """Compiles once."""
        attempts: list[_Attempt] = []
        reader = backends.AllocationReader()
        uses_inductor = self.backend == "inductor"
        settings = self.limit, self.backend, self.settings, backends.inductor_config_hash()

        def partition_fn(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
            def partition(module: fx.GraphModule) -> PartitionedGraphs:
                return PartitionedGraphs(
                    *self.partition(module, inputs, **options), options["num_fwd_outputs"]
                )

            with self.sizes.assumed():
                file = PlanFile(joint, settings)
                drafts = Drafts(joint, partition, self.backend, self.pairs, self.limit, self.side_outputs)
                attempts.append(attempt := self._plan(drafts, file, target, previous))
            if uses_inductor and attempt.peak is None:
                reader.read_during(stack)  # this makes Inductor generate the code, even if it has it cached
            if attempt.decision.is_unfused:
                fusion.disable_horizontal_fusion(stack)
            graphs = drafts.get(attempt.decision.is_chunked).graphs
            return graphs.forward, graphs.backward

        with ExitStack() as stack:
            if uses_inductor:
                backends.follow_memory_plan(stack)
            compiled = self.compile_with(partition_fn)
        if attempts and attempts[-1].peak is None:
            with self.sizes.assumed():
                attempts[-1].peak = attempts[-1].prediction.peak_bytes(reader.allocations)
        return compiled, attempts[-1] if attempts else None

    def _plan(self, drafts: Drafts, file: PlanFile, target: int, previous: Decision | None) -> _Attempt:
        entry = None if previous else file.read()
        decision, peak = (
            entry if entry and drafts.suit(entry.decision) else (self._decide(drafts, target, previous), None)
        )
        draft = drafts.get(decision.is_chunked)
        reason = floor.explain(draft, decision, drafts.obstacles) if decision.is_lowest else ""
        is_hopeless = decision.is_lowest and decision.room > _MODEL_ERROR * self.limit
        if is_hopeless and self.backend == "inductor" and not (previous or peak):
            raise self._refusal(int(_MODEL_ERROR * decision.room), reason)
        apply(draft.builder, decision, self.pairs, self.backend)
        return _Attempt(decision, Prediction(draft, decision), file, reason, drafts.seconds(), peak)

    def _decide(self, drafts: Drafts, target: int, previous: Decision | None) -> Decision:
        if target and (found := drafts.fastest(target)):
            return found
        if previous is None or self.backend != "inductor":
            return drafts.lowest()
        # Inductor may have fused a recomputation with a later kernel, whose tensors then come too early.
        should_fit = previous.is_lowest or previous.solution.peak_bytes <= self.limit
        is_worth_repeating = should_fit and not previous.is_unfused and drafts.suit(previous)
        return replace(previous if is_worth_repeating else drafts.lowest(), is_unfused=True)

    def _record(self, attempts: list[_Attempt], peak: int) -> Plan:
        last = attempts[-1].prediction
        planning = sum(attempt.planning_seconds for attempt in attempts)
        return Plan(self.limit, peak, last.seconds, last.added_seconds, planning, len(attempts), last.choices)

    def _refusal(self, lowest: int, reason: str) -> PeakError:
        unit, size = ("MiB", 2**20) if lowest >= 2**20 else ("KiB", 2**10)
        return PeakError(
            f"This step cannot be planned under {byte_size(self.limit)}. The lowest peak to ask for is "
            f'{byte_size(lowest)}: pass peak="{math.ceil(10 * lowest / size) / 10}{unit}".\n{reason}',
            lowest,
        )


def _report(plan: Plan | None) -> None:
    for listener in listeners:
        listener.on_plan(plan)
