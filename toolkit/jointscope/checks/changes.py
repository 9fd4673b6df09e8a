"""Measures what a step changes in buffers, inputs and parameters, and compares that between two runs.

Changes are compared, and not values: a running average moves by less than any tolerance.
"""

from collections.abc import Container
from dataclasses import dataclass

import torch

from jointscope.checks.numerics import Sketch, norm
from jointscope.record.state import State
from jointscope.record.step import Result


@dataclass(frozen=True)
class Change:
    sketch: Sketch
    rounding: float  # what storing the new value may have added to it


# By the id of the caller's tensor. One that the step left as it was has no entry.
Changes = dict[int, Change]


def changes_of(state: State, result: Result, only: Container[int] | None) -> Changes:
    changes = {}
    replaced = state.replacements() | result.copies
    for tensor in state.tensors:
        if (only is not None and id(tensor) not in only) or (before := state.earlier_value(tensor)) is None:
            continue
        after = replaced.get(id(tensor), tensor).detach()
        is_alike = (before.shape, before.dtype) == (after.shape, after.dtype)
        before = before.to(after.device)
        if is_alike and (torch.equal(before, after) or not _differs(before, after)):
            continue
        wide = after if after.is_complex() else after.double() if after.itemsize == 8 else after.float()
        change = wide - before.to(wide.dtype).nan_to_num(0, 0, 0) if is_alike else wide
        epsilon = torch.finfo(after.dtype).eps if after.is_floating_point() else 0.0
        changes[id(tensor)] = Change(Sketch.of(change), epsilon * norm(wide))
    return changes


def _differs(before: torch.Tensor, after: torch.Tensor) -> bool:
    return bool(((before != after) & ~(before.isnan() & after.isnan())).any())


def gap(expected: Changes, actual: Changes, key: int) -> float:
    """The distance beyond rounding. A missing change counts as zero, and not as rounding."""
    if key in expected and key in actual:
        return max(0.0, expected[key].sketch.distance(actual[key].sketch) - expected[key].rounding)
    return sum(norm(each[key].sketch.values) for each in (expected, actual) if key in each)
