"""Groups a graph's ops into runs, and inserts the event records and waits that are needed between them.

A run is consecutive ops on one stream, which are compiled together. A `Command` is an op and its accesses.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from jointscope.analysis.happens_before import missing_waits
from jointscope.fx.commands import CommandBuilder
from jointscope.internals import effects, fx_meta, streams
from jointscope.internals.streams import Stream, set_stream, side_stream, stream_of
from jointscope.model.records import Access, Command, Phase

# A dummy buffer that every op reads, and that the caller writes on entry and exit. It makes each stream fork
# from the caller's stream and join it again, as CUDA graph capture requires.
_FORK_JOIN = Access(-1, "the caller's turn")
_SHORT_MICROSECONDS = 5.0
_Run = list[Command]


def synchronise(module: fx.GraphModule, phase: Phase) -> None:
    """Adds no redundant wait. A tensor read on another stream gets `keep_alive`, which is record_stream."""
    graph = module.graph
    nodes = {node.name: node for node in graph.nodes}
    commands = commands_of(module, phase)
    enter, *ops, leave = (command for command in commands if command.action in ("enter", "run", "leave"))
    runs = [[enter], *_runs([enter, *ops], nodes), [leave]]
    waits = missing_waits([replace(run[0], accesses=_accesses(run)) for run in runs])
    awaited = {wait.earlier: event for event, wait in enumerate(waits)}
    waits_of = defaultdict(list)
    for wait in waits:
        waits_of[wait.later].append(awaited[wait.earlier])

    order = _Reordering(graph)
    for at, run in enumerate(runs):
        stream = side_stream(stream_of(nodes[run[0].node])) if run[0].node else None
        for event in waits_of[at]:
            order.add(streams.wait_event, stream, event)
        members = [nodes[op.node] for op in run if op.node]
        if members:  # backward frees its inputs, and any stream may have made them
            sources = [each for node in members for each in node.all_input_nodes]
            foreign = _cross_stream_tensors(sources, stream, with_inputs=phase == "backward")
        else:
            foreign = _cross_stream_tensors(_results(graph, phase), None, False) if at else []
        if foreign:
            order.add(streams.keep_alive, stream, *foreign)
        for node in members:
            order.place(node)
        if at in awaited:
            order.add(streams.record_event, stream, awaited[at])
    order.finish()
    module.recompile()


def commands_of(module: fx.GraphModule, phase: Phase) -> list[Command]:
    """The graph's commands as the recorder sees them, plus their accesses to `_FORK_JOIN`."""
    fork_join = {
        "run": _FORK_JOIN,
        "enter": replace(_FORK_JOIN, mode="write"),
        "leave": replace(_FORK_JOIN, mode="write"),
    }
    return [
        replace(command, accesses=(*command.accesses, fork_join[command.action]))
        if command.action in fork_join
        else command
        for command in CommandBuilder(with_host=True).as_compiled(module, phase)
    ]


def _runs(commands: Sequence[Command], nodes: dict[str, fx.Node]) -> list[_Run]:
    """Gathers each stream's ops for as long as no other stream needs them, so that they can fuse."""
    waits = missing_waits(commands)
    awaited = {commands[wait.earlier].node for wait in waits}
    waits_of = defaultdict(list)
    for wait in waits:
        waits_of[wait.later].append(nodes.get(commands[wait.earlier].node))
    closed: list[_Run] = []
    growing: dict[str | None, _Run] = defaultdict(list)

    run_of: dict[fx.Node, _Run] = {}

    def close(stream: str | None, holding: Callable[[Command], bool] = bool) -> None:
        if any(map(holding, growing[stream])):
            closed.append(growing.pop(stream))

    def is_long(op: Command) -> bool:
        node = nodes[op.node]
        return (
            effects.is_compute_intensive(node)
            or not effects.is_builtin(node)
            or op.microseconds > _SHORT_MICROSECONDS
        )

    for at, op in enumerate(commands[1:], 1):
        node = nodes[op.node]
        if at in waits_of:  # short ops may as well wait too, and fuse with this one
            close(op.stream, is_long)
        can_fuse = effects.is_pointwise(node) or effects.is_reduction(node)
        if at in waits_of or (is_long(op) and not can_fuse):  # either would delay the stream that waits
            close(op.stream, lambda earlier: earlier.node in awaited)
        sources = [*_sources(node), *waits_of.get(at, ())]
        needed = {id(run_of[source]) for source in sources if source in run_of}
        for other in [stream for stream in growing if stream != op.stream]:
            # No wait is needed for shapes, random ops or collectives, but the order of launch counts.
            if id(growing[other]) in needed:
                close(other)
            elif _keeps_launch_order(node):
                close(other, lambda earlier: _keeps_launch_order(nodes[earlier.node]))
        growing[op.stream].append(op)
        run_of[node] = growing[op.stream]
    return [*closed, *filter(None, growing.values())]


