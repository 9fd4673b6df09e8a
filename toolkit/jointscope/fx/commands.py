"""Turns an FX graph into `Command`s, the input of the stream race check.

A command is one thing that the host issues to a stream: a kernel with the memory that it reads and writes,
an event record, a wait or a free. "The caller's stream" is the one that is current when the graph is called.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch import fx

from jointscope.fx.allocation_tracker import AllocationTracker
from jointscope.internals import effects, streams, triton_kernels
from jointscope.internals.patches import lifetimes
from jointscope.internals.streams import Stream, Sync
from jointscope.measure import costs
from jointscope.model.records import Access, Action, Command, Phase, Source

_NO_BYTES = (0, 0, 1)  # the span (offset, size, stride) that `torch.empty` writes
_SourceOf = Callable[[fx.Node], Source | None]


class CommandBuilder:
    """Use one for both forward and backward, so that a saved tensor is the same allocation in each."""

    def __init__(self, with_host: bool) -> None:
        self._with_host = with_host
        self._numbers = itertools.count()
        self._saved: dict[str, list[Access]] = {}
        # The memory of each input, by name, and of each output of the graph that `as_written` was given.
        self.inputs: dict[str, list[int]] = {}
        self.outputs: list[list[int]] = []

    def as_written(self, module: fx.GraphModule, source_of: _SourceOf) -> list[Command]:
        """For a Dynamo graph as it would run eagerly: a tensor is freed when Python drops it."""
        memory = AllocationTracker(self._numbers, self._with_host)
        walk = _GraphWalk(module.graph, memory, {}, "forward", source_of, is_functional=False)
        inputs = module.graph.find_nodes(op="placeholder")
        returned: Any = module.graph.output_node().args[0]
        self.inputs = {node.name: [held.memory for held in memory.of(node)] for node in inputs}
        self.outputs = [[held.memory for held in memory.of(node)] for node in returned]
        last_use = {access.memory: at for at, each in enumerate(walk.commands) for access in each.accesses}
        frees = {
            held.memory: (max(walk.dropped[id(node)], last_use.get(held.memory, 0)), held)
            for node in module.graph.nodes
            if id(node) in walk.dropped
            for held in memory.of(node)
            if held.memory not in walk.needed_by_autograd
        }
        return walk.finish(frees.values(), None)

    def as_compiled(
        self,
        module: fx.GraphModule,
        phase: Phase,
        visible: Collection[str] | None = None,
        source_of: _SourceOf = lambda node: None,
    ) -> list[Command]:
        """For an AOTAutograd graph. `visible` names the user's outputs; the rest are saved tensors."""
        graph = module.graph
        memory = AllocationTracker(self._numbers, self._with_host)
        saved = self._saved if phase == "backward" else {}
        walk = _GraphWalk(graph, memory, saved, phase, source_of, is_functional=True)
        live_out = graph.output_node().all_input_nodes
        if phase == "forward":
            self._saved = {node.name: memory.of(node) for node in live_out}
            live_out += graph.find_nodes(op="placeholder")
        # Generated code frees a tensor after the last node that uses it, even if that is a view or a wait.
        frees = {
            held.memory: (at, held)
            for node, at in walk.end_of.items()
            for held in memory.of(node, *node.all_input_nodes)
        }
        for held in memory.of(*live_out):
            frees.pop(held.memory, None)
        return walk.finish(frees.values(), visible)


