"""Follows one Function call into the joint graph, across the partition, and into Inductor's code."""

import re
from dataclasses import replace

from jointscope.analysis.links import part_of
from jointscope.model.records import Graph, Region, Saved


def lowered_nodes(region: Region, number: int) -> Graph | None:
    """The call's part of the joint graph, or of the inference graph."""
    graph = region.joint or region.forward
    if graph is None:
        return None
    inside = {node.name for node in graph.nodes if number in node.functions and node.computes}
    return replace(part_of(graph, inside), title=f"{region.functions[number].name} in the {graph.title}")


def needed_by_backward(region: Region, number: int) -> tuple[tuple[Saved, ...], tuple[Saved, ...]]:
    """What is saved, and what is recomputed, for the call's backward."""
    nodes = region.backward.nodes if region.backward else ()
    needed: set[str] = set()
    for node in reversed(nodes):
        is_recomputed = node.fate == "recomputed"
        if node.name in needed if is_recomputed else node.computes and number in node.functions:
            needed.update(node.inputs)
    saved, recomputed = (
        (each for each in group if each.node in needed) for group in (region.saved, region.recomputed)
    )
    return tuple(saved), tuple(recomputed)


def launch_lines(graph: Graph | None, code: str | None, number: int) -> list[str]:
    """The lines of `code` that call the kernels which the call's nodes in `graph` went into."""
    nodes = (node for node in graph.nodes if number in node.functions) if graph else ()
    kernels = {kernel for node in nodes if node.fate != "recomputed" for kernel in node.kernels}
    if not kernels or not code:
        return []
    call = re.compile(rf"(?<![\w.])({'|'.join(map(re.escape, kernels))})(\.run)?\(")
    lines = (line.strip() for line in code.splitlines())
    return [line for line in lines if call.search(line) and not line.startswith(("#", "def ", "extern "))]
