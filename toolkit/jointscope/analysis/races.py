"""Finds a region's stream races, blames each on the user or the compiler, and marks them on its graphs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from jointscope.analysis import happens_before
from jointscope.analysis.happens_before import Conflict
from jointscope.model.frames import RegionChain
from jointscope.model.records import CALLER, Command, Graph, Region

# All but "user" are the compiler's fault. findings/streams.py has a sentence for each.
Cause = Literal[
    "user", "merged", "write-back", "dropped", "rewritten", "freed", "backward", "backward's ends"
]
# The earlier node, the later node and the tensor. The caller has no node, and so an empty name.
_Edge = tuple[str, str, str]


@dataclass(frozen=True)
class Race:
    """One missing wait."""

    earlier: Command
    later: Command
    tensor: str
    hazard: str
    cause: Cause

    @property
    def is_with_caller(self) -> bool:
        return self.earlier.action == "enter" or self.later.action == "leave"


def races_of(region: Region) -> list[Race]:
    assert region.schedule
    written = region.schedule.written
    compiled = region.schedule.compiled
    found = [
        _race(written, each, "user") for each in happens_before.races_to_report(written, whole_stream=True)
    ]
    blamer = _Blamer(region)
    for conflict in happens_before.races_to_report(compiled, whole_stream=False):
        cause = blamer.cause(compiled[conflict.earlier], compiled[conflict.later], conflict)
        if cause != "user":
            found.append(_race(compiled, conflict, cause))
    return found


def races_across(chain: RegionChain) -> Iterator[tuple[str, str, Race]]:
    """The user's races in it, each after the compile ids of its earlier and its later command."""
    named = [(name, command) for name, commands in chain.parts for command in commands]

    def assumed(action: str) -> list[tuple[str, Command]]:
        """What the caller does has no node."""
        return [each for each in named if each[1].action == action and not each[1].node]

    body = [each for each in named if each[1].node]
    # The last return comes first, since the wait that it lacks mostly covers those of the others.
    ordered = *assumed("enter"), *assumed("record"), *body, *assumed("wait"), *reversed(assumed("leave"))
    names, joined = zip(*ordered, strict=True)
    for each in happens_before.races_to_report(joined, whole_stream=True):
        yield names[each.earlier], names[each.later], _race(joined, each, "user")


def _race(commands: Sequence[Command], conflict: Conflict, cause: Cause) -> Race:
    return Race(commands[conflict.earlier], commands[conflict.later], conflict.tensor, conflict.hazard, cause)


class _Blamer:
    """Finds the cause of a race in compiled code, by comparing with the schedule that the user wrote."""

    def __init__(self, region: Region) -> None:
        assert region.schedule
        written = region.schedule.written
        self._joint = {node.name: node for node in region.joint.nodes} if region.joint else {}
        self._nodes = {node.name: node for node in region.forward.nodes} if region.forward else {}
        self._running_ops = {each.node for each in region.schedule.compiled if each.action == "run"}
        self._order = happens_before.Order(written)
        self._racing = {
            (written[each.earlier].stream, written[each.later].stream)
            for each in happens_before.races(written)
        }
        self._positions = {
            (command.node or command.action, command.stream): at
            for at, command in enumerate(written)
            if command.action in ("enter", "run", "leave")
        }

    def cause(self, earlier: Command, later: Command, conflict: Conflict) -> Cause:
        user_races = (earlier.stream, later.stream) in self._racing
        if conflict.hazard == "reuse":
            return "user" if user_races and later.phase == "forward" else "freed"
        if later.phase == "backward":
            return "backward's ends" if earlier.action == "enter" or later.action == "leave" else "backward"
        is_input_mutation = "copy_" in (earlier.op, later.op)
        is_between_ops = earlier.node and conflict.hazard == "read after write" and not is_input_mutation
        if is_between_ops and later.node in self._joint and not self._read_in_joint(later.node, earlier.node):
            return "merged"
        first = self._position(earlier)
        second = self._position(later)
        if first is not None and second is not None and self._order.follows(second, first):
            return "write-back" if is_input_mutation else "dropped"
        if user_races:
            return "user"
        return "write-back" if is_input_mutation else "rewritten"

    def _read_in_joint(self, reader: str, producer: str) -> bool:
        """Whether the op had this input before the partitioner ran common subexpression elimination."""
        pending = [*self._joint[reader].inputs]
        for name in pending:
            if name not in self._running_ops and name in self._joint:  # a view, or an op that was merged away
                pending += self._joint[name].inputs
        return producer in pending

    def _position(self, command: Command) -> int | None:
        node = self._nodes.get(command.node)
        return self._positions.get(((node and node.origin) or command.action, command.stream))


def mark_races(region: Region, races: list[Race]) -> Region:
    """Fills in `Node.races_with` in each graph."""
    assert region.schedule
    edges: dict[str, list[_Edge]] = defaultdict(list)
    for race in races:
        origin = "user" if race.cause == "user" else race.later.phase
        edges[origin].append((race.earlier.node, race.later.node, race.tensor))
    # js.compile adds the waits that the user left out, so only its Dynamo graph has the user's races.
    unfixed = [] if region.schedule.by_jointscope else edges["user"]

    def with_user_races(graph: Graph, own: list[_Edge]) -> Graph:
        return _mark_edges(graph, [*own, *_lower_edges(unfixed, region.dynamo, graph)])

    return replace(
        region,
        dynamo=_mark_edges(region.dynamo, edges["user"]),
        joint=region.joint and with_user_races(region.joint, edges["forward"] + edges["backward"]),
        forward=region.forward and with_user_races(region.forward, edges["forward"]),
        backward=region.backward and _mark_edges(region.backward, edges["backward"]),
    )


def _mark_edges(graph: Graph, edges: Iterable[_Edge]) -> Graph:
    names = {node.name for node in graph.nodes}
    others: dict[str, dict[str, None]] = defaultdict(dict)
    for earlier, later, tensor in edges:
        first = earlier or tensor
        if later and first in names:
            others[later][first] = None
        elif not (earlier and later):
            others[later or first][CALLER] = None
    nodes = (
        replace(node, races_with=tuple(others[node.name])) if node.name in others else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def _lower_edges(edges: list[_Edge], dynamo: Graph, graph: Graph) -> Iterator[_Edge]:
    """Maps edges between Dynamo nodes to the nodes of `graph` that those were lowered to."""
    inputs = {node.label: node.name for node in graph.nodes if node.label}
    lowered = {node.origin: node.name for node in graph.nodes if node.computes and node.phase == "forward"}
    lowered |= {node.name: inputs.get(node.label, "") for node in dynamo.nodes if node.label}
    for earlier, later, tensor in edges:
        if not later or later in lowered:
            yield lowered.get(earlier, ""), lowered.get(later, ""), lowered.get(tensor, "")
