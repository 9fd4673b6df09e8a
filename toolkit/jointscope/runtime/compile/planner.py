"""Compiles a frame under `peak=`: plans, finds the generated code's peak, and replans if that is too high."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from torch import fx

from jointscope.internals import backends, fusion
from jointscope.internals.listener import listeners
from jointscope.internals.partitions import Partitioner
from jointscope.internals.saved_hooks import Pair
from jointscope.model.plan import PeakError, Plan
from jointscope.model.text import byte_size
from jointscope.passes.partition.graphs import PartitionedGraphs
from jointscope.passes.plan import solver
from jointscope.passes.plan.apply import apply
from jointscope.passes.plan.collect import ProblemBuilder
from jointscope.passes.plan.prediction import Prediction
from jointscope.passes.plan.problem import Problem, Solution

_TRIES = 4  # before it takes the plan with the lowest peak
_MARGIN = 0.008  # the share of the limit by which each try aims lower than the last


class _Attempt(NamedTuple):
    """The plan of one compile. `is_lowest` means that the solver found none under the target."""

    problem: Problem
    solution: Solution | None
    is_lowest: bool
    prediction: Prediction
    planning_seconds: float


@dataclass(frozen=True)
class Planner:
    """`compile_with` compiles the frame with a given partitioner. A plan starts from `partition`'s."""

    compile_with: Callable[[Partitioner], Any]
    partition: Partitioner
    limit: int
    backend: str
    pairs: Sequence[Pair]

    def compile(self) -> tuple[Any, bool]:
        """Returns the compiled graph, and whether it has a backward and so needed a plan."""
        target = int((1 - _MARGIN) * self.limit)
        attempts = list[_Attempt]()
        peaks = list[int]()
        while True:
            lowest = attempts[-1] if attempts and attempts[-1].is_lowest else None
            compiled, attempt, peak = self._try(target, lowest)
            if attempt is None:
                return compiled, False
            attempts.append(attempt)
            peaks.append(peak)
            if peak <= self.limit:
                for listener in listeners:
                    listener.on_plan(self._record(attempts, peak))
                return compiled, True
            if lowest or (attempt.is_lowest and self.backend != "inductor"):
                return functools.partial(_raise_peak_error, self.limit, min(peaks)), True
            for listener in listeners:
                listener.on_plan(None)
            # With offloading, copies in flight use all memory up to the target, whatever the solution's peak.
            if attempt.solution and not attempt.solution.offloaded:
                target = attempt.solution.peak_bytes
            excess = peak - self.limit + int(len(attempts) * _MARGIN * self.limit)
            target = 0 if attempt.is_lowest or len(attempts) == _TRIES else max(0, target - excess)

    def _try(self, target: int, lowest: _Attempt | None) -> tuple[Any, _Attempt | None, int]:
        """Compiles once, and also returns the peak. `lowest` is a lowest-memory plan that still went over."""
        attempts: list[_Attempt] = []

        def partition_fn(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
            graphs = PartitionedGraphs(*self.partition(joint, inputs, **options), options["num_fwd_outputs"])
            attempts.append(self._plan(graphs, target, lowest))
            return graphs.forward, graphs.backward

        with ExitStack() as stack:
            code = backends.AllocationReader(stack).allocations if self.backend == "inductor" else {}
            # Inductor may have fused a recomputation with a later kernel, whose tensors then come too early.
            if lowest:
                fusion.disable_horizontal_fusion(stack)
            compiled = self.compile_with(partition_fn)
        if not attempts:
            return compiled, None, 0
        return compiled, attempts[-1], attempts[-1].prediction.peak_bytes(code)

    def _plan(self, graphs: PartitionedGraphs, target: int, lowest: _Attempt | None) -> _Attempt:
        start = time.perf_counter()
        builder = ProblemBuilder(graphs, self.backend, self.pairs)
        problem = builder.problem
        solution = None
        is_lowest = True
        if lowest and lowest.problem == problem:
            solution = lowest.solution
        elif problem.values:
            solution, is_lowest = solver.solve(problem, target, low_enough=self.limit / 2)
        if solution:
            room = solution.peak_bytes if is_lowest else target
            apply(graphs, builder, solution, room, self.pairs, self.backend)
        graphs.finish()
        prediction = Prediction(graphs, builder, solution)
        return _Attempt(problem, solution, is_lowest, prediction, time.perf_counter() - start)

    def _record(self, attempts: list[_Attempt], peak: int) -> Plan:
        last = attempts[-1].prediction
        planning = sum(attempt.planning_seconds for attempt in attempts)
        return Plan(self.limit, peak, last.seconds, last.added_seconds, planning, len(attempts), last.choices)


def _raise_peak_error(limit: int, lowest: int, *args: Any) -> NoReturn:
    """Stands in for the compiled graph, since Dynamo would wrap what a backend raises, or ignore it."""
    unit, size = ("MiB", 2**20) if lowest >= 2**20 else ("KiB", 2**10)
    raise PeakError(
        f"This step cannot be planned under {byte_size(limit)}. The lowest peak that a plan reached is "
        f'{byte_size(lowest)}: pass peak="{math.ceil(10 * lowest / size) / 10}{unit}", or up to 10% more '
        "if the next compile just misses that. To go lower, use a smaller batch, or allow compression with "
        "saved=js.hooks.fp8.",
        lowest,
    )
