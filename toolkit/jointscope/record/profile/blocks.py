"""Follows each block of memory through a trace, and works out its role."""

import bisect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter

import torch

from jointscope.internals.trace import Event
from jointscope.measure import work
from jointscope.model.profile import Allocation, MemoryRole
from jointscope.record.profile.census import Census, Freed
from jointscope.record.profile.places import Place, Places
from jointscope.record.profile.spans import Timed


@dataclass(eq=False)
class Block:
    """`made` is None if it is older than the step, and `freed` if it outlives it."""

    nbytes: int
    role: MemoryRole | None = None
    place: Place = field(default_factory=Place)
    made: Event | None = None
    freed: Event | None = None
    is_used: bool = True


def follow(
    places: Places, census: Census, device: torch.device, names: Mapping[int, str], holders: set[int]
) -> list[Block]:
    """`holders` are the ids of the step's outermost modules and of its optimizers."""
    alive: dict[int | None, Block] = {}
    for (on, pointer), nbytes in census.blocks.items():
        if on == device:
            owner = census.owners.get((on, pointer))
            # A GPU's allocator counts everything. On the host, only what the step uses is its own.
            is_used = on.type != "cpu" or bool(owner and owner.holder in holders)
            place = Place(module=names.get(owner.module or 0) if owner else None)
            alive[pointer] = Block(nbytes, owner and owner.role, place, is_used=is_used)
    blocks = list(alive.values())
    for event in sorted(places.of, key=attrgetter("start")):
        place, change = places.of[event], event.value
        if event.kind == "memory" and change.device == device and change.nbytes > 0:
            blocks.append(Block(change.nbytes, "parameter" if place.in_fsdp else None, place, event))
            alive[change.pointer] = blocks[-1]
        elif event.kind == "memory" and change.device == device:
            _free(alive.pop(change.pointer, None), event)
        elif isinstance(change, Freed) and change.pointer in alive and not alive[change.pointer].made:
            _free(alive.pop(change.pointer), event)
        for operand in event.operands:
            is_gradient = event.name.endswith("AccumulateGrad") or (
                place.collective is event and place.phase == "backward" and "reduce" in event.name
            )
            if is_gradient and place.collective and operand.pointer not in alive and device.type == "cpu":
                blocks.append(
                    alive.setdefault(operand.pointer, Block(work.operand_bytes(operand)))
                )  # a bucket
            if used := alive.get(operand.pointer):
                used.is_used = True
                used.role = used.role or ("gradient" if is_gradient else None)
    blocks = [block for block in blocks if block.is_used]
    starts = (event.start for event, place in places.of.items() if event.kind == "backward")
    _assign_roles(blocks, places, sorted(starts))
    return blocks


def records(blocks: list[Block], spans: list[Timed], origin: int) -> tuple[Allocation, ...]:
    """Python runs ahead of a GPU, so each change is put at the time of the kernel that was launched next."""
    launches = sorted((span.launched, span.start) for span in spans)
    last = max((span.end for span in spans), default=origin)
    changes = sorted(
        {each for block in blocks for each in (block.made, block.freed) if each}, key=attrgetter("start")
    )
    times: dict[Event | None, float] = {}
    time = origin
    for event in changes:
        at = bisect.bisect(launches, (event.start,))
        time = max(time + 1, event.start, launches[at][1] if at < len(launches) else last)
        times[event] = (time - origin) / 1e9
    found = []
    for block in blocks:
        place, line = block.place, block.place.line
        found.append(
            Allocation(
                block.nbytes,
                block.role or "other",
                times.get(block.made, 0.0),
                times.get(block.freed),
                place.module,
                place.source,
                line.graph if line else None,
                line.nodes[0].name if line and line.nodes else None,
            )
        )
    return tuple(found)


def _free(block: Block | None, event: Event) -> None:
    if block:
        block.freed, block.is_used = event, True


def _assign_roles(blocks: list[Block], places: Places, backward_starts: list[int]) -> None:
    outliving = defaultdict(list)
    for block in blocks:
        if block.made:
            block.role = block.role or _role(block, block.made, places, backward_starts)
            if not block.freed:
                outliving[block.nbytes].append(block)
    # What the step leaves behind, such as its outputs, the step before has left too.
    for block in blocks:
        if not (block.made or block.role) and block.freed and outliving[block.nbytes]:
            twin = outliving[block.nbytes].pop()
            block.role, block.place = twin.role, twin.place


def _role(block: Block, made: Event, places: Places, backward_starts: list[int]) -> MemoryRole:
    place, freed = block.place, block.freed
    if place.phase == "optimizer":
        return "temporary" if freed else "optimizer"
    if place.backward and place.backward.name.endswith("AccumulateGrad"):
        return "gradient"
    if place.phase == "backward" and not place.recomputed:
        return "temporary" if freed and places.of[freed].phase == "backward" else "gradient"
    at = bisect.bisect(backward_starts, made.start)
    reaches_backward = at < len(backward_starts) and (not freed or backward_starts[at] < freed.start)
    if freed and places.of[freed].phase == "backward":
        return "saved"
    if freed and not reaches_backward:
        return "temporary"
    return "output" if place.phase == "forward" else "other"
