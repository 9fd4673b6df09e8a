"""Predicts the step time and the peak memory of graphs that a memory plan has rewritten."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import fx

from jointscope.analysis.timeline import build_timeline
from jointscope.internals import allocations, effects, fx_meta
from jointscope.model.memory import Allocations
from jointscope.model.records import Node, Phase
from jointscope.passes.plan import reasons
from jointscope.passes.plan.drafts import Draft
from jointscope.passes.plan.problem import Decision, Usage


class Prediction:
    """Copies what it needs from the graphs at once, since Inductor goes on to change them."""

    def __init__(self, draft: Draft, decision: Decision) -> None:
        graphs, builder, solution = draft.graphs, draft.builder, decision.solution
        saved = {node.name for node in graphs.saved_to_placeholder}
        self.choices = tuple(reasons.choices(builder, solution, saved))
        self.added_seconds = solution.added_seconds
        self.seconds = decision.seconds
        self._pinned = solution.usage.pinned
        forward = graphs.forward.graph
        backward = graphs.backward.graph
        self._device = str(fx_meta.device_of(forward))
        phases: dict[Phase, fx.Graph] = {"forward": forward, "backward": backward}
        self._unfused = {phase: allocations.of_graph(graph, self._device) for phase, graph in phases.items()}
        outputs = [node for node in graphs.outputs if isinstance(node, fx.Node)]
        self._outputs = {node.name for node in outputs}
        dropped = draft.droppable if decision.drops_outputs else ()
        self._dropped = {node.name for node in outputs if effects.base_of(node) in dropped}
        self._tangents = {
            node.name: Node(node.name, "", "tangent", nbytes=builder.forward.nbytes(node))
            for node in filter(fx_meta.is_tangent, backward.nodes)
        }
        self._workspaces = {
            tensor.name: kernels.cost({op}, ()).workspace
            for kernels, graph in ((builder.forward, forward), (builder.backward, backward))
            for op in filter(kernels.is_benchmarked, graph.nodes)
            for tensor in (op, *kernels.results(op))
        }

    def usage(self, code: Mapping[Phase, Callable[[str], Allocations | None]]) -> Usage:
        """Includes workspaces. `code` reads Inductor's allocations; without it, each op allocates anew."""
        forward, backward = (
            (phase in code and code[phase](self._device)) or unfused
            for phase, unfused in self._unfused.items()
        )
        blocks = (
            replace(each, returned_as=()) if self._dropped.issuperset(each.returned_as) else each
            for each in forward.blocks
        )
        forward = replace(forward, blocks=tuple(blocks))
        timeline = build_timeline(forward, backward, {}, self._tangents, self._outputs)
        levels = [timeline.totals[at.start] + self._workspaces.get(at.node.name, 0) for at in timeline.blocks]
        held = sum(each.nbytes for each in forward.blocks if each.returned_as)
        end = timeline.backward_starts
        return Usage(max(levels[:end], default=0), held, max(levels[end:], default=held), self._pinned)
