"""The memory timeline, the lanes and the cudagraph tree, as the explorer takes them."""

import math
from collections.abc import Sequence
from typing import Any

from jointscope.analysis import lanes
from jointscope.analysis.timeline import Held, timeline
from jointscope.model.cudagraphs import CudaGraphs
from jointscope.model.records import CALLER, MeasuredKernel, Region
from jointscope.model.text import byte_size
from jointscope.view import memory_text, tree_text
from jointscope.view.colours import lane_fills

_MAX_POINTS = 700


def memory(region: Region) -> dict[str, Any] | None:
    if (found := timeline(region)) is None or not found.peak_bytes:
        return None
    totals, stride = found.totals, math.ceil(len(found.totals) / _MAX_POINTS)
    # The highest of each stretch, so that the peak stays.
    points = [
        max(range(start, min(start + stride, len(totals))), key=totals.__getitem__)
        for start in range(0, len(totals), stride)
    ]
    graphs = {"forward": region.forward, "backward": region.backward}
    names = {stage: {node.name for node in graph.nodes} for stage, graph in graphs.items() if graph}

    def link(held: Held | None) -> tuple[str, str] | None:
        stage = "backward" if held and held.start >= found.backward_starts else "forward"
        return (stage, held.node.name) if held and held.node.name in names[stage] else None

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
        "alive": [
            (byte_size(nbytes), held.role if held else "", label, link(held))
            for label, nbytes, held in memory_text.alive(found)
        ],
    }


def lanes_of(region: Region, kernels: Sequence[MeasuredKernel]) -> dict[str, Any] | None:
    if region.schedule is None:
        return None
    is_compiled = bool(region.schedule.compiled)
    commands = region.schedule.compiled or region.schedule.written
    fills = lane_fills(commands, kernels)
    rows = {name: row for row, name in enumerate(fills)}
    slots = lanes.plan(commands)
    critical = set(lanes.critical_path(slots))
    return {
        "as": "compiled" if is_compiled else "written",
        "streams": list(fills.items()),
        "plan": [
            {
                "row": rows.get(slot.command.stream or CALLER, 0),
                "start": slot.start,
                "end": slot.end,
                "text": slot.command.op,
                "begins": slot.command.action == "enter" and slot.command.phase,
                "node": (slot.command.phase if is_compiled else "dynamo", slot.command.node),
                "critical": at in critical,
                "awaits": slot.awaits,
                "lacks": slot.should_await,
            }
            for at, slot in enumerate(slots)
        ],
        "measured": [
            {
                "row": rows[each.stream],
                "start": each.start,
                "end": each.start + each.microseconds,
                "text": each.name,
            }
            for each in kernels
        ],
        "overlap": lanes.overlap(kernels),
    }


def tree(graphs: CudaGraphs) -> dict[str, Any]:
    boxes = tree_text.folded(graphs)
    places = {group[0].id: at for at, (_, group) in enumerate(boxes)}
    return {
        "boxes": [
            {
                "parent": None if parent is None else places[parent],
                "ids": [node.id for node in group],
                "region": group[0].compile_id,
                "phase": group[0].phase,
                "fill": tree_text.PHASES[group[0].phase],
                "lines": list(filter(None, tree_text.box_lines(group))),
                "inputs": [
                    (
                        each.name,
                        each.role + ", since it is misaligned" * each.misaligned,
                        byte_size(each.nbytes),
                    )
                    for each in group[0].inputs
                ],
            }
            for parent, group in boxes
        ],
        "events": [
            (each.step, each.repeats, each.recording, tree_text.call_row(each)) for each in graphs.events
        ],
        "columns": tree_text.CALL_COLUMNS,
        "kinds": tree_text.KINDS,
    }
