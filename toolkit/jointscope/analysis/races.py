"""The races of one region, each with who left its wait out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from jointscope.analysis import happens_before
from jointscope.analysis.happens_before import Conflict
from jointscope.model.records import Command, Region

# All but the first are the compiler's doing.
Cause = Literal[
    "user", "merged", "write-back", "dropped", "rewritten", "freed", "backward", "backward's ends"
]


@dataclass(frozen=True)
class Race:
    """One missing wait."""

    earlier: Command
    later: Command
    tensor: str
    hazard: str
    cause: Cause

    @property
    def at_an_end(self) -> bool:
        return self.earlier.action == "enter" or self.later.action == "leave"


def races_of(region: Region) -> list[Race]:
    assert region.schedule
    written, compiled = region.schedule.written, region.schedule.compiled
    found = [
        _race(written, each, "user") for each in happens_before.races_to_report(written, whole_stream=True)
    ]
    users = _UsersProgram(region)
    for conflict in happens_before.races_to_report(compiled, whole_stream=False):
        cause = users.cause(compiled[conflict.earlier], compiled[conflict.later], conflict)
        if cause != "user":
            found.append(_race(compiled, conflict, cause))
    return found


def _race(commands: Sequence[Command], conflict: Conflict, cause: Cause) -> Race:
    return Race(commands[conflict.earlier], commands[conflict.later], conflict.tensor, conflict.hazard, cause)


class _UsersProgram:
    """Holds a compiled race against what the user wrote."""

    def __init__(self, region: Region) -> None:
        assert region.schedule
        written = region.schedule.written
        self._joint = {node.name: node for node in region.joint.nodes} if region.joint else {}
        self._nodes = {node.name: node for node in region.forward.nodes} if region.forward else {}
        self._working = {each.node for each in region.schedule.compiled if each.action == "run"}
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
        if conflict.hazard == "reuse":
            return (
                "user"
                if (earlier.stream, later.stream) in self._racing and later.phase == "forward"
                else "freed"
            )
        if later.phase == "backward":
            return "backward's ends" if earlier.action == "enter" or later.action == "leave" else "backward"
        is_input_mutation = "copy_" in (earlier.op, later.op)
        is_between_ops = earlier.node and conflict.hazard == "read after write" and not is_input_mutation
        if is_between_ops and later.node in self._joint and not self._read_in_joint(later.node, earlier.node):
            return "merged"
        first, second = self._position(earlier), self._position(later)
        if first is not None and second is not None and self._order.follows(second, first):
            return "write-back" if is_input_mutation else "dropped"
        if (earlier.stream, later.stream) in self._racing:
            return "user"
        return "write-back" if is_input_mutation else "rewritten"

    def _read_in_joint(self, reader: str, maker: str) -> bool:
        """Whether the op had this input before the partitioner merged equal ops."""
        pending = [*self._joint[reader].inputs]
        for name in pending:
            if name not in self._working and name in self._joint:  # a view, or an op that was merged away
                pending += self._joint[name].inputs
        return maker in pending

    def _position(self, command: Command) -> int | None:
        node = self._nodes.get(command.node)
        return self._positions.get(((node and node.origin) or command.action, command.stream))
