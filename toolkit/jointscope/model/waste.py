"""What a profile saw that the step does not need. Findings are made of these, and they are not saved."""

from dataclasses import dataclass

from jointscope.model.profile import Profile
from jointscope.model.source import Source


@dataclass(frozen=True)
class UnusedOutput:
    """A node that `run.regions[region].forward` returns, and that got no gradient.

    `zeros` and `values` index the profile's allocations: the made-up gradients, and the output itself.
    """

    region: int
    node: str
    zeros: tuple[int, ...]
    values: tuple[int, ...]
    seconds: float


@dataclass(frozen=True)
class DenseMask:
    """Attention that took `seconds` with a mask, and would take `ratio` of that without. None if unknown."""

    source: Source | None
    module: str | None
    shape: tuple[int, ...]
    calls: int
    is_causal: bool
    seconds: float
    ratio: float | None


@dataclass(frozen=True)
class Waste:
    """`eager` is the same step without torch.compile, and `is_slower` whether it won every timed step."""

    unused_outputs: tuple[UnusedOutput, ...] = ()
    dense_masks: tuple[DenseMask, ...] = ()
    eager: Profile | None = None
    is_slower: bool = False
