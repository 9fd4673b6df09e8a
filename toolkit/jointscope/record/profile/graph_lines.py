"""Finds the graph and the nodes that a line of generated code stands for, in Inductor's wrapper or FX's."""

import functools
import linecache
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Literal, NamedTuple

from jointscope.internals.listener import WrapperLine
from jointscope.internals.trace import Line
from jointscope.model.profile import GraphRef
from jointscope.model.records import Graph, Node, Source
from jointscope.record.frame_log import FrameLog
from jointscope.record.lowering import Lowering

_ASSIGNMENT = re.compile(r"\s+(\w+)(?::[^=]*)? = ")
_LIBRARY_OP = re.compile(r"mm\b|convolution|attention")
_STAGES: tuple[Literal["dynamo", "forward", "backward"], ...] = ("forward", "backward", "dynamo")


class GraphLine(NamedTuple):
    """The first of `nodes` is the one that the line's time and memory are put down to."""

    log: FrameLog
    graph: GraphRef
    nodes: tuple[Node, ...]
    kernel: str = ""
    nbytes: int = 0


class _Code(NamedTuple):
    log: FrameLog
    graph: GraphRef
    nodes: dict[str, Node]
    lines: dict[int, WrapperLine]


class GraphLines:
    def __init__(self, logs: Sequence[FrameLog]) -> None:
        self._graphs: dict[FrameLog, list[tuple[GraphRef, Graph]]] = {}
        self._wrappers: dict[str, _Code] = {}
        self._claimed: set[GraphRef] = set()
        self._code = functools.cache(self._find_code)
        self.find = functools.cache(self._find)
        regions = ((log, each) for log in logs if log.dynamo for each in log.lowerings or [Lowering([])])
        for index, (log, lowering) in enumerate(regions):
            for stage in _STAGES:
                if graph := getattr(log if stage == "dynamo" else lowering, stage, None):
                    self._graphs.setdefault(log, []).append((GraphRef(index, stage), graph))
                    code = lowering.code.get(stage) if stage != "dynamo" else None
                    for key, lines in code.lines.items() if code else ():
                        self._wrappers[key] = _Code(log, GraphRef(index, stage), _by_name(graph), lines)

    def graphs_of(self, log: FrameLog) -> list[tuple[GraphRef, Graph]]:
        return self._graphs.get(log, [])

    def _find(self, line: Line, called: FrameLog | None) -> GraphLine | None:
        """`called` is the frame whose graph is running, if that is known."""
        if (code := self._code(line.file, called)) is None:
            return None
        found = code.lines.get(line.number, WrapperLine(()))
        nodes = [code.nodes[name] for name in found.nodes if name in code.nodes]
        return GraphLine(
            code.log,
            code.graph,
            _main_first(nodes, code.log.frame.source, found.kernel),
            found.kernel,
            found.nbytes,
        )

    def _find_code(self, file: str, called: FrameLog | None) -> _Code | None:
        if not file.startswith("<eval_with_key>"):
            return self._wrappers.get(PurePath(file).stem)
        if called not in self._graphs:
            return None
        assert called
        lines = {number: WrapperLine((name,)) for number, name in _assignments(file)}
        names = {each.nodes[0] for each in lines.values()}

        def likeness(candidate: tuple[GraphRef, Graph]) -> tuple[int, ...]:
            reference, graph = candidate
            ops = {node.name for node in graph.nodes if node.computes}
            # DDP's pieces can be alike. Forward runs them in order, and backward in reverse.
            order = reference.index if reference.stage == "backward" else -reference.index
            return len(names & ops), -len(ops), reference not in self._claimed, order

        reference, graph = max(self._graphs[called], key=likeness)
        self._claimed.add(reference)
        return _Code(called, reference, _by_name(graph), lines)


def _assignments(file: str) -> Iterator[tuple[int, str]]:
    for number, text in enumerate(linecache.getlines(file), 1):
        if match := _ASSIGNMENT.match(text):
            yield number, match[1]


def _by_name(graph: Graph) -> dict[str, Node]:
    return {node.name: node for node in graph.nodes}


def _main_first(nodes: Sequence[Node], frame: Source, kernel: str) -> tuple[Node, ...]:
    """A fused kernel goes to the module that computes most of its values, and in that to its busiest line."""
    ops = [node for node in nodes if node.computes] or nodes
    working = [node for node in ops if not node.is_view] or ops
    if not kernel.startswith(("triton_", "cpp_")):  # a library's matmul may have taken in an add
        working = [node for node in working if _LIBRARY_OP.search(node.op)] or working
    working = [node for node in working if node.fate != "recomputed"] or working
    working = [node for node in working if node.source != frame] or working  # those have no line of their own
    weights: Counter[object] = Counter()
    for node in working:
        for key in (node.module, (node.module, node.source)):
            weights[key] += node.nbytes or 1

    def weight(node: Node) -> tuple[int, ...]:
        return weights[node.module], weights[node.module, node.source], node.nbytes or 0

    main = max(reversed(working), key=weight, default=None)
    return tuple(sorted(ops, key=lambda node: node is not main))
