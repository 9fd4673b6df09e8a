"""What makes a step wrong besides its arithmetic: writes, declarations, late hooks and random numbers."""

from dataclasses import dataclass
from typing import Literal

from jointscope.model.frames import Failure
from jointscope.model.source import Source


@dataclass(frozen=True)
class GradientOverwritten:
    """`harms` is a result that changes by `error` once the gradient is protected from the write."""

    function: str | None  # None for a tensor hook
    source: Source | None
    kernel: str | None
    switch: str | None  # an argument of forward such as `in_place`
    harms: str | None = None
    error: float = 0.0


@dataclass(frozen=True)
class StageRaised:
    """Eager runs the step, and `stage` does not."""

    stage: str
    failure: Failure


@dataclass(frozen=True)
class StateMismatch:
    """The step changes these tensors differently. The other fields are about the first of them."""

    stage: str
    tensors: tuple[str, ...]
    changed_by: Literal["eager", "compiled", "both"]
    source: Source | None
    custom_op: str | None = None
    repeated_in_backward: bool = False


@dataclass(frozen=True)
class GradientPresence:
    """`.grad` is None on one side only. `region` is set if it comes from an unused output of that region."""

    stage: str
    tensors: tuple[str, ...]
    compiled: Literal["None", "zero", "NaN"]
    source: Source | None
    region: str | None = None


@dataclass(frozen=True)
class OpDeclaration:
    """`differs_from` is the declaration that the custom op `op` does not keep to."""

    op: str
    differs_from: Literal["mutations", "aliasing", "fake", "autograd"]
    detail: str
    source: Source | None


@dataclass(frozen=True)
class StaleModule:
    """A graph has `module` inlined without its `hook`, or with a `forward` that its class has no longer."""

    module: str
    change: Literal["hook", "global hook", "forward"]
    hook: str
    source: Source | None


@dataclass(frozen=True)
class Unfrozen:
    """A graph that was compiled while these parameters were frozen still runs, though they are no longer."""

    parameters: tuple[str, ...]
    source: Source | None


@dataclass(frozen=True)
class BackwardAutocast:
    """The dtypes of a matmul and of its compiled backward."""

    forward: str
    backward: str
    source: Source | None


@dataclass(frozen=True)
class Redrawn:
    """Backward draws again, in the compiled `region` or else in the eager checkpoint around `name`."""

    name: str
    source: Source | None
    region: str | None = None
    generator: str | None = None  # one that torch's checkpoint never restores
