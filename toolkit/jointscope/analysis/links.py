"""Follows one op through the stages of a region, and cuts a graph down to a part."""

import re
from collections.abc import Iterator, Sequence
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
    fullest_graph,
)

AnyGraph = TypeVar("AnyGraph", bound=Graph)


def same_op(region: Region, node: Node) -> dict[Stage, tuple[Node, ...]]:
    """A Dynamo node leads to all that it became. Any other leads to itself, and to its Dynamo node."""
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
    """The region, and the node of its fullest graph, that a finding is about. Or the last of its frame."""
    words, line = set(re.findall(r"\w+", finding.message)), finding.source or Source("", 0)

    def fit(node: Node, calls: set[int]) -> tuple[bool, ...]:
        its = node.source or Source("none", 0)
        is_on_line = (its.file, its.line) == (line.file, line.line)
        return (
            is_on_line,
            not calls.isdisjoint(node.functions),
            is_on_line and finding.code == "stream-race" and bool(node.races_with),
            is_on_line and (node.name == finding.node if finding.node else node.name in words),
            bool(finding.function) and f"{finding.function}.apply" in its.text,
        )

    def candidates() -> Iterator[tuple[tuple[int, ...], int, Node]]:
        for number, region in enumerate(regions):
            calls = {at for at, each in enumerate(region.functions) if each.name == finding.function}
            is_named = finding.message.startswith(
                (f"The graph of {region.name} breaks", f"{region.name} was")
            )
            turn = number if finding.code == "recompile" else -number
            for at, node in enumerate(fullest_graph(region).nodes):
                if node.computes and (any(score := fit(node, calls)) or is_named):
                    order = node.phase == "forward", not node.is_view, -at if any(score) else at
                    yield (*score, is_named, turn, *order), number, node

    best = max(candidates(), key=lambda each: each[0], default=None)
    return best and best[1:]


def within_module(graph: AnyGraph, module: str) -> AnyGraph:
    """The nodes of `module` and its children."""
    inside = {node.name for node in graph.nodes if node.module and f"{node.module}.".startswith(f"{module}.")}
    if not inside:
        known = ", ".join(list(dict.fromkeys(node.module for node in graph.nodes if node.module))[:8])
        raise ValueError(
            f"No node of this graph is in module {module!r}. Its modules include: {known or 'none'}."
        )
    return replace(part_of(graph, inside), title=f"{graph.title}: {module}")


def part_of(graph: AnyGraph, inside: set[str]) -> AnyGraph:
    """The nodes named in `inside`, with inputs and outputs for what comes and goes."""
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