@dataclass
class _GraphWalk:
    """Collects one graph's commands in order. A position is an index into `commands`."""

    graph: fx.Graph
    memory: AllocationTracker
    saved: dict[str, list[Access]]
    phase: Phase
    source_of: _SourceOf
    is_functional: bool

    def __post_init__(self) -> None:
        # For an event that was passed in, assume that the caller records it before or waits for it after.
        self._recorded_before: list[Command] = []
        self._awaited_after: dict[str, Command] = {}
        self.dropped: dict[int, int] = {}  # by id of node, the position at which Python drops its tensor
        self.end_of: dict[fx.Node, int] = {}  # the position of each node's last command
        self.needed_by_autograd: set[int] = set()
        # The caller's stream may still be writing the inputs.
        inputs = self.memory.add_inputs(self.graph.find_nodes(op="placeholder"), self.saved)
        self.commands = [Command("enter", "", None, tuple(map(_as_allocation, inputs)), phase=self.phase)]
        self._add_graph(self.graph, None)

    def finish(self, frees: Iterable[tuple[int, Access]], visible: Collection[str] | None) -> list[Command]:
        """Adds the frees, and the return, after which the caller's stream reads results and inputs."""
        freed: dict[int, list[Access]] = defaultdict(list)
        for at, held in frees:
            freed[at].append(held)
        commands = []
        for at, command in enumerate(self.commands):
            commands += [command, *self._recorded_before] if at == 0 else [command]
            if at in freed:
                commands.append(
                    Command("free", command.node, command.stream, tuple(freed[at]), phase=self.phase)
                )
        outputs = self.graph.output_node().all_input_nodes
        results = [node for node in outputs if visible is None or node.name in visible]
        read = self.memory.of(*results, *self.graph.find_nodes(op="placeholder"))
        leave = Command("leave", "", None, tuple(dict.fromkeys(read)), phase=self.phase)
        return [*commands, *self._awaited_after.values(), leave]

    def _add_graph(self, graph: fx.Graph, owner: fx.Node | None) -> None:
        for node in (node for node in graph.nodes if node.op.startswith("call")):
            self.dropped |= dict.fromkeys(lifetimes.dropped_before(node), len(self.commands) - 1)
            name = (owner or node).name
            if not self.is_functional and effects.short_name(node) == "sync_dealloc":
                continue  # torch 2.16's Dynamo adds this wait at a `del`, where eager has none
            if sync := streams.sync_of(node):
                self.memory.add_results(node, aliases=True)
                self._add_sync(node, name, sync)
            elif not self.is_functional and (body := effects.wrapped_body(node)):
                self.memory.enter_subgraph(node, body.graph)
                self._add_graph(body.graph, owner or node)
                self.memory.leave_subgraph(node, body.graph)
                self._mark_needed_by_autograd(node)
            else:
                self._add_op(node, name)
            self.end_of[node] = len(self.commands) - 1

    def _add_op(self, node: fx.Node, name: str) -> None:
        written = effects.mutated_inputs(node)
        blocks = effects.syncs_with_host(node)
        if self.is_functional:
            is_alias = effects.is_view(node) or effects.is_getitem(node)
            made = self.memory.add_results(node, is_alias or bool(written))
            launches = not is_alias and not effects.is_scalar(node)
        else:
            made = self.memory.add_results(node, None)
            launches = bool(made or written)
            self._mark_needed_by_autograd(node)
        if not launches and not blocks:
            return
        sources = effects.read_inputs(node)
        if collective := effects.awaited_collective(node):  # it goes on reading its inputs until the wait
            sources += collective.all_input_nodes
        is_empty = effects.is_empty_op(node)
        reads = (access for each in sources if each not in written for access in self.memory.reads(each))
        writes = self.memory.writes(written, effects.index_written(node)) if written else []
        allocations = (_as_allocation(held, _NO_BYTES if is_empty else ()) for held in made)
        stream = streams.stream_of(node)
        microseconds = 0.0 if is_empty else costs.microseconds(node)
        accesses = (*reads, *writes, *allocations)
        self._add("run", node, name, stream, accesses=accesses, microseconds=microseconds)
        if blocks:
            self._add_sync(node, name, Sync("", "synchronize", awaited=stream or Stream("", is_callers=True)))

    def _add_sync(self, node: fx.Node, name: str, sync: Sync) -> None:
        event = f"{self.phase} {sync.event.key}" if sync.event else None
        if sync.awaited:
            event = f"{self.phase} {len(self.commands)}"
            self._add("record", node, name, sync.awaited, event=event)
        if event and sync.event and sync.event.from_outside:
            if sync.action == "record":
                self._awaited_after[event] = Command("wait", "", event=event, phase=self.phase)
            elif event not in self._awaited_after:
                self._recorded_before.append(Command("record", "", event=event, phase=self.phase))
        if sync.action == "keep":
            self._add("keep", node, name, sync.stream, accesses=tuple(self.memory.of(*node.all_input_nodes)))
        elif sync.action and sync.action != "query":
            self._add(sync.action, node, name, sync.stream, event=event)

    def _add(self, action: Action, node: fx.Node, name: str, stream: Stream | None, **details: Any) -> None:
        side = streams.side_stream(stream)
        launch = triton_kernels.launch_of(node, self.phase)
        op = launch.name if launch else effects.short_name(node)
        key = side.key if side else None
        source = self.source_of(node)
        self.commands.append(Command(action, name, key, phase=self.phase, op=op, source=source, **details))

    def _mark_needed_by_autograd(self, node: fx.Node) -> None:
        if self.memory.needs_gradient(node):
            touched = self.memory.of(node, *node.all_input_nodes)
            self.needed_by_autograd.update(held.memory for held in touched)


def _as_allocation(held: Access, span: tuple[int, ...] = ()) -> Access:
    return Access(held.memory, held.tensor, "make", span)
