"""Under `peak=`, adds up the calls that wait for their backward, and reports when they exceed the limit."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from jointscope.fx.sources import definition
from jointscope.internals import saved_hooks
from jointscope.internals.listener import listeners
from jointscope.internals.patches import steps
from jointscope.model.plan import OverLimit
from jointscope.model.text import byte_size
from jointscope.passes.plan.problem import Usage
from jointscope.runtime.limit.open_calls import Graph, OpenCalls


@dataclass
class _Total:
    open_calls: OpenCalls = field(default_factory=OpenCalls)
    calls: int = 0
    held: int = 0
    peak: int = 0
    limits: set[int] = field(default_factory=set)  # different ones are taken as shares, which add up
    leaves: set[int] = field(default_factory=set)

    def add(self, usage: Usage, limit: int, args: Sequence[Any]) -> None:
        """An earlier call's backward finds this one's gradients in memory."""
        tensors = (each for each in args if isinstance(each, Tensor) and each.is_leaf and each.requires_grad)
        new = {id(each): each.nbytes for each in tensors if id(each) not in self.leaves}
        self.peak = max(self.calls and self.peak + sum(new.values()), self.held + usage.peak)
        self.calls += 1
        self.held += usage.held
        self.limits.add(limit)
        self.leaves.update(new)


_totals: dict[torch.device, _Total] = defaultdict(_Total)


def checked(
    graph: Graph, code: CodeType, device: torch.device, usage: Usage, limit: int, has_warned: bool
) -> Graph:
    """With dynamic shapes, `usage` is that of the largest inputs."""

    def call(*args: Any) -> Sequence[Any]:
        nonlocal has_warned
        if not steps.is_outermost() or saved_hooks.is_in_checkpoint():
            return graph(*args)
        if (earlier := _totals[device].open_calls).is_over or earlier.lost:
            del _totals[device]
        (total := _totals[device]).add(usage, limit, args)
        if total.peak > (allowed := sum(total.limits)):
            for listener in listeners:
                listener.on_over_limit(OverLimit("peak", allowed, total.peak, total.calls, definition(code)))
            if not has_warned:
                has_warned = True
                warnings.warn(
                    f"{total.calls} calls of planned regions are waiting for their backward. peak= limits "
                    f"each by itself, so together they can go over {byte_size(allowed)}. Pass memory= to "
                    "limit the whole step.",
                    stacklevel=1,
                )
        return total.open_calls.run(graph, args)[0]

    return call
