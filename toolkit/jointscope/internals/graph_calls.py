"""What is reported of CUDA graphs, by torch's trees and by js.graphed alike. None of it holds a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from traceback import FrameSummary
from typing import Literal

from jointscope.model.cudagraphs import Cause, EventKind, GraphInput, GraphPhase


@dataclass(frozen=True)
class Graphed:
    """What gets recorded: one compiled graph or partition, or a whole step. Only the last has a `name`."""

    phase: GraphPhase
    compile_id: str = ""
    part: int | None = None
    name: str = ""


@dataclass(frozen=True)
class Difference:
    """`what` is a placeholder's name, a stack for "alive", or the user's own name under js.graphed."""

    cause: Cause
    what: str = ""
    dimension: int | None = None
    sizes: tuple[int, ...] = field(default=(), compare=False)


@dataclass(frozen=True, eq=False)
class Recorded:
    graphed: Graphed
    parent: "Recorded | None"
    inputs: Sequence[GraphInput]
    output_bytes: int
    pool_bytes: int | None


@dataclass(frozen=True, eq=False)
class GraphCall:
    """Replays of one recording are one object. `differences` has how many older siblings each rules out."""

    graphed: Graphed
    kind: EventKind
    reason: str = ""
    recorded: Recorded | None = None
    differences: dict[Difference, int] = field(default_factory=dict)
    mutated: Sequence[str] = ()
    stack: Sequence[FrameSummary] = ()


@dataclass(frozen=True)
class Overwrite:
    """`what` is the placeholder whose gradient it is, or else the stack of the op that made the output."""

    graphed: Graphed
    kind: Literal["gradient", "kept"]
    what: str
    stack: Sequence[FrameSummary]


@dataclass(frozen=True, eq=False, slots=True)
class Served:
    """A call, whether its path through the tree began with it, and whether the user marked a new step."""

    call: GraphCall
    at_root: bool
    is_marked: bool


@dataclass(frozen=True)
class Queue:
    calls: list[Served] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
