"""The explorer's JSON for one FX graph: a column for each node field, its folds and its colourings."""

import functools
from collections import Counter
from operator import attrgetter
from typing import Any

from jointscope.analysis import folding, links
from jointscope.analysis.folding import Fold
from jointscope.model.records import CALLER, Graph, Node, Region, Source, Stage, prominence
from jointscope.model.text import byte_size, count, duration, listed, percentage, tensor_type
from jointscope.view.colours import colours
from jointscope.view.graph_dot import STREAM_RULES, heading, role_of

_AS_RECORDED = (
    "name",
    "op",
    "kind",
    "computes",
    "phase",
    "stream",
    "module",
    "label",
    "fate",
    "origin",
    "partner",
    "kernels",
    "kernel_lines",
    "decomposed_from",
    "nbytes",
    "inputs",
    "waits_for",
    "races_with",
)
_COLOURED_BY = {"saved": "fate", "stream": "stream", "phase": "phase", "bytes": "nbytes", "module": "module"}


class Folded:
    """A region's graph at one stage, with its folds (collapsible groups of nodes) and their captions."""

    def __init__(self, region: Region, stage: Stage) -> None:
        self.graph: Graph = getattr(region, stage)
        self.region = region
        self.stage = stage
        self.sides = folding.fold(self.graph)
        self.open = set(folding.initially_open(self.sides))
        self.saved = _saved_bytes(region, stage)
        self._verb = "gets {} saved" if stage == "backward" else "saves {}"
        nodes = self.graph.nodes
        self._has_streams = any(node.stream for node in nodes)
        self._amounts = (
            [node.computes for node in nodes],
            [self.saved.get(node.name, 0) for node in nodes],
            [node.is_collective and "wait_tensor" not in node.op for node in nodes],
        )

    def lines(self, fold: Fold) -> list[str]:
        ops, nbytes, collectives = (sum(map(each.__getitem__, fold.nodes)) for each in self._amounts)
        copies = len(fold.parts) if fold.kind == "repeat" else 1
        nodes = map(self.graph.nodes.__getitem__, fold.nodes if self._has_streams else ())
        streams = sorted({node.stream or CALLER for node in nodes if node.computes})
        lines = [
            f"{copies} identical, {count(ops // copies, 'op')} each" if copies > 1 else count(ops, "op"),
            nbytes and self._verb.format(byte_size(nbytes)) + " in all" * (copies > 1),
            streams and f"on {listed(streams)}",
            collectives and count(collectives, "collective"),
        ]
        return [line for line in lines if isinstance(line, str)]


def graph_data(folded: Folded, seconds: dict[str, float] | None) -> dict[str, Any]:
    sources: dict[Source | None, int] = {}
    graph = folded.graph
    nodes = graph.nodes
    positions = {node.name: at for at, node in enumerate(nodes)}
    cached_type = functools.cache(tensor_type)

    def tree(fold: Fold) -> dict[str, Any]:
        parts = [tree(part) if isinstance(part, Fold) else part for part in fold.parts]
        caption = {"kind": fold.kind, "label": fold.label, "lines": folded.lines(fold)}
        return caption | {"parts": parts, "open": fold in folded.open}

    columns: dict[str, list[Any]] = {field: list(map(attrgetter(field), nodes)) for field in _AS_RECORDED} | {
        "role": list(map(role_of, nodes)),
        "type": [cached_type(node.dtype, node.shape) for node in nodes],
        "source": [sources.setdefault(node.source, len(sources)) for node in nodes],
        "heading": list(map(heading, nodes)),
        "notes": list(map(_notes, nodes)),
        "prominence": list(map(prominence, nodes)),
        "call": _calls(folded.region, nodes),
    }
    colourings = {each: _colouring(each, nodes, columns[field]) for each, field in _COLOURED_BY.items()}
    if seconds is not None:
        colourings["time"] = _colouring("time", nodes, columns["name"], seconds)
        for node, notes in zip(nodes, columns["notes"], strict=True):
            if node.computes and node.name in seconds:
                notes.append(("time of its kernels in a step", duration(seconds[node.name])))
    if any(node.error is not None for node in nodes):
        colourings["error"] = _colouring("error", nodes, [node.error for node in nodes])
    calls = links.launches(getattr(folded.region, f"{folded.stage}_code", None) or "")
    kernels = {kernel for node in nodes for kernel in node.kernels}
    return {
        "columns": columns,
        "sources": list(map(source_data, sources)),
        "sides": list(map(tree, folded.sides)),
        "outputs": [(positions[each.node], each.label) for each in graph.outputs if each.node in positions],
        "colourings": colourings,
        "launches": [(kernel, calls[kernel]) for kernel in sorted(kernels) if kernel in calls],
    }


def source_data(source: Source | None) -> dict[str, str] | None:
    if source is None:
        return None
    return {"place": str(source), "file": source.file, "in": source.function, "text": source.text}


def _calls(region: Region, nodes: tuple[Node, ...]) -> list[str | None]:
    """What the user called, for each node: an autograd.Function, or else the op that Dynamo traced."""
    traced = {node.name: node.op for node in region.dynamo.nodes if node.computes}
    functions = dict(enumerate(function.name for function in region.functions))
    return [
        functions.get(node.functions[-1]) if node.functions else traced.get(node.origin or "")
        for node in nodes
    ]


def _notes(node: Node) -> list[tuple[str, str]]:
    if not (
        node.stream_rule or node.eager_stream or node.hook or node.checkpoint_asks or node.error is not None
    ):
        return []
    notes = {
        "stream chosen": STREAM_RULES.get(node.stream_rule or ""),
        "in eager": node.eager_stream and f"on {node.eager_stream}",
        "error against eager": node.error is not None and percentage(node.error),
        "hook": node.hook and node.hook.name,
        "checkpoint": node.checkpoint_asks and f"asks to {node.checkpoint_asks} it",
    }
    return [(key, text) for key, text in notes.items() if text]


def _colouring(
    colouring: str, nodes: tuple[Node, ...], column: list[Any], seconds: dict[str, float] | None = None
) -> dict[str, Any]:
    examples = dict(zip(column, nodes, strict=True))
    chosen = colours(colouring, list(examples.values()), seconds)
    entries = list(chosen.legend)
    numbers = {key: entries.index(chosen.entry_of(node)) for key, node in examples.items()}
    return {"legend": list(chosen.legend.items()), "of": list(map(numbers.__getitem__, column))}


def _saved_bytes(region: Region, stage: Stage) -> Counter[str]:
    """The bytes of saved activations, by the name of the node in `stage` that produces them."""
    origins = {node.name: node.origin or "" for node in (region.joint or region.dynamo).nodes}
    found: Counter[str] = Counter()
    for each in region.saved:
        if each.kind == "activation":
            before_hooks = each.packs or each.node
            names = {"dynamo": origins.get(before_hooks, ""), "joint": before_hooks}
            found[names.get(stage, each.node)] += each.nbytes
    return found
