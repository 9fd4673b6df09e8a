"""Events of CUDA graph calls, from Inductor's cudagraph trees and from js.graphed. None holds a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from traceback import FrameSummary
from typing import Literal

from jointscope.model.cudagraphs import Cause, EventKind, GraphInput, GraphPhase


@dataclass(frozen=True)
class GraphKey:
    """Identifies what gets recorded: a compiled graph or partition, or by `name` a js.graphed step."""

    phase: GraphPhase
    compile_id: str = ""
    part: int | None = None
    name: str = ""
    device: str = field(default="cpu", compare=False)


@dataclass(frozen=True)
class Difference:
    """Why a recording does not fit a call.

    `what` is a placeholder's name, a stack trace if `cause` is "alive", or the user's name under js.graphed.
    """

    cause: Cause
    what: str = ""
    dimension: int | None = None
    sizes: tuple[int, ...] = field(default=(), compare=False)


@dataclass(frozen=True, eq=False)
class RecordingInfo:
    graph_key: GraphKey
    parent: "RecordingInfo | None"
    inputs: Sequence[GraphInput]
    output_bytes: int
    pool_bytes: int | None


@dataclass(frozen=True, eq=False)
class GraphCall:
    """Replays of one recording are one object. `differences` counts the recordings that each rules out."""

    graph_key: GraphKey
    kind: EventKind
    reason: str = ""
    recorded: RecordingInfo | None = None
    differences: dict[Difference, int] = field(default_factory=dict)
    mutated: Sequence[str] = ()
    stack: Sequence[FrameSummary] = ()


@dataclass(frozen=True)
class Overwrite:
    """A tensor in use whose memory was reused. `what` is a gradient's placeholder, or an output's stack."""

    graph_key: GraphKey
    kind: Literal["gradient", "kept"]
    what: str
    stack: Sequence[FrameSummary]


@dataclass(frozen=True, eq=False, slots=True)
class CallInStep:
    """A call, whether it began at a root of the tree, and whether `cudagraph_mark_step_begin` preceded it."""

    call: GraphCall
    at_root: bool
    is_marked: bool


@dataclass(frozen=True)
class ReplayQueue:
    calls: list[CallInStep] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
