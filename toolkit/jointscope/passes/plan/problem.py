"""The memory planner's input and output. Values, stages and kernels are referred to by their list index."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

UNLIMITED = 2**50


class Usage(NamedTuple):
    """The bytes that one call of a region allocates, or may allocate."""

    forward: int  # at its peak
    held: int  # from the end of forward until backward
    backward: int  # at its peak, with what is still held
    pinned: int = 0  # on the host

    @classmethod
    def under(cls, peak: int, pinned: int = UNLIMITED) -> "Usage":
        return cls(peak, UNLIMITED, peak, pinned)

    @property
    def peak(self) -> int:
        return max(self.forward, self.backward)

    def map(self, function: Callable[..., float], *others: "Usage") -> "Usage":
        """Applies `function` to each of the device's amounts, with those of `others`. `pinned` stays."""
        forward, held, backward, _ = (int(function(*each)) for each in zip(self, *others, strict=True))
        return Usage(forward, held, backward, self.pinned)

    def fits(self, room: "Usage") -> bool:
        return all(mine <= allowed for mine, allowed in zip(self, room, strict=True))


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

    @property
    def pinned_bytes(self) -> int:
        """If it is offloaded. Torch rounds each pinned block up to a power of two."""
        return 1 << (self.nbytes - 1).bit_length()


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
    freed_bytes: int = 0  # of outputs that the caller frees between forward and backward

    @property
    def seconds(self) -> float:
        """The step's time if everything is kept."""
        return sum(self.forward_seconds) + sum(stage.seconds for stage in self.stages)

    def stage_floors(self) -> list[int]:
        """What the first kernel of each stage needs, with the values that it reads."""
        first = [stage.first for stage in self.stages]
        for value in self.values:
            for at in value.reads:
                first[at] += value.nbytes
        return first

    @property
    def floor(self) -> int:
        """What its largest kernel needs, whatever is saved."""
        first = self.stage_floors()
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
    usage: Usage

    @property
    def peak_bytes(self) -> int:
        return self.usage.peak


@dataclass(frozen=True)
class Decision:
    """All that is needed to plan the same graphs the same way again."""

    is_chunked: bool
    problem: Problem
    solution: Solution
    room: Usage  # copies to and from the host may fill the memory up to this
    is_lowest: bool = False  # the solver found nothing under its target
    is_unfused: bool = False  # Inductor's horizontal fusion is off

    @property
    def drops_outputs(self) -> bool:
        """Whether it counts on the caller to free the large outputs before backward."""
        return bool(self.problem.freed_bytes)

    @property
    def seconds(self) -> float:
        return self.problem.seconds + self.solution.added_seconds
