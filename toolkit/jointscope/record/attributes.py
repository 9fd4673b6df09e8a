"""Keeps which objects the caller's containers and attributes refer to, and puts that back."""

import dataclasses
from collections import deque
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from jointscope.fx.objects import tensors_in
from jointscope.internals import autograd

_TRAINING_STATE = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_CONTAINERS = (dict, list, deque)


def keep_attributes(stack: ExitStack, value: Any, is_argument: bool) -> None:
    """Arguments and torch's own objects are kept whole. Of any other, only its tensors are."""
    # A lazy module changes its class when it first runs, and cannot go back.
    if isinstance(value, Tensor | type | nn.modules.lazy.LazyModuleMixin):
        return
    attributes = getattr(value, "__dict__", {})
    tables: list[Any] = []
    if isinstance(value, nn.Module):
        tables = autograd.state_tables(value)
        for cache in attributes.values():
            if isinstance(cache, _CONTAINERS):
                stack.callback(_restore_if_it_holds_tensors, cache, _copy(cache))
    elif isinstance(value, torch.optim.Optimizer):
        tables = [attributes, value.state, *value.state.values(), *value.param_groups]
    elif isinstance(value, _TRAINING_STATE):
        tables = [attributes, *(each for each in attributes.values() if isinstance(each, _CONTAINERS))]
    elif is_argument and not callable(value):
        tables = [value if isinstance(value, _CONTAINERS) else attributes]
        for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) and not attributes else ():
            stack.callback(object.__setattr__, value, field.name, getattr(value, field.name, None))
    elif tensors := {name: each for name, each in attributes.items() if isinstance(each, Tensor)}:
        stack.callback(attributes.update, tensors)
    for table in tables:
        stack.callback(_restore, table, _copy(table))


def _copy(table: Any) -> Any:
    return dict(table) if isinstance(table, dict) else list(table)


def _restore_if_it_holds_tensors(table: Any, kept: Any) -> None:
    if next(tensors_in([_copy(table), kept]), None) is not None:
        _restore(table, kept)


def _restore(table: Any, kept: Any) -> None:
    if not isinstance(table, dict):
        table.clear()
        table.extend(kept)
    elif list(table) != list(kept) or any(table[key] is not value for key, value in kept.items()):
        table.clear()
        for key, value in kept.items():
            table[key] = value
