"""The memory planner's input and output. Values, stages and kernels are referred to by their list index."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class Value:
    """An activation that backward may need, and the cost of each way to provide it (None: not possible)."""

    nbytes: int
    last_forward: int  # the last forward kernel that uses it
    keep_seconds: float | None = 0.0  # to write it out, if fusion would otherwise avoid that
    recompute_seconds: float | None = None
    copy_seconds: float | None = None  # to offload it to the host; reloading takes as long again
    pack_seconds: float | None = None  # to compress and decompress it
    packed_bytes: int = 0
    workspace: int = 0  # scratch bytes while it is recomputed
    sources: tuple[int, ...] = ()  # the values that it is recomputed from; all have lower indices
    reads: list[int] = field(default_factory=list)  # the stages that read it, in order
    signature: Hashable = None  # equal for the same activation in identical layers


@dataclass
class Stage:
    """A backward kernel that reads a Value, and the kernels after it that read none. Bytes exclude Values."""

    seconds: float
    before: int  # bytes in use before the first kernel
    first: int  # during the first kernel
    rest: int  # the most during any other


@dataclass(frozen=True)
class Loop:
    """A chunked head. The more chunks it has, the less memory and the more time it takes."""

    in_backward: bool
    at: int  # its stage, or its forward kernel
    options: dict[int, tuple[int, float]]  # by the number of chunks: its workspace, and the seconds added


@dataclass(frozen=True)
class Problem:
    values: list[Value]
    stages: list[Stage]
    forward_bytes: list[int]  # at each kernel, if nothing were saved
    forward_seconds: list[float]
    loops: list[Loop] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """The step's time if everything is kept."""
        return sum(self.forward_seconds) + sum(stage.seconds for stage in self.stages)

    @property
    def floor(self) -> int:
        """What its largest kernel needs, whatever is saved."""
        first = [stage.first for stage in self.stages]
        for value in self.values:
            for at in value.reads:
                first[at] += value.nbytes
        forward = list(self.forward_bytes)
        for loop in self.loops:
            (first if loop.in_backward else forward)[loop.at] += min(
                nbytes for nbytes, _ in loop.options.values()
            )
        return max(*forward, *first, *(stage.rest for stage in self.stages))


@dataclass(frozen=True)
class Solution:
    offloaded: dict[int, int]  # with the first stage by which each must be reloaded
    compressed: set[int]
    recomputed: list[list[int]]  # before each stage, sources first
    dropped: list[list[int]]  # freed after each stage's first kernel
    forward_bytes: list[int]  # at each kernel and at each stage, without the copies in flight
    backward_bytes: list[int]
    added_seconds: float
    chunks: list[int]  # for each loop

    @property
    def peak_bytes(self) -> int:
        return max(*self.forward_bytes, *self.backward_bytes)


@dataclass(frozen=True)
class Decision:
    """All that is needed to plan the same graphs the same way again."""

    is_chunked: bool
    drops_outputs: bool  # it fits only if the caller frees the large outputs before backward
    problem: Problem
    solution: Solution
    room: int  # copies to and from the host may fill the memory up to this
    is_lowest: bool = False  # the solver found nothing under its target
    is_unfused: bool = False  # Inductor's horizontal fusion is off
