"""Logs what eager autograd did around compiled graphs: activation checkpointing, hooks, partial backward.

Identical events are stored once, so the log does not grow with the number of steps.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jointscope.fx.sources import user_source
from jointscope.internals.listener import CheckpointedRegion
from jointscope.model.autograd import BackwardCall, BackwardError, Checkpoint
from jointscope.record.randomness import CheckpointDraws

_MAX_OPEN = 1_000


class AutogradLog:
    """`compile_id` maps AOTAutograd's id of a graph to Dynamo's id of its frame."""

    def __init__(self, compile_id: Callable[[int], str]) -> None:
        self.facts: dict[object, None] = {}
        self._compile_id = compile_id
        self._open: list[CheckpointedRegion] = []
        self._closed: Counter[Checkpoint] = Counter()
        self._limit = _MAX_OPEN
        self._draws = CheckpointDraws(self.facts)
        self.is_closed = False

    def add(self, region: CheckpointedRegion, roots: Callable[[], Any]) -> None:
        if self.is_closed:
            return
        self._draws.add(region, roots)
        self._open.append(region)
        if len(self._open) > self._limit:
            # Once its autograd graph is freed, a checkpoint gets no more backward calls and can be counted.
            regions, self._open = self._open, []
            for each in regions:
                if each.owner() is None:
                    self._closed[self._checkpoint(each)] += 1
                else:
                    self._open.append(each)
            self._limit = _MAX_OPEN + len(self._open)

    def eager_passed(self) -> None:
        """The step that raised was run again without torch.compile, and went through."""
        self.facts = {
            replace(fact, eager_passes=True) if isinstance(fact, BackwardError) else fact: None
            for fact in self.facts
        }

    def checkpoints(self) -> tuple[Checkpoint, ...]:
        counts = self._closed + Counter(map(self._checkpoint, self._open))
        return tuple(replace(checkpoint, times=times) for checkpoint, times in counts.items())

    def _checkpoint(self, region: CheckpointedRegion) -> Checkpoint:
        calls = (
            BackwardCall(
                user_source(call.stack),
                call.runs,
                call.in_group,
                tuple(map(self._compile_id, call.graphs)),
                call.overlaps,
                call.failed,
            )
            for call in region.calls
        )
        variants = tuple(map(self._compile_id, region.graphs))
        return Checkpoint(region.name, user_source(region.stack), region.reentrant, variants, tuple(calls))
