"""Joins the stream commands of a function's regions over its graph breaks, so that races are found across.

Only a break that can hide no wait is crossed. Tensors are matched by their storages in the first call.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

from jointscope.fx.commands import CommandBuilder
from jointscope.internals import autograd, fx_meta, streams
from jointscope.internals.listener import DynamoGraph
from jointscope.internals.patches import calls
from jointscope.model.frames import Break, RegionChain
from jointscope.model.records import Command

_ASKED_FOR = "Call to `torch._dynamo.graph_break()`"
_ONLY_READS = re.compile(r"`print`|Tensor\.item\(\)|Tensor\.tolist\(\)|Data-dependent branching")
# What such a read does to a tensor on the GPU.
_HOST_WAIT = (Command("record", "break", event="break"), Command("synchronize", "break", event="break"))


class ChainedRegion:
    """A region and those before it. `_memory` has the number for each storage that they take or return."""

    def __init__(
        self,
        compile_id: str,
        graph: DynamoGraph,
        builder: CommandBuilder,
        written: Sequence[Command],
        before: "ChainedRegion | None",
    ) -> None:
        self._first: ChainedRegion = before._first if before else self
        self._memory: dict[object, int] = dict(before._memory) if before else {}
        self._free_number: int = before._free_number if before else 0
        self._outputs = builder.outputs
        self._numbers: dict[int, int] = {}
        self._is_complete = True  # read from the first region, for all that continue it
        self._is_in_first_call = False
        inherited = {*self._memory.values()}
        for name, given in graph.inputs.items():
            self._match(given.value, builder.inputs.get(name, ()))
        self._commands = [self._renumbered(each, inherited) for each in written]
        earlier = before._parts if before else ()
        self._parts: tuple[tuple[str, list[Command]], ...] = (*earlier, (compile_id, self._commands))
        if not _makes_streams_or_events(graph):  # each call makes others than those that were traced
            graph.on_results.append(self._on_results)

    def chain(self) -> RegionChain:
        return RegionChain(tuple((name, tuple(each)) for name, each in self._parts), self._first._is_complete)

    def cross(self, breaks: Sequence[Break], function: CodeType) -> bool:
        """Tells it that `function` resumes after it. Returns whether the next region may continue it."""
        found = breaks[0] if len(breaks) == 1 and self._is_in_first_call else None
        if found and _is_directly_in(found, function):
            if found.kind == _ASKED_FOR:
                return True
            if _ONLY_READS.search(f"{found.kind} {found.explanation}"):
                self._commands[-1:-1] = _HOST_WAIT
                self._first._is_complete = False
                return True
        self._first._is_complete = False
        return False

    def _on_results(self, results: Sequence[Any] | None) -> None:
        self._is_in_first_call = results is not None
        for value, numbers in zip(results or (), self._outputs, strict=False):
            self._match(value, numbers)

    def _match(self, value: Any, numbers: Sequence[int]) -> None:
        for tensor, number in zip(autograd.plain_tensors([value]), numbers, strict=False):
            self._numbers[number] = self._memory.setdefault(fx_meta.storage_of(tensor), self._number(number))

    def _number(self, own: int) -> int:
        if own not in self._numbers:
            self._numbers[own] = self._free_number
            self._free_number += 1
        return self._numbers[own]

    def _renumbered(self, command: Command, inherited: set[int]) -> Command:
        """An earlier region made what is inherited, and autograd may hold it for that one's backward."""
        accesses = (replace(each, memory=self._number(each.memory)) for each in command.accesses)
        skipped = inherited if command.action in ("enter", "free") else ()
        return replace(command, accesses=tuple(each for each in accesses if each.memory not in skipped))


def _is_directly_in(found: Break, function: CodeType) -> bool:
    """Otherwise the whole call that has the break runs between the two regions."""
    lines = {(function.co_filename, line) for *_, line in function.co_lines()}
    if found.inside or not found.source or (found.source.file, found.source.line) not in lines:
        return False
    return calls.original_name(found.source.function) == function.co_name


def _makes_streams_or_events(graph: DynamoGraph) -> bool:
    nodes = list(fx_meta.all_nodes(graph.module))
    syncs = list(filter(None, map(streams.sync_of, nodes)))
    used = [*map(streams.stream_of, nodes), *(it for each in syncs for it in (each.stream, each.awaited))]
    sides, events = map(streams.side_stream, used), (each.event for each in syncs)
    return not all(each.from_outside for each in (*sides, *events) if each)
