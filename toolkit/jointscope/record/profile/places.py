"""Gives each event of a trace its place: the phase, region, nodes, module and line that it works for."""

import copy
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jointscope.fx.sources import is_users, source_at
from jointscope.internals import trace
from jointscope.internals.patches import calls
from jointscope.internals.trace import Event, Kernel, Line
from jointscope.measure import work
from jointscope.model.profile import StepPhase
from jointscope.model.source import Source
from jointscope.record.frame_log import FrameLog
from jointscope.record.profile import operators, replays
from jointscope.record.profile.census import Census
from jointscope.record.profile.graph_lines import GraphLine, GraphLines

_OPTIMIZER = re.compile(r"torch[/\\]optim[/\\]")
_CHECKPOINT = re.compile(r"torch[/\\]utils[/\\]checkpoint\.py")
_TRITON = re.compile(r"[/\\]triton[/\\](runtime|backends|compiler)[/\\]")
_FSDP = re.compile(r"torch[/\\]distributed[/\\]fsdp[/\\]")


class GraphCall(NamedTuple):
    """The payload of a mark. `modules` has the id of each module that the calling frame can see."""

    log: FrameLog | None
    modules: dict[str, int]


@dataclass(slots=True)
class Place:
    phase: StepPhase = "other"
    module: str | None = None
    source: Source | None = None
    recomputed: bool = False
    call: GraphCall | None = None
    line: GraphLine | None = None
    op: Event | None = None  # the outermost one
    work: Event | None = None  # the op whose arguments tell the FLOPs and bytes
    collective: Event | None = None
    activity: str = ""  # what the user's innermost line called
    backward: Event | None = None  # the innermost autograd node
    depth: int = 0  # how many backward calls are running
    in_fsdp: bool = False

    def but(self, **changes: Any) -> "Place":
        changed = copy.copy(self)
        for name, value in changes.items():
            setattr(changed, name, value)
        return changed

    @property
    def region(self) -> str | None:
        log = self.line.log if self.line else self.call and self.call.log
        return log.compile_id if log else None

    @property
    def op_name(self) -> str:
        if self.line and self.line.nodes:
            return ".".join(self.line.nodes[0].op.split(".")[:2])
        return self.op.name.replace("::", ".") if self.op else ""


