"""What the gradient checks measured. Errors are relative, in the L2 norm."""

from dataclasses import dataclass, field
from typing import Literal

from jointscope.model.records import Phase, Source

# A gradient that is not contiguous: half of a wider tensor, with its dimensions reversed, or expanded.
Layout = Literal["sliced", "transposed", "stride-0"]
Doubt = Literal["unclear", "hidden", "fused"]
# Relative errors by line, module, phase and node. Without a node, the largest on that line.
LineErrors = dict[tuple[Source | None, str | None, Phase, str | None], float]


@dataclass(frozen=True)
class Statistics:
    """The first three are of the finite elements that are not masked."""

    mean: float
    deviation: float
    largest: float  # in magnitude
    nans: int
    infinities: int
    count: int


@dataclass(frozen=True)
class Divergence:
    """The first op of eager's whose result compiled code does not have. In backward, an autograd node.

    It is in doubt if the error grows with no clear jump, if the ops of `others` have no results that could
    be compared, or if the mismatch goes when values inside fused kernels are read.
    """

    op: str
    phase: Phase
    source: Source | None
    module: str | None
    error: float
    input_error: float
    eager: Statistics
    compiled: Statistics
    doubt: Doubt | None = None
    others: tuple[Source, ...] = ()


@dataclass(frozen=True)
class NanOrigin:
    """The compiled op that made a NaN, and the region's outputs whose gradients it depends on."""

    op: str
    phase: Phase
    source: Source | None
    module: str | None
    infinity_from: str | None  # the op that made an infinity among its inputs
    outputs: dict[int, Source | None] = field(hash=False)
    unused: bool  # those outputs' gradients are zero


@dataclass(frozen=True)
class Diagnosis:
    """`setting` made the mismatch go, and those in `tried` did not."""

    first: Divergence | None = None
    nan: NanOrigin | None = None
    errors: LineErrors = field(default_factory=dict, hash=False)
    setting: str | None = None
    tried: tuple[str, ...] = ()
    float64_errors: tuple[float, float] | None = None  # eager's, and the compiled result's
    custom_ops: tuple[str, ...] = ()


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
    diagnosis: Diagnosis = field(default_factory=Diagnosis)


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
