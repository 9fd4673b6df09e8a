"""Collects what the compiler reports about one Dynamo frame, and builds `Region` records from it.

A "lowering" is one AOTAutograd compile of the frame's graph.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from torch import fx

from jointscope.internals import allocations
from jointscope.internals.listener import KernelAccess
from jointscope.measure.triton_launches import Timings
from jointscope.model.cudagraphs import Skip
from jointscope.model.frames import Frame, RegionChain
from jointscope.model.hazards import BackwardAutocast, Redrawn
from jointscope.model.records import (
    CALLER,
    Command,
    Copy,
    Function,
    Graph,
    Kernel,
    Phase,
    Region,
    Schedule,
    Stage,
    piece_name,
)
from jointscope.model.text import call_numbers
from jointscope.record import saved
from jointscope.record.functions import with_bodies_from
from jointscope.record.graphs import GraphConverter
from jointscope.record.lowering import Lowering
from jointscope.record.region_chains import ChainedRegion


@dataclass(eq=False)
class FrameLog:
    """Holds no tensors or FX objects, so it can be kept for later runs that call the same compiled code."""

    compile_id: str
    frame: Frame
    module_id: int | None
    backend: str = ""
    device: str = "cpu"
    converter: GraphConverter | None = None
    dynamo: Graph | None = None
    functions: tuple[Function, ...] = ()
    lowerings: list[Lowering] = field(default_factory=list)
    access: dict[tuple[int, int], KernelAccess] = field(default_factory=dict)
    timings: Timings = field(default_factory=dict)
    schedule: Schedule | None = None
    chained: ChainedRegion | None = None  # until its graph is traced, the region before the break
    cudagraph_skips: dict[Skip, None] = field(default_factory=dict)
    # For each name of a module, a variable of the frame and the path from that. Other calls may have others.
    module_paths: dict[str, tuple[str, str]] = field(default_factory=dict)
    compile_seconds: float = 0.0
    is_replanned: bool = False  # memory= has dropped its code, to compile it with other plans
    hazards: tuple[Redrawn | BackwardAutocast, ...] = ()

    @property
    def kernel_names(self) -> set[str]:
        bodies = [body for function in self.functions for body in (function.forward, function.backward)]
        graphs = [self.dynamo, *bodies, *(lowering.joint or lowering.forward for lowering in self.lowerings)]
        return {node.launch.name for graph in graphs if graph for node in graph.nodes if node.launch}

    @property
    def activity(self) -> str:
        """What the compiler must be doing now, for the progress line."""
        last = self.lowerings[-1] if self.lowerings else None
        if self.dynamo is None:
            return "tracing your code"
        if last is None or last.forward is None:
            return "tracing backward" if last is None else "partitioning"
        if self.backend != "inductor" or len(last.code) > bool(last.backward):
            return "running the step"
        return f"generating kernels for {'backward' if last.code else 'forward'}"

    def add_final_graph(self, module: fx.GraphModule, phase: Phase) -> None:
        """Adds the allocations and stream commands of a graph that AOTAutograd hands to the backend."""
        lowering = self.lowerings[-1]
        lowering.allocations[phase] = allocations.of_graph(module.graph, self.device)
        # js.compile reports its commands later, once it has inserted the waits.
        is_scheduled_by_torch = self.schedule and not self.schedule.by_jointscope
        # Torch inserts no events for CPU tensors, so a CPU backward is not the one that a GPU would run.
        if is_scheduled_by_torch and (phase == "forward" or self.device != "cpu"):
            lowering.add_commands(module, phase, self.device)

    def regions(self, calls: int, stream_labels: dict[str, str]) -> list[Region]:
        if self.dynamo is None:
            return []
        labels = {CALLER: CALLER} | stream_labels
        return [self._region(lowering, calls, labels) for lowering in self.lowerings or [Lowering([])]]

    def _region(self, lowering: Lowering, calls: int, labels: dict[str, str]) -> Region:
        assert self.dynamo
        assert self.converter
        kernels = lowering.kernels()

        def finished(graph: Graph, stage: Stage | None = None) -> Graph:
            by_node = kernels[stage] if stage else {}
            nodes = (
                replace(
                    node,
                    stream=labels.get(node.stream or ""),
                    eager_stream=labels.get(node.eager_stream or ""),
                    kernels=tuple(dict.fromkeys(by_node.get(node.name, ()))) if node.computes else (),
                    kernel_lines=tuple(
                        lowering.kernel_lines.get((stage, node.name), ()) if node.computes else ()
                    ),
                    launch=node.launch and self._with_timing(self._with_access(node.launch, lowering)),
                )
                for node in graph.nodes
            )
            return replace(graph, nodes=tuple(nodes))

        joint = lowering.joint and finished(lowering.joint, "joint")
        forward = lowering.forward and finished(lowering.forward, "forward")
        is_first = lowering in self.lowerings[:1] or not self.lowerings
        bodies = (
            replace(
                call,
                forward=call.forward and finished(call.forward),
                backward=call.backward and finished(call.backward),
            )
            for call in (self.functions if is_first else ())
        )
        forward_code = lowering.code.get("forward")
        backward_code = lowering.code.get("backward")
        saved_tensors = lowering.saved
        if forward and forward_code:
            saved_tensors = saved.with_inductors_copies(saved_tensors, forward, forward_code.computed_outputs)
        return Region(
            compile_id=self.compile_id,
            name=self._name(lowering),
            source=self.frame.source,
            backend=self.backend,
            calls=calls,
            dynamo=finished(self.dynamo, "dynamo"),
            joint=joint,
            forward=forward,
            backward=lowering.backward and finished(lowering.backward, "backward"),
            forward_code=(forward_code and forward_code.text) or None,
            backward_code=(backward_code and backward_code.text) or None,
            functions=tuple(with_bodies_from(call, at, joint or forward) for at, call in enumerate(bodies)),
            saved=saved_tensors,
            recomputed=lowering.recomputed,
            schedule=self._schedule(lowering, labels),
            allocations=dict(lowering.allocations),
            plan=lowering.plan,
            module_classes=self.converter.module_classes(filter(None, (self.dynamo, joint or forward))),
        )

    def _name(self, lowering: Lowering) -> str:
        if self.is_replanned:
            return f"{self.frame.name} (earlier steps)"
        if lowering.plan and lowering.plan.calls and len(self.lowerings) > 1:
            return f"{self.frame.name} ({call_numbers(lowering.plan.calls)})"
        if self.frame.ddp_split and len(self.lowerings) > 1:
            return piece_name(self.frame.name, self.lowerings.index(lowering) + 1, len(self.lowerings))
        return self.frame.name

    def _schedule(self, lowering: Lowering, labels: dict[str, str]) -> Schedule | None:
        compiled = _labelled(itertools.chain(*lowering.commands.values()), labels)
        if self.schedule is None or not (self.schedule.written or compiled):
            return None
        return replace(self.schedule, written=_labelled(self.schedule.written, labels), compiled=compiled)

    def _with_access(self, kernel: Kernel, lowering: Lowering) -> Kernel:
        """Adds which arguments the kernel reads and writes, and which of those the compiler copies."""
        assert self.converter
        key = self.converter.launch_keys[id(kernel)]
        access = self.access.get(key)
        if access is None:
            return kernel
        copied: Sequence[str] | None = kernel.tensors
        if self.backend == "inductor":  # only Inductor removes copies again
            codes = (code for code in lowering.code.values() if key in code.copies_left)
            copied = next((code.copies_left[key] for code in codes), None)
        written = tuple(name for name in kernel.tensors if name in access.written)
        read = None if access.read is None else tuple(name for name in kernel.tensors if name in access.read)
        copies = tuple(Copy(name, None if copied is None else name not in copied) for name in written)
        return replace(
            kernel, written=written, read=read, analysis_failed=access.analysis_failed, copies=copies
        )

    def _with_timing(self, kernel: Kernel) -> Kernel:
        # A dynamic size is a string here, and so matches a launch with any value for it.
        static = {name: value for name, value in kernel.constants.items() if isinstance(value, int | float)}
        for constants, binary in self.timings.get(kernel.name, ()):
            if all(constants.get(name, value) == value for name, value in static.items()):
                settings = {f"{name}={value}" for name, value in constants.items()}
                config = next((each for each in kernel.configs if set(each.split(", ")) <= settings), None)
                return replace(kernel, binary=replace(binary, config=config))
        return kernel


def _labelled(commands: Iterable[Command], labels: dict[str, str]) -> tuple[Command, ...]:
    return tuple(replace(command, stream=labels.get(command.stream or "")) for command in commands)


def region_chains(logs: list[FrameLog], labels: dict[str, str]) -> tuple[RegionChain, ...]:
    """For each region with streams, the longest chain that it is in, if that crosses a graph break."""
    found = (log.chained.chain() for log in logs if log.chained and log.dynamo)
    longest = {each.parts[0][0]: each for each in sorted(found, key=lambda each: len(each.parts))}
    return tuple(
        replace(each, parts=tuple((name, _labelled(commands, labels)) for name, commands in each.parts))
        for each in longest.values()
        if len(each.parts) > 1
    )


def stream_labels(logs: list[FrameLog]) -> dict[str, str]:
    """A unique display name for each stream's key."""
    labels: dict[str, str] = {}
    for log in logs:
        for key, name in log.converter.stream_names.items() if log.converter else ():
            if key not in labels:
                number = len(labels) + 1
                label = name or f"stream {number}"
                labels[key] = f"{label} ({number})" if label in labels.values() else label
    return labels
