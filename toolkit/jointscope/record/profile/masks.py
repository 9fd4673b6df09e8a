"""Looks at the masks that compiled attention is given, to find those that a flag could replace."""

import functools
from collections import Counter
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from jointscope.internals import autograd
from jointscope.internals.patches import steps
from jointscope.measure import work

_ROWS_AT_ONCE = 256  # so that looking takes little memory
MaskKind = Literal["causal", "empty", "needed"]


class Attention(NamedTuple):
    op: str
    query: tuple[int, ...]
    key: tuple[int, ...]
    mask: tuple[int, ...]
    dtype: torch.dtype


class Masks:
    """Reading a mask waits for the GPU, so this runs only in steps that are not measured."""

    def __init__(self) -> None:
        self.seen: dict[Attention, Counter[MaskKind]] = {}

    def observe(self, stack: ExitStack) -> None:
        for name in work.ATTENTION:
            steps.before_op_calls(stack, name, functools.partial(self._add, name))

    def _add(self, op: str, given: dict[str, Any]) -> None:
        mask = mask_in(given)
        if mask is None or not autograd.has_memory(mask) or steps.is_capturing():
            return
        shapes = (tuple(each.shape) for each in (given["query"], given["key"], mask))
        attention = Attention(op, next(shapes), next(shapes), next(shapes), given["query"].dtype)
        self.seen.setdefault(attention, Counter())["needed" if given.get("is_causal") else kind_of(mask)] += 1


def mask_in(arguments: dict[str, Any]) -> Any:
    return arguments.get("attn_bias", arguments.get("attn_mask"))


def kind_of(mask: Tensor) -> MaskKind:
    """`mask` is added to the scores, so 0 lets a key through and a very low number hides it."""
    if mask.requires_grad:
        return "needed"
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:-2])]
    if not mask.any():
        return "empty"
    keys = torch.arange(mask.shape[-1], device=mask.device)
    for first in range(0, mask.shape[-2], _ROWS_AT_ONCE):
        rows = mask[..., first : first + _ROWS_AT_ONCE, :]
        is_past = keys <= torch.arange(first, first + rows.shape[-2], device=mask.device)[:, None]
        if not torch.where(is_past, rows == 0, rows <= -9e3).all():
            return "needed"
    return "causal"
