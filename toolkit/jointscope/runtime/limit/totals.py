"""Under `peak=`, adds up the calls that wait for their backward, and reports when they exceed the limit."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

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
    peak: int = 0  # in backward, which also has the gradients that all later calls have made
    limit: int = 0
    leaves: set[int] = field(default_factory=set)


_current = [_Total()]


def checked(graph: Graph, code: CodeType, usage: Usage, limit: int, has_warned: bool) -> Graph:
    """With dynamic shapes, `usage` is that of the largest inputs."""

    def call(*args: Any) -> Sequence[Any]:
        nonlocal has_warned
        if not steps.is_outermost() or saved_hooks.is_in_checkpoint():
            return graph(*args)
        if _current[0].open_calls.is_over:
            _current[0] = _Total()
        total = _current[0]
        leaves = {
            id(each): each
            for each in args
            if isinstance(each, Tensor) and each.is_leaf and each.requires_grad
        }
        gradients = sum(each.nbytes for key, each in leaves.items() if key not in total.leaves)
        total.peak = max(total.peak + gradients if total.calls else 0, total.held + usage.peak)
        total.leaves.update(leaves)
        total.calls += 1
        total.held += usage.held
        total.limit = max(total.limit, limit)
        if total.peak > total.limit:
            for listener in listeners:
                listener.on_over_limit(
                    OverLimit("peak", total.limit, total.peak, total.calls, definition(code))
                )
            if not has_warned:
                has_warned = True
                warnings.warn(
                    f"{total.calls} calls of planned regions are waiting for their backward. peak= limits "
                    f"each by itself, so together they can go over {byte_size(total.limit)}. Pass memory= to "
                    "limit the whole step.",
                    stacklevel=1,
                )
        return total.open_calls.run(graph, args)[0]

    return call
