"""Lets a CUDA graph follow a learning rate that a scheduler sets as a float, by passing it in a tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from jointscope.internals import autograd
from jointscope.runtime.graphed.slots import Dependencies

_Group = dict[str, Any]


class LearningRates:
    """Between calls each parameter group has its float, so schedulers, logs and checkpoints see no change."""

    def __init__(self) -> None:
        self._followed: dict[int, tuple[_Group, Tensor]] = {}
        self._given_up: dict[int, _Group] = {}

    def follow_changed(self, found: Dependencies) -> None:
        """From now on, passes in a tensor each rate that is no longer what `found` saw."""
        if found.schedulers or any(_names_lr(each.__code__) for each in found.functions):
            return  # the step's own code expects a float, and a replay would not run that code
        for optimizer in found.optimizers:
            for group in optimizer.param_groups:
                slot = found.slots.get((id(group), "lr"))
                is_new = id(group) not in self._followed and id(group) not in self._given_up
                if is_new and slot and slot.has_changed() and _takes_tensor(optimizer, group):
                    rate = torch.zeros((), dtype=torch.float32, device=group["params"][0].device)
                    self._followed[id(group)] = group, rate

    @contextmanager
    def in_tensors(self) -> Iterator[None]:
        swapped = []
        for group, rate in self._followed.values():
            if isinstance(number := group["lr"], int | float):
                group["lr"] = rate.fill_(number)
                swapped.append((group, rate, number, autograd.version_of(rate)))
        try:
            yield
        finally:
            for group, rate, number, version in swapped:
                if group["lr"] is rate and autograd.version_of(rate) == version:
                    group["lr"] = number
                else:  # a library's scheduler ran inside the step, and a replay would repeat its value
                    group["lr"] = float(group["lr"])
                    self._given_up[id(group)] = self._followed.pop(id(group))[0]

    def give_up(self) -> bool:
        """Leaves the rates as floats for good. Returns whether any was being passed in a tensor."""
        followed, self._followed = self._followed, {}
        self._given_up |= {key: group for key, (group, _) in followed.items()}
        return bool(followed)


def _takes_tensor(optimizer: torch.optim.Optimizer, group: _Group) -> bool:
    """Torch's other implementations read a tensor's value on the host, which a capture cannot do."""
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    dtypes = {each.dtype for each in group["params"]}
    fits_float32 = dtypes and torch.float64 not in dtypes
    return bool(is_torchs and fits_float32 and group.get("capturable", group.get("fused")))


def _names_lr(code: CodeType) -> bool:
    return any(_names_lr(each) if isinstance(each, CodeType) else each == "lr" for each in code.co_consts)
