"""One frame's records while the compiler is still adding to them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import fx

from jointscope.internals.kernel_timing import TimedLaunch
from jointscope.internals.listener import GeneratedCode, KernelAccess
from jointscope.model.frames import Frame
from jointscope.model.records import Function, Graph, Kernel, Node, Region, Saved
from jointscope.record import saved
from jointscope.record.functions import with_bodies_from
from jointscope.record.graphs import Copier
from jointscope.record.kernels import with_access, with_timing


@dataclass(eq=False)
class Lowering:
    """One pass through AOTAutograd. A frame has several if its backend splits it, as DDP does."""

    expressions: list[str | None]
    joint: Graph | None = None
    forward: Graph | None = None
    backward: Graph | None = None
    saved: tuple[Saved, ...] = ()
    recomputed: tuple[Saved, ...] = ()
    code: dict[bool, GeneratedCode] = field(default_factory=dict)  # by whether it is backward's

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
                )
                if is_handed_over:
                    node = replace(node, kind="saved", label=twin.label)
                elif in_backward and twin.phase == "forward" and node.kind == "op":
                    return replace(node, fate="recomputed")
            return replace(node, fate="saved") if node.name in kept else node

        self.forward = _mapped(first, lambda node: settle(node, False))
        self.backward = _mapped(second, lambda node: settle(node, True))
        fates = {node.name: node.fate for node in self.backward.nodes}
        self.joint = _mapped(self.joint, lambda node: replace(node, fate=fates.get(node.name)))
        self.saved = saved.saved_by_partition(forward, count, self.forward, self.backward)
        self.recomputed = saved.recomputed_by_partition(backward, self.backward)

    def likeness(self, code: GeneratedCode) -> tuple[bool, int]:
        """Greatest for the lowering whose graph `code` was generated from."""
        graph = self.backward if code.is_backward else self.forward
        names = {node.name for node in graph.nodes} if graph else set()
        return code.is_backward not in self.code, -len(names ^ code.kernels.keys())


@dataclass(eq=False)
class Draft:
    """Holds no tensors and no FX objects, so it can outlive its run and serve the next."""

    compile_id: str
    frame: Frame
    module_id: int | None
    shares_frame: bool = False  # with other modules, whose compiles torch counts as this one's
    backend: str = ""
    device: str = "cpu"
    copier: Copier | None = None
    dynamo: Graph | None = None
    functions: tuple[Function, ...] = ()
    lowerings: list[Lowering] = field(default_factory=list)
    access: dict[tuple[int, int], KernelAccess] = field(default_factory=dict)
    timed: list[TimedLaunch] = field(default_factory=list)

    @property
    def kernel_names(self) -> set[str]:
        bodies = [body for function in self.functions for body in (function.forward, function.backward)]
        graphs = [self.dynamo, *bodies, *(lowering.joint or lowering.forward for lowering in self.lowerings)]
        return {node.launch.name for graph in graphs if graph for node in graph.nodes if node.launch}

    def regions(self, calls: int, stream_labels: dict[str, str]) -> list[Region]:
        if self.dynamo is None:
            return []
        return [self._region(lowering, calls, stream_labels) for lowering in self.lowerings or [Lowering([])]]

    def _region(self, lowering: Lowering, calls: int, stream_labels: dict[str, str]) -> Region:
        assert self.dynamo
        forward_code, backward_code = lowering.code.get(False), lowering.code.get(True)
        in_forward = forward_code.kernels if forward_code else {}
        in_backward = backward_code.kernels if backward_code else {}
        in_joint = {
            name: in_forward.get(name, []) + in_backward.get(name, []) for name in in_forward | in_backward
        }
        in_dynamo: dict[str, list[str]] = defaultdict(list)
        for graph, kernels in ((lowering.forward, in_forward), (lowering.backward, in_backward)):
            for node in graph.nodes if graph else ():
                in_dynamo[node.origin or ""] += kernels.get(node.name, []) if node.computes else []

        def finished(graph: Graph, kernels: dict[str, list[str]]) -> Graph:
            def finish(node: Node) -> Node:
                names = tuple(dict.fromkeys(kernels.get(node.name, ()))) if node.computes else ()
                launch = node.launch and self._kernel(node.launch, lowering)
                return replace(
                    node, stream=stream_labels.get(node.stream or ""), kernels=names, launch=launch
                )

            return _mapped(graph, finish)

        joint = lowering.joint and finished(lowering.joint, in_joint)
        forward = lowering.forward and finished(lowering.forward, in_forward)
        functions = []
        for number, function in enumerate(
            self.functions if lowering in self.lowerings[:1] or not self.lowerings else ()
        ):
            first, second = (body and finished(body, {}) for body in (function.forward, function.backward))
            functions.append(
                with_bodies_from(replace(function, forward=first, backward=second), number, joint or forward)
            )
        kept = lowering.saved
        if forward and forward_code:
            kept = saved.with_inductors_copies(kept, forward, forward_code.computed_outputs)
        return Region(
            compile_id=self.compile_id,
            name=self.frame.name,
            source=self.frame.source,
            backend=self.backend,
            calls=calls,
            dynamo=finished(self.dynamo, in_dynamo),
            joint=joint,
            forward=forward,
            backward=lowering.backward and finished(lowering.backward, in_backward),
            forward_code=(forward_code and forward_code.text) or None,
            backward_code=(backward_code and backward_code.text) or None,
            functions=tuple(functions),
            saved=kept,
            recomputed=lowering.recomputed,
        )

    def _kernel(self, kernel: Kernel, lowering: Lowering) -> Kernel:
        assert self.copier
        key = self.copier.launch_keys[id(kernel)]
        access = self.access.get(key)
        if self.backend == "inductor":
            left = next(
                (code.copies_left[key] for code in lowering.code.values() if key in code.copies_left), None
            )
        else:
            left = kernel.tensors
        return with_timing(with_access(kernel, access, left), self.timed)


def _mapped(graph: Graph, change: Callable[[Node], Node]) -> Graph:
    return replace(graph, nodes=tuple(map(change, graph.nodes)))
