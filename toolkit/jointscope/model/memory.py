"""What one graph allocates and frees. A point in time is the number of allocations made so far."""

from dataclasses import dataclass, field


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
