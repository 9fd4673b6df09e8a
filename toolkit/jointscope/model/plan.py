"""How `js.compile` fitted a region under `memory=` or `peak=`. docs/reducing-memory.md has the fields."""

from dataclasses import dataclass, field
from typing import Literal

from jointscope.model.source import Source

Action = Literal["keep", "recompute", "offload", "compress", "chunk"]
UNMEASURED = "memory= did not check a step, and may keep its slowest plans"


@dataclass(frozen=True)
class Choice:
    """What the plan does with one activation. `nodes` are the forward nodes that hold or recompute it."""

    action: Action
    nodes: tuple[str, ...]
    nbytes: int
    reason: str


@dataclass(frozen=True)
class Plan:
    limit_bytes: int
    predicted_bytes: int
    predicted_seconds: float
    added_seconds: float
    planning_seconds: float
    compiles: int
    choices: tuple[Choice, ...] = field(default=(), repr=False)
    measured_bytes: int | None = None
    measured_seconds: float | None = None
    memory_bytes: int | None = None
    calls: tuple[int, ...] = ()


@dataclass(frozen=True)
class OverLimit:
    """Planned calls that went, or can go, over their limit. `source` is where the last one's frame begins."""

    argument: Literal["memory", "peak"]
    limit_bytes: int
    nbytes: int
    calls: int
    source: Source | None = None
    refusal: str = ""  # the message of its PeakError


@dataclass(frozen=True)
class Point:
    """One measurement of `js.sweep`."""

    kind: Literal["budget", "peak", "memory"]
    label: str
    peak_bytes: int = 0
    seconds: float = 0.0
    failure: str | None = None


class PeakError(RuntimeError):
    """No plan fits under `memory=` or `peak=`. The lowest that one reached is `lowest_bytes`."""

    def __init__(self, message: str, lowest_bytes: int = 0) -> None:
        super().__init__(message)
        self.lowest_bytes = lowest_bytes
