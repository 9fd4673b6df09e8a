"""What one graph allocates and frees. A point in time is the number of allocations made so far."""

from dataclasses import dataclass, field

from jointscope.model.profile import StepPhase
from jointscope.model.source import Source


@dataclass(frozen=True)
class Block:
    """One allocation. `freed` is None if it outlives the graph, as the outputs named in `returned_as`."""

    node: str
    nbytes: int
    freed: int | None = None
    returned_as: tuple[str, ...] = ()


@dataclass(frozen=True)
class Allocations:
    """With `fused`, they are read from Inductor's code. Otherwise each op allocates its own result."""

    blocks: tuple[Block, ...]
    inputs_freed: dict[str, int] = field(hash=False)
    fused: bool = False


@dataclass(frozen=True)
class Holder:
    """A variable, and the bytes of the tensors that it holds. `name` is None for a tensor in no variable."""

    name: str | None
    nbytes: int
    tensor_type: str  # of its largest
    tensors: int = 1
    histories: int = 0  # how many of them have an autograd graph


@dataclass(frozen=True)
class OutOfMemory:
    """What was alive on `device` when an allocation of `asked` bytes failed. Each storage counts once."""

    device: str
    asked: int | None
    phase: StepPhase
    source: Source | None
    in_compiled_code: bool
    parameters: int
    gradients: int
    optimizer: int
    holders: tuple[Holder, ...]  # of the other tensors, largest first
    # Only a GPU's allocator has these counts.
    allocated: int | None = None
    reserved: int = 0
    used_by_others: int = 0
    capacity: int = 0
    was_caught: bool = False
