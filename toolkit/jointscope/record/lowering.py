"""Holds the records of one AOTAutograd compile: its joint, forward and backward graphs, and their code."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import fx

from jointscope.fx.commands import CommandBuilder
from jointscope.internals.listener import GeneratedCode
from jointscope.model.memory import Allocations
from jointscope.model.plan import Plan
from jointscope.model.records import STAGES, Command, Graph, Node, Phase, Saved, Stage
from jointscope.record import saved
from jointscope.record.graphs import GraphConverter

_COPIED_FROM_JOINT = ("module", "source", "origin", "partner", "functions", "eager_stream")


@dataclass(eq=False)
class Lowering:
    """A Dynamo frame has one, or several if its backend splits the graph, as DDP does."""

    expressions: list[str | None]  # Dynamo's source of each input, such as `L['x']`
    joint: Graph | None = None
    forward: Graph | None = None
    backward: Graph | None = None
    saved: tuple[Saved, ...] = ()
    recomputed: tuple[Saved, ...] = ()
    code: dict[Phase, GeneratedCode] = field(default_factory=dict)
    # For a graph and a node's name, the lines of that graph's code that launch the node's kernels.
    kernel_lines: dict[tuple[Stage | None, str], list[int]] = field(default_factory=dict)
    commands: dict[Phase, list[Command]] = field(default_factory=dict)
    allocations: dict[Phase, Allocations] = field(default_factory=dict)
    aot_id: int | None = None
    plan: Plan | None = None
    in_pieces: bool = False  # js.compile split the graphs by stream, and Inductor compiles each piece
    _command_builder: CommandBuilder | None = None

    def partition(
        self, converter: GraphConverter, forward: fx.GraphModule, backward: fx.GraphModule, saved_count: int
    ) -> None:
        """Adds the partitioner's graphs. The last `saved_count` outputs of `forward` are saved tensors."""
        assert self.joint
        joint = saved.by_name(self.joint)
        forward_record = converter.aot("forward graph", forward, self.expressions, "forward")
        backward_record = converter.aot("backward graph", backward, self.expressions, "backward")
        computed = saved.by_name(forward_record)
        saved_names = {
            node.name for node in backward_record.nodes if node.op == "placeholder" and node.name in computed
        }

        def annotate(node: Node, in_backward: bool) -> Node:
            """Copies provenance from the joint graph's node, and marks it as saved or recomputed."""
            is_saved_input = in_backward and node.name in saved_names
            match = joint.get(node.name) or (computed[node.name] if is_saved_input else None)
            if match and (match.op == node.op or is_saved_input):
                node = replace(node, **{name: getattr(match, name) for name in _COPIED_FROM_JOINT})
                if is_saved_input:
                    node = replace(node, kind="saved", label=match.label, stream_rule=None, eager_stream=None)
                elif in_backward and match.phase == "forward" and node.kind == "op":
                    return replace(node, fate="recomputed")
            elif node.hook and (packed := joint.get(node.hook.tensor)):
                node = replace(node, module=packed.module, source=packed.source, origin=packed.origin)
            return replace(node, fate="saved") if node.name in saved_names else node

        self.forward = map_nodes(forward_record, lambda node: annotate(node, False))
        self.backward = map_nodes(backward_record, lambda node: annotate(node, True))
        fates = {node.name: node.fate for node in self.backward.nodes}
        fates |= {node.hook.tensor: "saved" for node in forward_record.nodes if node.hook}
        self.joint = map_nodes(self.joint, lambda node: replace(node, fate=fates.get(node.name)))
        self.saved = saved.saved_by_partition(forward, saved_count, self.forward, self.backward, self.joint)
        self.recomputed = saved.recomputed_by_partition(backward, self.backward, self.joint)

    def apply_plan(self, plan: Plan) -> None:
        """Replaces the reasons for saving and recomputing with those of js.compile's memory plan."""

        def explained(tensors: tuple[Saved, ...], recomputed: bool) -> tuple[Saved, ...]:
            choices = (each for each in plan.choices if (each.action == "recompute") == recomputed)
            reasons = {name: each.reason for each in choices for name in each.nodes}
            return tuple(
                replace(each, reason=reasons.get(each.packs or each.node, each.reason)) for each in tensors
            )

        self.plan = plan
        self.saved = explained(self.saved, False)
        self.recomputed = explained(self.recomputed, True)

    def match_score(self, code: GeneratedCode) -> tuple[bool, int]:
        """Greatest for the lowering whose graph `code` was generated from."""
        graph = getattr(self, phase_of(code))
        names = {node.name for node in graph.nodes} if graph else set()
        return phase_of(code) not in self.code, -len(names ^ code.kernels.keys())

    def add_code(self, code: GeneratedCode) -> None:
        phase = phase_of(code)
        earlier = self.code.get(phase)
        lines = [each for file in code.lines.values() for each in file.items()]
        if earlier and self.in_pieces:
            offset = earlier.text.count("\n") + 2
            appended = {name: earlier.kernels.get(name, []) + each for name, each in code.kernels.items()}
            code = replace(
                code,
                text=f"{earlier.text}\n\n{code.text}",
                kernels=earlier.kernels | appended,
                computed_outputs=earlier.computed_outputs | code.computed_outputs,
                lines=earlier.lines | code.lines,
                copies_left=earlier.copies_left | code.copies_left,
            )
        else:
            offset = 0
            self.kernel_lines = {key: each for key, each in self.kernel_lines.items() if key[0] != phase}
        self.code[phase] = code
        for number, line in lines:
            for name in line.nodes if line.kernel else ():
                self.kernel_lines.setdefault((phase, name), []).append(offset + number)

    def kernels(self) -> dict[Stage, dict[str, list[str]]]:
        """Inductor's kernels for each node, by stage."""
        found: dict[Stage, dict[str, list[str]]] = {stage: defaultdict(list) for stage in STAGES}
        for stage, code in sorted(self.code.items(), reverse=True):  # forward first
            graph = getattr(self, stage)
            for node in graph.nodes if graph else ():
                kernels = code.kernels.get(node.name, []) if node.computes else []
                found[stage][node.name] += kernels
                found["joint"][node.name] += kernels
                found["dynamo"][node.origin or ""] += kernels
        return found

    @functools.cached_property
    def input_names(self) -> dict[str, str | None]:
        """The user's name for each input of forward or backward. A parameter's view has the parameter's."""
        nodes = (node for graph in (self.backward, self.forward) if graph for node in graph.nodes)
        names = {
            node.name: "the incoming gradient" if node.kind == "tangent" else node.label or node.origin
            for node in nodes
        }
        return names | {each.node: each.name for each in self.saved if each.kind != "activation"}

    def reorder(self, converter: GraphConverter, module: fx.GraphModule, phase: Phase) -> None:
        """Updates a graph with the node order, streams and waits that js.compile gave it."""
        graph: Graph = getattr(self, phase)
        known = saved.by_name(graph)
        final = converter.aot(graph.title, module, self.expressions, phase)
        nodes = tuple(
            replace(
                known.get(node.name, node), inputs=node.inputs, stream=node.stream, waits_for=node.waits_for
            )
            for node in final.nodes
        )
        setattr(self, phase, replace(graph, nodes=nodes, code=final.code))
        self.in_pieces = True

    def add_commands(self, module: fx.GraphModule, phase: Phase, device: str) -> None:
        graph: Graph = getattr(self, phase)
        nodes = saved.by_name(graph)
        self._command_builder = self._command_builder or CommandBuilder(with_host=device == "cpu")
        visible = {output.node for output in graph.outputs} if phase == "forward" and self.joint else None
        self.commands[phase] = self._command_builder.as_compiled(
            module, phase, visible, lambda node: nodes[node.name].source
        )


def phase_of(code: GeneratedCode) -> Phase:
    return "backward" if code.is_backward else "forward"


def map_nodes(graph: Graph, change: Callable[[Node], Node]) -> Graph:
    return replace(graph, nodes=tuple(map(change, graph.nodes)))
