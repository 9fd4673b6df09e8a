"""What the solver is asked, and what it answers. Values and stages go by their positions."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class Value:
    """A tensor of forward that backward may get. A way to get it is None where it is not open."""

    nbytes: int
    last_forward: int  # the kernel after which forward needs it no more
    keep_seconds: float | None = 0.0
    recompute_seconds: float | None = None
    copy_seconds: float | None = None
    pack_seconds: float | None = None
    packed_bytes: int = 0
    workspace: int = 0
    sources: tuple[int, ...] = ()  # what recomputing it takes; all are earlier
    reads: list[int] = field(default_factory=list)  # the stages that read it, in order
    likeness: Hashable = None  # equal for its counterparts in like blocks


@dataclass
class Stage:
    """Backward's kernels from one that reads a value up to the next. The bytes are all but the values'."""

    seconds: float
    before: int
    first: int
    rest: int


@dataclass(frozen=True)
class Problem:
    values: list[Value]
    stages: list[Stage]
    forward_bytes: list[int]  # at each kernel, if nothing were saved
    forward_seconds: list[float]

    @property
    def seconds(self) -> float:
        """The step's time if everything is kept."""
        return sum(self.forward_seconds) + sum(stage.seconds for stage in self.stages)


@dataclass(frozen=True)
class Solution:
    offloaded: dict[int, int]  # and the first stage at which some of each is back
    compressed: set[int]
    recomputed: list[list[int]]  # before each stage, sources first
    dropped: list[list[int]]  # after each stage's first kernel
    forward_bytes: list[int]  # at each kernel and at each stage, without the copies under way
    backward_bytes: list[int]
    added_seconds: float

    @property
    def peak_bytes(self) -> int:
        return max(*self.forward_bytes, *self.backward_bytes)
