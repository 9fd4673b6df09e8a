"""What the gradient checks measured. Errors are relative, in the L2 norm."""

from dataclasses import dataclass
from typing import Literal

from jointscope.model.records import Source

# A gradient that is not contiguous: half of a wider tensor, with its dimensions reversed, or expanded.
Layout = Literal["sliced", "transposed", "stride-0"]


@dataclass(frozen=True)
class Mismatch:
    """A compiled stage disagrees with eager."""

    stage: str  # the last part of the compiler that ran, such as AOTAutograd or Inductor
    what: str  # such as "output 0" or "the gradient of x"
    error: float
    source: Source | None
    function: str | None = None
    cause: (
        Literal["reads strides", "aliases its result", "assumes a layout", "repeats an argument"] | None
    ) = None
    layout: Layout | None = None


@dataclass(frozen=True)
class WrongGradient:
    """A gradient disagrees with finite differences. `ratio` is set if it is off by a constant factor."""

    function: str
    argument: str
    error: float
    source: Source | None
    ratio: float | None = None
    locally_constant: bool = False  # forward is flat in the argument, yet the gradient is not zero
    ignored_outputs: tuple[int, ...] = ()  # outputs whose contribution to the gradient is missing


@dataclass(frozen=True)
class LayoutFault:
    """A backward's result depends on the strides of its incoming gradient, or it raises for some."""

    function: str
    layouts: tuple[Layout, ...]
    source: Source | None
    kernel: str | None
    raised: str | None = None


@dataclass(frozen=True)
class SavedOverwritten:
    function: str
    tensors: tuple[str, ...]
    source: Source | None
    kernel: str | None


Fault = Mismatch | WrongGradient | LayoutFault | SavedOverwritten
