"""What one graph allocates and frees. Time is the number of blocks that it has made so far."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Block:
    """`freed` is None for one that outlives the graph, as the values named in `returned_as`."""

    node: str
    nbytes: int
    freed: int | None = None
    returned_as: tuple[str, ...] = ()


@dataclass(frozen=True)
class Allocations:
    """With `fused`, they are those of Inductor's code. Otherwise each op of the graph has its own."""

    blocks: tuple[Block, ...]
    inputs_freed: dict[str, int] = field(hash=False)
    fused: bool = False
