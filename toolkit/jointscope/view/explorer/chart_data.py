"""The explorer's JSON for table rows, the memory timeline, the stream lanes and the cudagraph tree."""

import math
from collections.abc import Sequence
from typing import Any

from jointscope.analysis import lanes
from jointscope.analysis.timeline import LiveBlock, timeline
from jointscope.model.cudagraphs import CudaGraphs, GraphInput
from jointscope.model.records import CALLER, MeasuredKernel, Node, Region
from jointscope.model.text import byte_size, tensor_type
from jointscope.view import cudagraph_tree, memory_text
from jointscope.view.colours import lane_fills
from jointscope.view.table import Quantity

_MAX_POINTS = 700


def row(cells: Sequence[str], **extra: object) -> dict[str, Any]:
    """A table's row: the text of each cell, and the number to sort it by if it has one."""
    numbers = [cell.number if isinstance(cell, Quantity) else None for cell in cells]
    return {"cells": cells, "numbers": numbers, **extra}


def memory(region: Region) -> dict[str, Any] | None:
    if (found := timeline(region)) is None or not found.peak_bytes:
        return None
    totals = found.totals
    stride = math.ceil(len(totals) / _MAX_POINTS)
    # Downsample to the highest point of each interval, which keeps the peak.
    points = [
        max(range(start, min(start + stride, len(totals))), key=totals.__getitem__)
        for start in range(0, len(totals), stride)
    ]
    graphs = {"forward": region.forward, "backward": region.backward}
    names = {stage: {node.name for node in graph.nodes} for stage, graph in graphs.items() if graph}

    def link(block: LiveBlock) -> tuple[str, str] | None:
        stage = "backward" if block.start >= found.backward_starts else "forward"
        return (stage, block.node.name) if block.node.name in names[stage] else None

    def alive_row(label: str, nbytes: int, block: LiveBlock) -> dict[str, Any]:
        return row((label, Quantity(byte_size(nbytes), nbytes), block.role), node=link(block))

    groups = [(label, nbytes, block) for label, nbytes, block in memory_text.alive(found) if block]
    grouped = {(block.role, block.node.source, block.nbytes) for _, _, block in groups}
    others = [each for each in found.at_peak if (each.role, each.node.source, each.nbytes) not in grouped]
    return {
        "peak": found.peak_bytes,
        "peakAt": (found.peak_at // stride + 0.5) / len(points),
        "phase": found.peak_phase,
        "backwardAt": found.backward_starts / len(totals),
        "estimate": region.backend == "inductor" and not found.fused,
        "levels": [
            (role, memory_text.FILLS[role], [level[at] for at in points])
            for role, level in found.levels.items()
            if any(level)
        ],
        "alive": [alive_row(*group) for group in groups],
        "others": [
            alive_row(_tensor_label(each.node), each.nbytes, each)
            for each in sorted(others, key=lambda each: -each.nbytes)
        ],
    }


def _tensor_label(node: Node) -> str:
    return (tensor_type(node.dtype, node.shape) or node.name) + f" at {node.source}" * bool(node.source)


def lanes_of(region: Region, kernels: Sequence[MeasuredKernel]) -> dict[str, Any] | None:
    if region.schedule is None:
        return None
    is_compiled = bool(region.schedule.compiled)
    commands = region.schedule.compiled or region.schedule.written
    fills = lane_fills(commands, kernels)
    rows = {name: row for row, name in enumerate(fills)}
    slots = lanes.plan(commands)
    critical = set(lanes.critical_path(slots))

    def bar(stream: str | None, start: float, end: float, text: str) -> dict[str, Any]:
        return {"row": rows.get(stream or CALLER, 0), "start": start, "end": end, "text": text}

    return {
        "as": "compiled" if is_compiled else "written",
        "streams": list(fills.items()),
        "plan": [
            {
                **bar(slot.command.stream, slot.start, slot.end, slot.command.op),
                "begins": slot.command.action == "enter" and slot.command.phase,
                "node": (slot.command.phase if is_compiled else "dynamo", slot.command.node),
                "critical": at in critical,
                "waits": slot.awaits,
                "missing": slot.should_await,
            }
            for at, slot in enumerate(slots)
        ],
        "measured": [
            bar(each.stream, each.start, each.start + each.microseconds, each.name) for each in kernels
        ],
        "overlap": lanes.overlap(kernels),
    }


def tree(graphs: CudaGraphs) -> dict[str, Any]:
    boxes = cudagraph_tree.folded(graphs)
    places = {group[0].id: at for at, (_, group) in enumerate(boxes)}
    return {
        "boxes": [
            {
                "parent": None if parent is None else places[parent],
                "ids": [node.id for node in group],
                "region": group[0].compile_id,
                "phase": group[0].phase,
                "fill": cudagraph_tree.PHASES[group[0].phase],
                "lines": list(filter(None, cudagraph_tree.box_lines(group))),
                "inputs": list(map(_input_row, group[0].inputs)),
            }
            for parent, group in boxes
        ],
        "events": [
            row(
                cudagraph_tree.call_row(each), first=each.step, repeats=each.repeats, recording=each.recording
            )
            for each in graphs.events
        ],
        "columns": cudagraph_tree.CALL_COLUMNS,
        "kinds": cudagraph_tree.KINDS,
    }


def _input_row(each: GraphInput) -> dict[str, Any]:
    role = each.role + ", since it is misaligned" * each.misaligned
    return row((each.name, role, Quantity(byte_size(each.nbytes), each.nbytes)))
