"""What eager autograd did around the compiled graphs: checkpointing, partial backwards and hooks."""

from dataclasses import dataclass, field
from typing import Literal

from jointscope.model.source import Source


@dataclass(frozen=True)
class BackwardCall:
    """A `backward()` or `grad()` call that recomputed a checkpointed function, `runs` times.

    `in_group` means inside a GraphExecGroup. `overlaps` means that an earlier call unpacked the same tensor.
    """

    source: Source | None
    runs: int
    in_group: bool = False
    variants: tuple[str, ...] = ()
    overlaps: bool = False
    failed: bool = False


@dataclass(frozen=True)
class Checkpoint:
    """An activation checkpoint in eager code. `times` counts the identical occurrences.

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
        """How often the function ran: once in forward, plus its recomputations."""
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
    """Autograd raised: for retain_graph=True with donated buffers, or for nested GraphExecGroups."""

    kind: Literal["donated", "nested"]
    region: str
    source: Source | None


@dataclass(frozen=True)
class BackwardError:
    """A backward call through a compiled region that raised, or for "constant" that gave no graph.

    `position` is that of an input for "carried", and of a saved tensor for "modified". `outputs` are those
    of the region that the call came through.
    """

    kind: Literal["double", "constant", "carried", "freed", "modified"]
    region: str = ""
    source: Source | None = None
    position: int | None = None
    outputs: tuple[int, ...] = ()
    eager_passes: bool = False  # the step was run eagerly too, and did not raise


@dataclass(frozen=True)
class HooksAround:
    """Saved tensor hooks ran outside a compiled region. `changes_tensors` is None until backward."""

    hook: str
    source: Source | None
    region: str
    changes_tensors: bool | None = None


@dataclass(frozen=True)
class Restrided:
    """An unpack hook returned the saved tensor at `position` with different strides."""

    hook: str
    source: Source | None
    region: str
    position: int
    expected: tuple[int, ...] = field(compare=False)
    got: tuple[int, ...] = field(compare=False)