def _keeps_launch_order(node: fx.Node) -> bool:
    """Random ops share a generator, and ranks pair their collectives by the order of launch."""
    return effects.is_random(node) or effects.is_collective(node)


def _sources(node: fx.Node) -> list[fx.Node]:
    """The ops and inputs whose results `node` takes, directly or through views or sizes."""

    def launches_nothing(each: fx.Node) -> bool:
        return effects.is_view(each) or effects.is_getitem(each) or effects.is_scalar(each)

    readers = fx_meta.with_ancestors([node], launches_nothing)
    return [source for each in readers for source in each.all_input_nodes if not launches_nothing(source)]


def _accesses(run: _Run) -> tuple[Access, ...]:
    return tuple(dict.fromkeys(access for command in run for access in command.accesses))


def _results(graph: fx.Graph, phase: Phase) -> list[fx.Node]:
    """The user-visible outputs, without the saved tensors. A later caller may be on another stream."""
    returned: Any = graph.output_node().args[0]
    labels = fx_meta.output_labels(graph.output_node(), str) if phase == "forward" else []
    visible = (node for node, label in itertools.zip_longest(returned, labels, fillvalue="result") if label)
    return [node for node in visible if isinstance(node, fx.Node)]


def _cross_stream_tensors(sources: list[fx.Node], stream: Stream | None, with_inputs: bool) -> list[fx.Node]:
    """The tensors behind `sources` that another stream made, and that it could reuse once they are freed."""
    found: dict[fx.Node, None] = {}
    for source in map(effects.base_of, sources):
        producer = effects.producer_of(source)
        if producer.op == "call_function":  # an empty tensor is made anew by each run that takes it
            crosses = side_stream(stream_of(producer)) != stream and not effects.is_empty_op(producer)
        else:
            crosses = with_inputs and producer.op == "placeholder"
        if crosses and isinstance(fx_meta.value_of(source), Tensor):
            found[source] = None
    return list(found)


class _Reordering:
    """Moves nodes to the end of the graph. Nodes without a kernel land just before their first reader."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._end = graph.output_node()
        self._waiting = {node: None for node in graph.nodes if node.op not in ("placeholder", "output")}

    def place(self, node: fx.Node) -> None:
        pending = [node]
        while pending:
            first = next((source for source in pending[-1].all_input_nodes if source in self._waiting), None)
            if first:
                pending.append(first)
            elif (ready := pending.pop()) in self._waiting:
                del self._waiting[ready]
                self._end.prepend(ready)
                pending += (user for user in ready.users if effects.is_getitem(user))

    def add(self, op: Callable[..., None], stream: Stream | None, *args: Any) -> None:
        for argument in args:
            if isinstance(argument, fx.Node):
                self.place(argument)
        with self._graph.inserting_before(self._end):
            set_stream(self._graph.call_function(op, args), stream)

    def finish(self) -> None:
        for node in list(self._waiting):
            self.place(node)