class Places:
    """`of` has the events of the step itself. `kernels` also has those that a CUDA graph replayed."""

    def __init__(
        self,
        events: list[Event],
        lines: GraphLines,
        census: Census,
        names: Mapping[int, str],
        recordings: Mapping[object, list[Event]],
    ) -> None:
        self.of: dict[Event, Place] = {}
        self.replayed: list[tuple[Event, Place]] = []
        self.kernels: list[tuple[Kernel, Event, Place]] = []  # each with its launch
        self.replays = 0
        self.opaque_replays = 0
        self._lines = lines
        self._census = census
        self._names = names
        self._recordings = recordings
        self._forward: dict[tuple[int, int], Event] = {}
        self._latest: dict[Event, Place] = {}  # a recording's events are visited once for each replay
        self._made: dict[int | None, Place] = {}
        self._source = functools.cache(lambda line: source_at(*line) if _is_users(line) else None)
        self._graph_calls = _graph_calls(events)
        replay = None
        for event, place in self._walk(events, Place()):
            self.of[event] = place
            if event.kind == "mark" and isinstance(event.value, replays.Replay):
                replay = event.value
            elif event.kind == "driver" and "GraphLaunch" in event.name:
                self._add_replay(event, place, self._recordings.get(replay and replay.graph, []))
                replay = None
            else:
                self.kernels += ((kernel, event, place) for kernel in event.kernels)

    def _add_replay(self, launch: Event, place: Place, recording: list[Event]) -> None:
        """Walks the capture's events as if they happened now, so that they go to this call's layer."""
        self._graph_calls |= _graph_calls(recording)
        visited = list(self._walk(recording, place))
        captured = [(event, at) for event, at in visited if replays.is_captured(event)]
        names = [at.line.kernel if at.line else "" for _, at in captured]
        self.replays += 1
        self.replayed += visited
        if replays.fit(names, launch.kernels):
            self.kernels += (
                (each, launch, at) for each, (_, at) in zip(launch.kernels, captured, strict=True)
            )
        else:
            self.opaque_replays += bool(launch.kernels)
            self.kernels += ((each, launch, place) for each in launch.kernels)

    def _walk(self, events: list[Event], start: Place) -> Iterator[tuple[Event, Place]]:
        todo = [(event, event.caller, start) for event in reversed(events)]
        while todo:
            event, line, place = todo.pop()
            place = self._enter(event, self._called_from(line, event, place) if line else place)
            self._latest[event] = place
            yield event, place
            if event.children:
                todo += reversed([(child, at, place) for child, at in operators.with_lines(event)])

    def _called_from(self, line: Line, event: Event, place: Place) -> Place:
        if found := self._lines.find(line, place.call and place.call.log):
            if not found.nodes:
                return place.but(line=found)
            node = found.nodes[0]
            return place.but(
                line=found,
                phase="forward" if place.phase == "other" else place.phase,
                module=self._renamed(node.module, place.call) or place.module,
                source=node.source or place.source,
                recomputed=place.recomputed
                or (node.fate == "recomputed" and found.graph.stage == "backward"),
            )
        # Inside a graph, the user's code is that of a custom op, and the node already has its line.
        if not place.line and (source := self._source(line)):
            return place.but(source=source, activity=_callee(event))
        return place

    def _enter(self, event: Event, place: Place) -> Place:
        if event.kind == "backward":
            return self._enter_backward(event, place)
        if event.kind == "module" and not place.call and event.value in self._names:
            # An optimizer may call the model, through a closure.
            phase = "backward" if place.depth else "forward"
            return place.but(module=self._names[event.value], phase=phase)
        if event.kind == "call":
            return self._enter_call(event, place)
        if event.kind == "memory":
            self._made[event.value.pointer] = place
        elif event.kind in ("op", "range"):
            return self._enter_op(event, place)
        return place

    def _enter_call(self, event: Event, place: Place) -> Place:
        if call := self._graph_calls.get(event):
            trains = not place.depth and call.log and any(each.joint for each in call.log.lowerings)
            return place.but(
                call=call, line=None, phase="forward" if trains or place.phase == "other" else place.phase
            )
        if _OPTIMIZER.search(event.file) and place.phase != "optimizer":
            return place.but(phase="optimizer")
        if _FSDP.search(event.file) and not place.in_fsdp and event.name == "alloc_storage":
            return place.but(in_fsdp=True)
        if place.phase == "backward" and _CHECKPOINT.search(event.file) and not place.recomputed:
            return place.but(recomputed=True, call=None, line=None, op=None, work=None)
        return place

    def _enter_op(self, event: Event, place: Place) -> Place:
        if event.name.startswith("Optimizer."):
            place = place.but(phase="optimizer")
        elif event.name.startswith("c10d::") and not place.collective:
            place = place.but(collective=event, op=event, work=event)
        elif event.kind == "op" and not place.op:
            place = place.but(op=event, work=event)
        elif event.name in work.COUNTED or (place.line and event.name == place.line.kernel):
            place = place.but(work=event)
        elif event.seq_nr >= 0 and not place.op:  # an autograd.Function
            place = place.but()
        # An op that needs no gradient repeats the number of the next that does, so the last one wins.
        if event.seq_nr >= 0:
            self._forward[place.depth, event.seq_nr] = place.op or event
        return place

    def _enter_backward(self, event: Event, place: Place) -> Place:
        # A reentrant checkpoint's backward is for ops that ran in backward too, and were numbered apart.
        forward = self._forward.get((place.depth, event.seq_nr)) or self._forward.get((1, event.seq_nr))
        origin = forward and self._latest[forward]
        if (
            forward and origin and origin.phase in ("other", "optimizer")
        ):  # such as a loss that no module computes
            for each in trace.descendants([forward]):
                self._latest[each].phase = "forward"
        if event.name.endswith("AccumulateGrad"):
            given = (each.pointer for child in event.children for each in child.operands)
            if made := self._made.get(next(given, None)):
                origin = Place(module=made.module, source=made.source)
        origin = origin or Place(module=place.module, source=place.source)
        return Place(
            "backward",
            origin.module,
            origin.source or place.source,
            call=origin.call,
            line=origin.line,
            activity="backward",
            backward=event,
            depth=place.depth + 1,
        )

    def _renamed(self, module: str | None, call: GraphCall | None) -> str | None:
        """A graph that layers share has the names of the layer that it was compiled for."""
        if not (call and call.log and module in call.log.module_paths):
            return module
        assert module
        variable, path = call.log.module_paths[module]
        return self._names.get(self._census.submodule(call.modules.get(variable, 0), path), module)


def _graph_calls(events: list[Event]) -> dict[Event, GraphCall]:
    """The frames of the wrapper that Dynamo puts around a graph. Each left a mark when it began."""
    found = {}
    wrappers = []
    for event in trace.descendants(events):
        if event.kind == "call" and event.file == calls.WRAPPER_FILE:
            wrappers.append(event)
        elif isinstance(event.value, GraphCall):
            found[next(each for each in reversed(wrappers) if each.end >= event.end)] = event.value
    return found


def _is_users(line: Line) -> bool:
    return is_users(line.file) and not _TRITON.search(line.file)


def _callee(event: Event) -> str:
    builtin = re.match(r"<built-in \w+ (\w+)", event.name)
    return builtin[1] if builtin else event.name
