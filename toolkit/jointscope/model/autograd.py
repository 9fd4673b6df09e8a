"""What eager autograd did around the compiled graphs."""

from dataclasses import dataclass, field
from typing import Literal

from jointscope.model.source import Source


@dataclass(frozen=True)
class BackwardCall:
    """A call of `backward()` or `grad()` that needed a checkpointed region, and how often it ran that.

    `overlaps` is whether it wanted a tensor that an earlier call had taken.
    """

    source: Source | None
    runs: int
    in_group: bool = False
    variants: tuple[str, ...] = ()
    overlaps: bool = False
    failed: bool = False


@dataclass(frozen=True)
class Checkpoint:
    """A region of eager code under `checkpoint`, which went this way `times` times.

    `variants` are the compile ids of the compiled code that its forward called.
    """

    name: str
    source: Source | None
    reentrant: bool = False
    variants: tuple[str, ...] = ()
    backward_calls: tuple[BackwardCall, ...] = ()
    times: int = 1

    @property
    def runs(self) -> int:
        """Once in forward, and then in its backward calls."""
        return 1 + sum(call.runs for call in self.backward_calls)


@dataclass(frozen=True)
class PartialBackward:
    """A backward call that wanted only some of the gradients of a compiled region."""

    region: str
    source: Source | None
    wanted: int
    computed: int
    retains: bool


@dataclass(frozen=True)
class Refusal:
    """Torch raised: for a retained graph whose buffers are donated, or for a group within a group."""

    kind: Literal["donated", "nested"]
    region: str
    source: Source | None


@dataclass(frozen=True)
class HooksAround:
    """Python hooks were set when a compiled region saved its tensors. Backward tells whether they matter."""

    hook: str
    source: Source | None
    region: str
    changes_tensors: bool | None = None


@dataclass(frozen=True)
class Restrided:
    """Hooks gave the saved tensor at `position` back with other strides."""

    hook: str
    source: Source | None
    region: str
    position: int
    expected: tuple[int, ...] = field(compare=False)
    got: tuple[int, ...] = field(compare=False)
