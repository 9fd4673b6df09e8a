"""The live memory of a region over one forward and backward. Time is counted in allocations."""

import itertools
from dataclasses import dataclass
from typing import Literal, get_args

from jointscope.model.memory import Allocations, Block
from jointscope.model.records import Node, Phase, Region

Role = Literal["saved", "output", "gradient", "recomputed", "temporary"]
ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True)
class LiveBlock:
    """One block of memory, alive from allocation number `start` until before number `end`."""

    node: Node
    role: Role
    nbytes: int
    start: int
    end: int


@dataclass(frozen=True)
class Timeline:
    blocks: tuple[LiveBlock, ...]
    backward_starts: int
    levels: dict[Role, list[int]]
    totals: list[int]
    peak_bytes: int
    peak_at: int
    fused: bool

    @property
    def at_peak(self) -> tuple[LiveBlock, ...]:
        alive = (each for each in self.blocks if each.start <= self.peak_at < each.end)
        return tuple(sorted(alive, key=lambda each: -each.nbytes))

    @property
    def peak_phase(self) -> Phase:
        return "forward" if self.peak_at < self.backward_starts else "backward"


def timeline(region: Region) -> Timeline | None:
    """None where the run has no record of the region's allocations."""
    forward = region.allocations.get("forward")
    backward = region.allocations.get("backward")
    if forward is None or region.forward is None:
        return None
    backward_nodes = {node.name: node for node in region.backward.nodes} if region.backward else {}
    forward_nodes = {node.name: node for node in region.forward.nodes}
    outputs = {output.node for output in region.forward.outputs}
    return build_timeline(forward, backward, forward_nodes, backward_nodes, outputs)


def build_timeline(
    forward: Allocations,
    backward: Allocations | None,
    forward_nodes: dict[str, Node],
    backward_nodes: dict[str, Node],
    outputs: set[str],
) -> Timeline:
    """The nodes only label the blocks and may be missing, except for the tangents, which give sizes."""
    tangents = [node for node in backward_nodes.values() if node.kind == "tangent"]
    forward_end = len(forward.blocks)
    offset = forward_end + len(tangents)
    end = offset + (len(backward.blocks) if backward else 0)

    def freed_by_backward(*names: str) -> int:
        freed = backward.inputs_freed if backward else {}
        return max(offset + freed[name] if name in freed else end for name in names)

    blocks = []
    for at, block in enumerate(forward.blocks):
        node = _node(forward_nodes, block)
        if not block.returned_as:
            blocks.append(LiveBlock(node, "temporary", block.nbytes, at, block.freed or forward_end))
        elif outputs & {*block.returned_as} or not backward:
            blocks.append(LiveBlock(node, "output", block.nbytes, at, end))
        else:
            blocks.append(LiveBlock(node, "saved", block.nbytes, at, freed_by_backward(*block.returned_as)))
    for at, node in enumerate(tangents, forward_end):
        blocks.append(LiveBlock(node, "gradient", node.nbytes or 0, at, end))  # autograd never frees it
    for at, block in enumerate(backward.blocks if backward else (), offset):
        node = _node(backward_nodes, block)
        role: Role = "recomputed" if node.fate == "recomputed" else "temporary"
        freed = end if block.freed is None else offset + block.freed
        blocks.append(LiveBlock(node, "gradient" if block.returned_as else role, block.nbytes, at, freed))
    deltas = {role: [0] * (end + 1) for role in ROLES}
    for each in blocks:
        deltas[each.role][each.start] += each.nbytes
        deltas[each.role][each.end] -= each.nbytes
    levels = {role: list(itertools.accumulate(delta[:-1])) for role, delta in deltas.items()}
    totals = list(map(sum, zip(*levels.values(), strict=True))) or [0]
    fused = forward.fused and (backward is None or backward.fused)
    return Timeline(tuple(blocks), forward_end, levels, totals, max(totals), totals.index(max(totals)), fused)


def _node(nodes: dict[str, Node], block: Block) -> Node:
    known = (nodes[name] for name in (*block.returned_as, block.node) if name in nodes)
    return next(known, None) or Node(block.node, "a buffer of Inductor's")
