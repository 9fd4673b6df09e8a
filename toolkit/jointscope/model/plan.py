"""How `js.compile(peak=...)` fitted a region under its limit. docs/reducing-memory.md has the fields."""

from dataclasses import dataclass, field
from typing import Literal

Action = Literal["keep", "recompute", "offload", "compress", "chunk"]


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


@dataclass(frozen=True)
class Point:
    """One measurement of `js.sweep`."""

    kind: Literal["budget", "peak"]
    label: str
    peak_bytes: int = 0
    seconds: float = 0.0
    failure: str | None = None


class PeakError(RuntimeError):
    """No plan fits under the peak that was asked for. The lowest that one reached is `lowest_bytes`."""

    def __init__(self, message: str, lowest_bytes: int = 0) -> None:
        super().__init__(message)
        self.lowest_bytes = lowest_bytes
