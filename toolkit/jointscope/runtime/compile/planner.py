"""Compiles a frame under a peak: plans, reads the peak out of the code, and plans again if that is over."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import fx

from jointscope.analysis.timeline import laid_out
from jointscope.fx.sources import line_of
from jointscope.internals import allocations, backends, effects, fusion, fx_meta
from jointscope.internals.backends import Announce
from jointscope.internals.saved_hooks import Pair
from jointscope.measure.benchmarks import Device
from jointscope.model.memory import Allocations
from jointscope.model.plan import PeakError, Plan
from jointscope.model.records import Node, Phase
from jointscope.model.text import byte_size
from jointscope.passes.hooks import inlining
from jointscope.passes.partition.graphs import Halves
from jointscope.passes.plan import reasons, solver
from jointscope.passes.plan.apply import rewrite
from jointscope.passes.plan.collect import Reading
from jointscope.passes.plan.hoisting import hoist
from jointscope.passes.plan.kernels import Kernels
from jointscope.passes.plan.problem import Problem, Solution
from jointscope.record.lowering import allocations_of

_TRIES = 4  # before the plan with the lowest peak
_EXTRA = 0.008  # of the limit, by which each try aims lower still


class Planner:
    def __init__(self, limit: int, backend: str, pairs: Sequence[Pair]) -> None:
        self._limit, self._backend, self._pairs = limit, backend, pairs
        self._aim = int((1 - _EXTRA) * limit)
        self._seconds = 0.0
        self._attempt: _Attempt | None = None
        self._lowest: tuple[Problem, Solution | None] | None = None

    def compile(self, compile_once: Callable[[], Any]) -> Any:
        """`compile_once` must partition with `cut`."""
        peaks: list[int] = []
        fuses_less = False
        for compiles in range(1, _TRIES + 3):
            self._attempt = None
            with ExitStack() as stack:
                ledgers = backends.compile_both_and_read(stack, self._backend)
                if fuses_less:
                    stack.enter_context(fusion.only_vertical())
                compiled = compile_once()
            if (attempt := self._attempt) is None:  # there is no backward
                return compiled
            peaks.append(peak := attempt.peak_bytes(ledgers))
            if peak <= self._limit:
                Announce.planned(attempt.plan(self._limit, peak, self._seconds, compiles))
                return compiled
            if fuses_less or (attempt.is_lowest and self._backend != "inductor"):
                return functools.partial(_refuse, self._limit, min(peaks))
            Announce.starting_over()
            # Inductor may have fused a recomputation with a later stage, whose tensors then come too early.
            fuses_less = attempt.is_lowest
            excess = peak - self._limit + int(compiles * _EXTRA * self._limit)
            self._aim = 0 if fuses_less or compiles == _TRIES else max(0, attempt.expected - excess)
        raise AssertionError("the last try is the lowest")

    @property
    def has_planned(self) -> bool:
        return self._attempt is not None

    def cut(self, partition: Callable[..., Any], joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        """Starts from what `partition` saves."""
        forward, backward = partition(joint, inputs, **options)
        halves = Halves(forward, backward, options["num_fwd_outputs"])
        start, aim = time.perf_counter(), self._aim
        tensors = fx_meta.tensors_in([fx_meta.value_of(node) for node in halves.forward.graph.nodes])
        device = Device(next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu")))
        views = halves.by_storage()
        if unsized := next(filter(fx_meta.has_size_from_data, halves.forward.graph.nodes), None):
            warnings.warn(
                f"A size{line_of(unsized)} depends on the values in a tensor. peak= counts such tensors "
                "as empty, so the step can go over it. Pad or mask to a fixed size instead.",
                stacklevel=1,
            )

        def packed_size(tensor: fx.Node) -> int | None:
            if (
                not self._pairs
                or tensor not in views
                or inlining.spares(self._pairs, tensor, map(halves.crossing.get, views[tensor]))
            ):
                return None
            return inlining.packed_size(tensor, self._pairs, self._backend)

        fuses = self._backend == "inductor"
        hoist(Kernels(halves.backward, device, fuses))
        reading = Reading(halves, device, fuses, packed_size)
        solution, is_lowest = None, True
        if reading.ops:
            solution = solver.fastest(reading.problem, aim) if aim else None
            is_lowest = solution is None
            solution = solution or self._lowest_for(reading.problem)
        if solution:
            aim = solution.peak_bytes if is_lowest else aim
            rewrite(halves, reading, solution, aim, self._pairs, self._backend)
        halves.finish()
        self._attempt = _Attempt(halves, reading, solution, aim, is_lowest, str(device.which))
        self._seconds += time.perf_counter() - start
        return halves.forward, halves.backward

    def _lowest_for(self, problem: Problem) -> Solution | None:
        if self._lowest is None or self._lowest[0] != problem:
            self._lowest = problem, solver.lowest(problem, self._limit / 2)
        return self._lowest[1]


def _refuse(limit: int, lowest: int, *args: Any) -> NoReturn:
    """It stands for the compiled graph, since Dynamo would wrap what a backend raises, or ignore it."""
    unit, size = ("MiB", 2**20) if lowest >= 2**20 else ("KiB", 2**10)
    raise PeakError(
        f"This step cannot be planned under {byte_size(limit)}. The lowest peak that a plan reached is "
        f'{byte_size(lowest)}: pass peak="{math.ceil(10 * lowest / size) / 10}{unit}", or up to 10% more '
        "if the next compile just misses that. To go lower, use a smaller batch, or allow compression with "
        "saved=js.hooks.fp8.",
        lowest,
    )


class _Attempt:
    """Takes what it needs of the graphs at once, since Inductor goes on to change them."""

    def __init__(
        self,
        halves: Halves,
        reading: Reading,
        solution: Solution | None,
        aim: int,
        is_lowest: bool,
        device: str,
    ) -> None:
        self.is_lowest, self._device = is_lowest, device
        # Copies take up what room there is.
        self.expected = aim if solution is None or solution.offloaded else solution.peak_bytes
        saved = {node.name for node in halves.crossing}
        self._choices = tuple(reasons.choices(reading, solution, saved)) if solution else ()
        problem, self._added = reading.problem, solution.added_seconds if solution else 0.0
        self._seconds = sum(problem.forward_seconds) + sum(stage.seconds for stage in problem.stages)
        graphs: dict[Phase, fx.Graph] = {"forward": halves.forward.graph, "backward": halves.backward.graph}
        self._unfused = {phase: allocations.of_graph(graph, device) for phase, graph in graphs.items()}
        self._outputs = {node.name for node in halves.outputs if isinstance(node, fx.Node)}
        tangents = filter(fx_meta.is_tangent, graphs["backward"].nodes)
        self._tangents = {
            node.name: Node(node.name, "", "tangent", nbytes=reading.forward.nbytes(node))
            for node in tangents
        }
        self._workspaces = {
            tensor.name: kernels.cost({op}, ())[1]
            for kernels, graph in zip((reading.forward, reading.backward), graphs.values(), strict=True)
            for op in filter(effects.is_heavy, graph.nodes)
            for tensor in (op, *kernels.results(op))
        }

    def peak_bytes(self, ledgers: dict[Phase, Callable[[str], allocations.Ledger | None]]) -> int:
        """Of the timeline, with each op's workspace."""
        found: list[Allocations] = [
            allocations_of((phase in ledgers and ledgers[phase](self._device)) or unfused)
            for phase, unfused in self._unfused.items()
        ]
        timeline = laid_out(found[0], found[1], {}, self._tangents, self._outputs)
        return max(
            (
                timeline.totals[each.start] + self._workspaces.get(each.node.name, 0)
                for each in timeline.blocks
            ),
            default=0,
        )

    def plan(self, limit: int, peak: int, planning_seconds: float, compiles: int) -> Plan:
        return Plan(
            limit, peak, self._seconds + self._added, self._added, planning_seconds, compiles, self._choices
        )
