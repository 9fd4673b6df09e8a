"""Turns FX graphs into the commands that they give to streams."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import fx

from jointscope.fx.holdings import Holdings
from jointscope.internals import effects, streams, triton_kernels
from jointscope.internals.patches import lifetimes
from jointscope.internals.streams import Stream, Sync
from jointscope.measure import costs
from jointscope.model.records import Access, Action, Command, Phase, Source

_NO_BYTES = (0, 0, 1)
_SourceOf = Callable[[fx.Node], Source | None]


class Commands:
    """Numbers allocations across graphs, so that backward knows the memory that forward saved for it."""

    def __init__(self, with_host: bool) -> None:
        self._with_host = with_host
        self._numbers = itertools.count()
        self._saved: dict[str, list[Access]] = {}

    def as_written(self, module: fx.GraphModule, source_of: _SourceOf) -> list[Command]:
        memory = Holdings(self._numbers, self._with_host)
        walk = _Walk(module.graph, memory, {}, "forward", source_of, is_functional=False)
        ops = list(enumerate(walk.commands))
        last_use = {access.memory: at for at, command in ops for access in command.accesses}
        ends = {
            held.memory: (max(walk.dropped[id(node)], last_use.get(held.memory, 0)), held)
            for node in module.graph.nodes
            if id(node) in walk.dropped
            for held in memory.of(node)
            if held.memory not in walk.needed_by_autograd
        }
        return walk.finished(ends.values(), None)

    def as_compiled(
        self,
        module: fx.GraphModule,
        phase: Phase,
        visible: Collection[str] | None = None,
        source_of: _SourceOf = lambda node: None,
    ) -> list[Command]:
        """`visible` names the results that the caller gets. The others are for backward."""
        graph, memory = module.graph, Holdings(self._numbers, self._with_host)
        walk = _Walk(
            graph, memory, self._saved if phase == "backward" else {}, phase, source_of, is_functional=True
        )
        outlive = graph.output_node().all_input_nodes
        if phase == "forward":
            self._saved = {node.name: memory.of(node) for node in outlive}
            outlive += graph.find_nodes(op="placeholder")
        # Generated code drops a tensor after the last node that mentions it, be that only a view or a wait.
        ends = {
            held.memory: (at, held)
            for node, at in walk.end_of.items()
            for mentioned in (node, *node.all_input_nodes)
            for held in memory.of(mentioned)
        }
        for held in (held for node in outlive for held in memory.of(node)):
            ends.pop(held.memory, None)
        return walk.finished(ends.values(), visible)


class _Walk:
    """One graph's commands, from the call on. Positions are those in `commands`."""

    def __init__(
        self,
        graph: fx.Graph,
        memory: Holdings,
        saved: dict[str, list[Access]],
        phase: Phase,
        source_of: _SourceOf,
        is_functional: bool,
    ) -> None:
        self._graph, self._memory, self._phase = graph, memory, phase
        self._source_of, self._is_functional = source_of, is_functional
        # The caller has some of the events too, and presumably does their half of the job.
        self._recorded_before: list[Command] = []
        self._awaited_after: dict[str, Command] = {}
        self.dropped: dict[int, int] = {}
        self.end_of: dict[fx.Node, int] = {}
        self.needed_by_autograd: set[int] = set()
        # The caller's stream may still be writing the inputs.
        inputs = memory.receive(graph.find_nodes(op="placeholder"), saved)
        self.commands = [Command("enter", "", None, tuple(map(_making, inputs)), phase=phase)]
        self._follow(graph, None)

    def finished(self, ends: Iterable[tuple[int, Access]], visible: Collection[str] | None) -> list[Command]:
        """Adds the frees, and the return, after which the caller's stream reads results and inputs."""
        freed: dict[int, list[Access]] = defaultdict(list)
        for at, held in ends:
            freed[at].append(held)
        commands = []
        for at, command in enumerate(self.commands):
            commands += [command, *self._recorded_before] if at == 0 else [command]
            if at in freed:
                commands.append(
                    Command("free", command.node, command.stream, tuple(freed[at]), phase=self._phase)
                )
        results = [
            node
            for node in self._graph.output_node().all_input_nodes
            if visible is None or node.name in visible
        ]
        read = (
            held
            for node in results + self._graph.find_nodes(op="placeholder")
            for held in self._memory.of(node)
        )
        leave = Command("leave", "", None, tuple(dict.fromkeys(read)), phase=self._phase)
        return [*commands, *self._awaited_after.values(), leave]

    def _follow(self, graph: fx.Graph, owner: fx.Node | None) -> None:
        for node in (node for node in graph.nodes if node.op.startswith("call")):
            self.dropped |= dict.fromkeys(lifetimes.dropped_before(node), len(self.commands) - 1)
            name = (owner or node).name
            if sync := streams.sync_of(node):
                self._memory.compute(node, aliases=True)
                self._sync(node, name, sync)
            elif not self._is_functional and (body := effects.wrapped_body(node)):
                self._memory.pass_into(node, body.graph)
                self._follow(body.graph, owner or node)
                self._memory.pass_out_of(node, body.graph)
                self._note_autograd(node)
            else:
                self._op(node, name)
            self.end_of[node] = len(self.commands) - 1

    def _op(self, node: fx.Node, name: str) -> None:
        written, blocks = effects.mutated_inputs(node), effects.syncs_with_host(node)
        if self._is_functional:
            is_alias = effects.is_view(node) or effects.is_getitem(node)
            made = self._memory.compute(node, is_alias or bool(written))
            launches = not is_alias and not effects.is_scalar(node)
        else:
            made = self._memory.compute(node, None)
            launches = bool(made or written)
            self._note_autograd(node)
        if not launches and not blocks:
            return
        sources = effects.read_inputs(node)
        is_empty = effects.is_empty_op(node)
        accesses = (
            *(access for source in sources if source not in written for access in self._memory.reads(source)),
            *(
                access
                for target in written
                for access in self._memory.writes(target, effects.index_written(node))
            ),
            *(_making(held, _NO_BYTES if is_empty else ()) for held in made),
        )
        stream = streams.stream_of(node)
        self._add(
            "run",
            node,
            name,
            stream,
            accesses=accesses,
            microseconds=0.0 if is_empty else costs.microseconds(node),
        )
        if blocks:
            self._sync(node, name, Sync("", "synchronize", awaited=stream or Stream("", is_callers=True)))

    def _sync(self, node: fx.Node, name: str, sync: Sync) -> None:
        event = f"{self._phase} {sync.event.key}" if sync.event else None
        if sync.awaited:
            event = f"{self._phase} {len(self.commands)}"
            self._add("record", node, name, sync.awaited, event=event)
        if event and sync.event and sync.event.from_outside:
            if sync.action == "record":
                self._awaited_after[event] = Command("wait", "", event=event, phase=self._phase)
            elif event not in self._awaited_after:
                self._recorded_before.append(Command("record", "", event=event, phase=self._phase))
        if sync.action == "keep":
            kept = tuple(held for source in node.all_input_nodes for held in self._memory.of(source))
            self._add("keep", node, name, sync.stream, accesses=kept)
        elif sync.action and sync.action != "query":
            self._add(sync.action, node, name, sync.stream, event=event)

    def _add(self, action: Action, node: fx.Node, name: str, stream: Stream | None, **details: Any) -> None:
        side = streams.side_stream(stream)
        launch = triton_kernels.launch_of(node, self._phase)
        op = launch.name if launch else effects.short_name(node)
        self.commands.append(
            Command(
                action,
                name,
                side.key if side else None,
                phase=self._phase,
                op=op,
                source=self._source_of(node),
                **details,
            )
        )

    def _note_autograd(self, node: fx.Node) -> None:
        if self._memory.needs_gradient(node):
            touched = (held for each in (node, *node.all_input_nodes) for held in self._memory.of(each))
            self.needed_by_autograd.update(held.memory for held in touched)


def _making(held: Access, span: tuple[int, ...] = ()) -> Access:
    return Access(held.memory, held.tensor, "make", span)
