"""The records of one pass through AOTAutograd and the backend below it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import fx

from jointscope.fx.commands import Commands
from jointscope.internals.listener import GeneratedCode
from jointscope.model.memory import Allocations
from jointscope.model.plan import Plan
from jointscope.model.records import STAGES, Command, Graph, Node, Phase, Saved, Stage
from jointscope.record import saved
from jointscope.record.graphs import Copier


@dataclass(eq=False)
class Lowering:
    """A frame has several if its backend splits it, as DDP does."""

    expressions: list[str | None]
    joint: Graph | None = None
    forward: Graph | None = None
    backward: Graph | None = None
    saved: tuple[Saved, ...] = ()
    recomputed: tuple[Saved, ...] = ()
    code: dict[bool, GeneratedCode] = field(default_factory=dict)  # by whether it is backward's
    commands: dict[Phase, list[Command]] = field(default_factory=dict)
    allocations: dict[Phase, Allocations] = field(default_factory=dict)
    number: int | None = None  # AOTAutograd's
    plan: Plan | None = None
    in_pieces: bool = False
    _names: dict[str, str | None] | None = None
    _numbering: Commands | None = None

    def partition(
        self, copier: Copier, forward: fx.GraphModule, backward: fx.GraphModule, count: int
    ) -> None:
        assert self.joint
        joint = saved.by_name(self.joint)
        first = copier.aot("forward graph", forward, self.expressions, "forward")
        second = copier.aot("backward graph", backward, self.expressions, "backward")
        computed = saved.by_name(first)
        kept = {node.name for node in second.nodes if node.op == "placeholder" and node.name in computed}

        def settle(node: Node, in_backward: bool) -> Node:
            is_handed_over = in_backward and node.name in kept
            twin = joint.get(node.name) or (computed[node.name] if is_handed_over else None)
            if twin and (twin.op == node.op or is_handed_over):
                node = replace(
                    node,
                    module=twin.module,
                    source=twin.source,
                    origin=twin.origin,
                    partner=twin.partner,
                    functions=twin.functions,
                    eager_stream=twin.eager_stream,
                )
                if is_handed_over:
                    node = replace(node, kind="saved", label=twin.label, stream_rule=None, eager_stream=None)
                elif in_backward and twin.phase == "forward" and node.kind == "op":
                    return replace(node, fate="recomputed")
            elif node.hook and (packed := joint.get(node.hook.tensor)):
                node = replace(node, module=packed.module, source=packed.source, origin=packed.origin)
            return replace(node, fate="saved") if node.name in kept else node

        self.forward = mapped(first, lambda node: settle(node, False))
        self.backward = mapped(second, lambda node: settle(node, True))
        fates = {node.name: node.fate for node in self.backward.nodes}
        fates |= {node.hook.tensor: "saved" for node in first.nodes if node.hook}
        self.joint = mapped(self.joint, lambda node: replace(node, fate=fates.get(node.name)))
        self.saved = saved.saved_by_partition(forward, count, self.forward, self.backward, self.joint)
        self.recomputed = saved.recomputed_by_partition(backward, self.backward, self.joint)

    def follow(self, plan: Plan) -> None:
        """The plan's reasons take the place of the partitioner's."""

        def explained(tensors: tuple[Saved, ...], recomputed: bool) -> tuple[Saved, ...]:
            choices = (each for each in plan.choices if (each.action == "recompute") == recomputed)
            reasons = {name: each.reason for each in choices for name in each.nodes}
            return tuple(
                replace(each, reason=reasons.get(each.packs or each.node, each.reason)) for each in tensors
            )

        self.plan, self.saved, self.recomputed = (
            plan,
            explained(self.saved, False),
            explained(self.recomputed, True),
        )

    def likeness(self, code: GeneratedCode) -> tuple[bool, int]:
        """Greatest for the lowering whose graph `code` was generated from."""
        graph = self.backward if code.is_backward else self.forward
        names = {node.name for node in graph.nodes} if graph else set()
        return code.is_backward not in self.code, -len(names ^ code.kernels.keys())

    def add_code(self, code: GeneratedCode) -> None:
        earlier = self.code.get(code.is_backward)
        if earlier and self.in_pieces:
            code = GeneratedCode(
                code.is_backward,
                f"{earlier.text}\n\n{code.text}",
                {
                    name: earlier.kernels.get(name, []) + code.kernels.get(name, [])
                    for name in earlier.kernels | code.kernels
                },
                earlier.computed_outputs | code.computed_outputs,
                earlier.copies_left | code.copies_left,
            )
        self.code[code.is_backward] = code

    def kernels(self) -> dict[Stage, dict[str, list[str]]]:
        """Inductor's kernels for each node, by stage."""
        found: dict[Stage, dict[str, list[str]]] = {stage: defaultdict(list) for stage in STAGES}
        for is_backward, code in sorted(self.code.items()):
            stage: Phase = "backward" if is_backward else "forward"
            graph = getattr(self, stage)
            for node in graph.nodes if graph else ():
                kernels = code.kernels.get(node.name, []) if node.computes else []
                found[stage][node.name] += kernels
                found["joint"][node.name] += kernels
                found["dynamo"][node.origin or ""] += kernels
        return found

    def users_name(self, placeholder: str) -> str | None:
        """For an input of forward or backward. A saved view of a parameter goes by the parameter's."""
        if self._names is None:
            nodes = saved.by_name(self.backward) if self.backward else {}
            nodes |= saved.by_name(self.forward) if self.forward else {}
            self._names = {
                name: "the incoming gradient" if node.kind == "tangent" else node.label or node.origin
                for name, node in nodes.items()
            }
            self._names |= {each.node: each.name for each in self.saved if each.kind != "activation"}
        return self._names.get(placeholder)

    def reorder(self, copier: Copier, module: fx.GraphModule, phase: Phase) -> None:
        """Takes over the order, streams and waits that js.compile gave a graph."""
        graph: Graph = getattr(self, phase)
        known = saved.by_name(graph)
        final = copier.aot(graph.title, module, self.expressions, phase)
        nodes = tuple(
            replace(
                known.get(node.name, node), inputs=node.inputs, stream=node.stream, waits_for=node.waits_for
            )
            for node in final.nodes
        )
        setattr(self, phase, replace(graph, nodes=nodes, code=final.code))
        self.in_pieces = True

    def schedule(self, module: fx.GraphModule, phase: Phase, device: str) -> None:
        graph: Graph = getattr(self, phase)
        nodes = saved.by_name(graph)
        self._numbering = self._numbering or Commands(with_host=device == "cpu")
        visible = {output.node for output in graph.outputs} if phase == "forward" and self.joint else None
        self.commands[phase] = self._numbering.as_compiled(
            module, phase, visible, lambda node: nodes[node.name].source
        )


def mapped(graph: Graph, change: Callable[[Node], Node]) -> Graph:
    return replace(graph, nodes=tuple(map(change, graph.nodes)))
