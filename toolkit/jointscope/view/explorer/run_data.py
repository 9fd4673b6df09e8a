"""The explorer's JSON for a run. A link to a node is its region's index, its stage and its name."""

import base64
import gc
import gzip
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import zip_longest
from typing import Any, get_args

from jointscope.analysis import links, step_time
from jointscope.model.records import (
    STAGES,
    Finding,
    Function,
    Phase,
    Run,
    Stage,
    fullest_graph,
    fullest_stage,
    prominence,
)
from jointscope.model.text import count
from jointscope.view import function_steps, summary
from jointscope.view.explorer import chart_data, step_data
from jointscope.view.explorer.graph_data import Folded, graph_data, source_data
from jointscope.view.saved_tables import Grouping, checkpoint_table, saved_table
from jointscope.view.table import Table

_MOVED = {"offload": "offloaded", "compress": "compressed"}


def packed(part: Callable[[Run], object], run: Run) -> str:
    """`first_part` or `rest` as gzipped JSON in base64, so that no text of the user's is read as HTML."""
    with ExitStack() as stack:
        if gc.isenabled():  # collecting would take a third of the time, and nothing here makes a cycle
            gc.disable()
            stack.callback(gc.enable)
        text = json.dumps(part(run), separators=(",", ":"), check_circular=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=2, mtime=0)).decode()


def first_part(run: Run) -> dict[str, Any]:
    """All but each region's code and other stages, which come later so that the explorer shows sooner."""
    overview = [chart_data.row(summary.region_row(each), region=at) for at, each in enumerate(run.regions)]
    return {
        "headline": summary.headline(run),
        "largest": summary.largest_parts(run),
        "step": run.profile and step_data.step(run.profile, run.regions),
        "overview": {"header": summary.COLUMNS, "rows": overview},
        "remarks": list(summary.remarks(run)),
        "eager": list(_ran_eagerly(run)),
        "checkpoints": run.checkpoints and _table(checkpoint_table(run.checkpoints)),
        "findings": [_finding(each, run) for each in run.findings],
        "unchecked": run.unchecked,
        "peak": run.peak_bytes,
        "regions": [_region(run, at) for at in range(len(run.regions))],
        "functions": list(_functions(run)),
        "tree": chart_data.tree(run.cudagraphs),
    }


def _table(table: Table) -> dict[str, Any]:
    rows = [chart_data.row(cells, node=node) for cells, node in zip_longest(table.rows, table.nodes)]
    return {"title": table.title, "header": table.header, "rows": rows}


def _graph(run: Run, index: int, stage: Stage) -> dict[str, Any]:
    return graph_data(Folded(run.regions[index], stage), step_time.node_seconds(run, index, stage))


def _region(run: Run, index: int) -> dict[str, Any]:
    region = run.regions[index]
    stage = fullest_stage(region)
    choices = region.plan.choices if region.plan else ()
    return {
        "title": f"{region.compile_id} {region.name}",
        "index": index,
        "id": region.compile_id,
        "classes": list(region.module_classes.items()),
        "fullest": stage,
        "size": len(fullest_graph(region).nodes),
        "graphs": {stage: _graph(run, index, stage)},
        "listings": {},
        "code": {},
        "reasons": [(each.packs or each.node, each.reason) for each in (*region.recomputed, *region.saved)],
        "moved": [
            (name, _MOVED[each.action]) for each in choices if each.action in _MOVED for name in each.nodes
        ],
        "saved": region.backward and {by: _table(saved_table(region, by)) for by in get_args(Grouping)},
        "memory": chart_data.memory(region),
        "lanes": chart_data.lanes_of(region, run.measured_kernels),
    }


def rest(run: Run) -> list[dict[str, Any]]:
    """What `first_part` leaves out, for each region."""
    found = []
    for index, region in enumerate(run.regions):
        stages = [stage for stage in STAGES if getattr(region, stage)]
        graphs = {each: _graph(run, index, each) for each in stages if each != fullest_stage(region)}
        listings = {stage: getattr(region, stage).code for stage in stages}
        code = {"forward": region.forward_code, "backward": region.backward_code}
        found.append({"graphs": graphs, "listings": listings, "code": code})
    return found


def _finding(finding: Finding, run: Run) -> dict[str, Any]:
    data = vars(finding) | {"source": source_data(finding.source), "inside": source_data(finding.inside)}
    if found := links.node_of(finding, run.regions):
        number, node = found
        data["link"] = number, fullest_stage(run.regions[number]), node.name
        data["exact"] = bool(node.functions) or str(node.source) == str(finding.source)
    return data


def _ran_eagerly(run: Run) -> Iterator[str]:
    if any(each.code == "compile-error" for each in run.findings):
        yield "Not known, since a compile failed. The regions above have the stages that they reached."
        return
    if not run.regions:
        yield "No compiled graph was seen."
    for each in run.findings:
        if each.code == "graph-break" and not each.function:
            yield f"{each.source}  {each.source.text}" if each.source else each.message
        if "eagerly" in each.message and each.code in ("graph-break", "recompile") and not each.function:
            yield each.message.rpartition(". ")[2]
    for function in run.uncaptured:
        yield f"{function.name}, a Function that Dynamo did not capture"
    yield from (gap.partition(",")[0] + "." for gap in run.unchecked if " ran eagerly, " in gap)


def _functions(run: Run) -> Iterator[dict[str, Any]]:
    """One entry for each autograd.Function and call site."""
    calls: list[tuple[Function, int | None, int]] = [
        (function, number, at)
        for number, region in enumerate(run.regions)
        for at, function in enumerate(region.functions)
    ]
    calls += [(function, None, 0) for function in run.uncaptured]
    unlisted = Counter((function.name, function.source) for function, _, _ in calls)
    for function, number, at in calls:
        if times := unlisted.pop((function.name, function.source), 0):
            region = None if number is None else run.regions[number]
            stage = fullest_stage(region) if region else "dynamo"
            nodes = getattr(region, stage).nodes if region else ()
            own = [node for node in nodes if at in node.functions and node.computes]
            phases = {phase: [node for node in own if node.phase == phase] for phase in get_args(Phase)}
            best = {phase: max(its, key=prominence).name for phase, its in phases.items() if its}
            state = f"the first of {count(times, 'call')}" if times > 1 else "called once"
            yield {
                "title": function.name + f" at {function.source}" * bool(function.source),
                "state": state if region else "not captured",
                "steps": function_steps.steps(function, region, at, draws=False),
                "links": [(phase, (number, stage, name)) for phase, name in best.items()],
            }
