"""Maps nodes between a region's stages, and extracts the subgraph of a module or a Function call."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from jointscope.model.records import (
    STAGES,
    Finding,
    Graph,
    Node,
    Output,
    Region,
    Source,
    Stage,
    frame_name,
    fullest_graph,
)

AnyGraph = TypeVar("AnyGraph", bound=Graph)
_CALL = re.compile(r"\s+(?:\w+ = )?([\w.]+?)(?:\.run)?\(")


def same_op(region: Region, node: Node) -> dict[Stage, tuple[Node, ...]]:
    """For a Dynamo node, all that it was lowered to. For any other, itself and its Dynamo node."""
    is_dynamo = node in region.dynamo.nodes

    def matches(stage: Stage, other: Node) -> bool:
        if node.label and not node.computes and other.label == node.label:
            return True
        if stage == "dynamo":
            return other.name == node.origin
        if is_dynamo:
            return other.origin == node.name
        return other.name == node.name and (other.op == node.op or "saved" in (other.kind, node.kind))

    graphs: dict[Stage, Graph | None] = {stage: getattr(region, stage) for stage in STAGES}
    return {
        stage: tuple(other for other in graph.nodes if matches(stage, other)) if graph else ()
        for stage, graph in graphs.items()
    }


def node_of(finding: Finding, regions: Sequence[Region]) -> tuple[int, Node] | None:
    """The index of a finding's region, and the node that matches it best, or else that frame's last."""
    words = set(re.findall(r"\w+", finding.message))
    line = finding.source or Source("", 0)

    def evidence(node: Node, calls: set[int]) -> tuple[bool, ...]:
        source = node.source or Source("none", 0)
        is_on_line = (source.file, source.line) == (line.file, line.line)
        return (
            is_on_line,
            not calls.isdisjoint(node.functions),
            is_on_line and finding.code == "stream-race" and bool(node.races_with),
            is_on_line and (node.name == finding.node if finding.node else node.name in words),
            bool(finding.function) and f"{finding.function}.apply" in source.text,
        )

    candidates: list[tuple[tuple[int, ...], int, Node]] = []
    for number, region in enumerate(regions):
        calls = {at for at, each in enumerate(region.functions) if each.name == finding.function}
        name = frame_name(region)
        is_named = finding.message.startswith((f"The graph of {name} breaks", f"{name} was"))
        region_rank = number if finding.code == "recompile" else -number
        for at, node in enumerate(fullest_graph(region).nodes):
            if node.computes and (any(score := evidence(node, calls)) or is_named):
                node_rank = node.phase == "forward", not node.is_view, -at if any(score) else at
                candidates.append(((*score, is_named, region_rank, *node_rank), number, node))
    return max(candidates, key=lambda each: each[0])[1:] if candidates else None


def within_module(graph: AnyGraph, module: str) -> AnyGraph:
    """The nodes of `module` and its children."""
    inside = {node.name for node in graph.nodes if node.module and f"{node.module}.".startswith(f"{module}.")}
    if not inside:
        known = ", ".join(list(dict.fromkeys(node.module for node in graph.nodes if node.module))[:8])
        raise ValueError(
            f"No node of this graph is in module {module!r}. Its modules include: {known or 'none'}."
        )
    return replace(_subgraph(graph, inside), title=f"{graph.title}: {module}")


def _subgraph(graph: AnyGraph, inside: set[str]) -> AnyGraph:
    """The nodes named in `inside`, with an input or output for each edge that crosses the boundary."""
    read = {name for node in graph.nodes if node.name in inside for name in node.inputs}
    nodes = tuple(
        node if node.name in inside or not node.computes else _as_input(node)
        for node in graph.nodes
        if node.name in inside or node.name in read
    )
    leaving = {
        name: Output(name, f"to {node.module or node.name}")
        for node in graph.nodes
        for name in node.inputs
        if name in inside and node.name not in inside and node.computes
    }
    return replace(
        graph,
        nodes=nodes,
        outputs=(*(each for each in graph.outputs if each.node in inside), *leaving.values()),
    )


def _as_input(node: Node) -> Node:
    return replace(node, kind="input", inputs=(), waits_for=(), label=f"from {node.module or node.name}")


def lowered_nodes(region: Region, number: int) -> Graph | None:
    """The part of the joint or inference graph that comes from `region.functions[number]`."""
    graph = region.joint or region.forward
    if graph is None:
        return None
    inside = {node.name for node in graph.nodes if number in node.functions and node.computes}
    return replace(_subgraph(graph, inside), title=f"{region.functions[number].name} in the {graph.title}")


def needed_by_backward(region: Region, number: int) -> set[str]:
    """The nodes that the call's backward reads, directly or through recomputed nodes."""
    nodes = region.backward.nodes if region.backward else ()
    needed: set[str] = set()
    for node in reversed(nodes):
        is_recomputed = node.fate == "recomputed"
        if node.name in needed if is_recomputed else node.computes and number in node.functions:
            needed.update(node.inputs)
    return needed


def launches(code: str) -> dict[str, list[int]]:
    """The lines of Inductor's code for one graph that call each name, numbered from 1."""
    found = defaultdict(list)
    for number, line in enumerate(code.split("\n"), 1):
        if call := _CALL.match(line):
            found[call[1]].append(number)
    return found


def launch_lines(graph: Graph | None, code: str | None, number: int) -> list[str]:
    """The lines of Inductor's `code` that launch the kernels of Function call `number`."""
    if graph is None or code is None:
        return []
    calls, lines = launches(code), code.split("\n")
    numbers: set[int] = set()
    for node in graph.nodes:
        if number in node.functions and node.fate != "recomputed":
            # A run file before version 6 has only the names, which other calls may share.
            numbers.update(node.kernel_lines or (at for kernel in node.kernels for at in calls[kernel]))
    return [lines[at - 1].strip() for at in sorted(numbers) if at <= len(lines)]
