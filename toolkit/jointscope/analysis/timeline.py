"""A region's memory over one forward and one backward."""

import itertools
from dataclasses import dataclass
from typing import Literal, get_args

from jointscope.model.memory import Allocations
from jointscope.model.records import Node, Phase, Region

Role = Literal["saved", "output", "gradient", "recomputed", "temporary"]
ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True)
class Held:
    """One block of memory, alive from allocation number `start` until before number `end`."""

    node: Node
    role: Role
    nbytes: int
    start: int
    end: int


@dataclass(frozen=True)
class Timeline:
    blocks: tuple[Held, ...]
    backward_starts: int
    levels: dict[Role, list[int]]
    totals: list[int]
    peak_bytes: int
    peak_at: int
    fused: bool

    @property
    def at_peak(self) -> tuple[Held, ...]:
        alive = (each for each in self.blocks if each.start <= self.peak_at < each.end)
        return tuple(sorted(alive, key=lambda each: -each.nbytes))

    @property
    def peak_phase(self) -> Phase:
        return "forward" if self.peak_at < self.backward_starts else "backward"


def timeline(region: Region) -> Timeline | None:
    """None where the run has no record of the region's allocations."""
    first, second = region.allocations.get("forward"), region.allocations.get("backward")
    if first is None or region.forward is None:
        return None
    late = {node.name: node for node in region.backward.nodes} if region.backward else {}
    early = {node.name: node for node in region.forward.nodes}
    return build_timeline(first, second, early, late, {output.node for output in region.forward.outputs})


def build_timeline(
    first: Allocations,
    second: Allocations | None,
    early: dict[str, Node],
    late: dict[str, Node],
    outputs: set[str],
) -> Timeline:
    """`early` and `late` have the nodes of forward and of backward, of which only the tangents are needed."""
    tangents = [node for node in late.values() if node.kind == "tangent"]
    middle = len(first.blocks)
    offset = middle + len(tangents)
    end = offset + (len(second.blocks) if second else 0)

    def freed_by_backward(*names: str) -> int:
        freed = second.inputs_freed if second else {}
        return max(offset + freed[name] if name in freed else end for name in names)

    blocks = []
    for at, block in enumerate(first.blocks):
        node = _node(early, (*block.returned_as, block.node))
        if not block.returned_as:
            blocks.append(Held(node, "temporary", block.nbytes, at, block.freed or middle))
        elif outputs & {*block.returned_as} or not second:
            blocks.append(Held(node, "output", block.nbytes, at, end))
        else:
            blocks.append(Held(node, "saved", block.nbytes, at, freed_by_backward(*block.returned_as)))
    for at, node in enumerate(tangents, middle):
        blocks.append(Held(node, "gradient", node.nbytes or 0, at, end))  # autograd holds it throughout
    for at, block in enumerate(second.blocks if second else (), offset):
        node = _node(late, (*block.returned_as, block.node))
        role: Role = (
            "gradient" if block.returned_as else "recomputed" if node.fate == "recomputed" else "temporary"
        )
        blocks.append(
            Held(node, role, block.nbytes, at, end if block.freed is None else offset + block.freed)
        )
    changes = {role: [0] * (end + 1) for role in ROLES}
    for each in blocks:
        changes[each.role][each.start] += each.nbytes
        changes[each.role][each.end] -= each.nbytes
    levels = {role: list(itertools.accumulate(change[:-1])) for role, change in changes.items()}
    totals = list(map(sum, zip(*levels.values(), strict=True))) or [0]
    fused = first.fused and (second is None or second.fused)
    return Timeline(tuple(blocks), middle, levels, totals, max(totals), totals.index(max(totals)), fused)


def _node(nodes: dict[str, Node], names: tuple[str, ...]) -> Node:
    found = next((nodes[name] for name in names if name in nodes), None)
    return found or Node(names[-1], "a buffer of Inductor's")
