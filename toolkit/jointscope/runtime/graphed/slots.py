"""Finds the tensors and Python values that a step uses, and the slots that hold them.

A slot is an item, an attribute or a variable. A replay runs no Python, so it would miss a reassigned one.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from jointscope.fx import objects
from jointscope.fx.objects import SCALARS, Names, Reference
from jointscope.internals import autograd

_ALWAYS_READ = Names(attributes=frozenset({"training"}), methods=frozenset({"__call__", "forward"}))
# A module's, and what a GradScaler notes during a step and replaces at its end.
_BOOKKEEPING = set(vars(nn.Module())) - {"training"} | {"_per_optimizer_states"}
_PART_NAMES = {"__self__": "self", "__defaults__": "a default", "__kwdefaults__": "a default"}
_GONE = object()


@dataclass
class Slot:
    """`owner[key]` was `value` when the slot was found. `name` is the user's expression for it."""

    name: str
    owner: Any
    key: Any
    value: Any
    is_hyperparameter: bool = False

    def now(self) -> Any:
        try:
            return self.owner[self.key]
        except (LookupError, ValueError):
            return _GONE

    def has_changed(self) -> bool:
        now = self.now()
        then = self.value
        is_equal = type(now) is type(then) and _is_constant(now) and _is_constant(then) and now == then
        return not (now is then or is_equal)


class _AsItem:
    """Lets a closure's cell, or a container's length, be read as an item."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, key: str) -> Any:
        return self.owner.cell_contents if type(self.owner) is CellType else len(self.owner)

    def __setitem__(self, key: str, value: Any) -> None:
        self.owner.cell_contents = value


class Dependencies:
    """An attribute counts only if code that the step may run reads it. So `self.epoch` changes freely."""

    def __init__(self, named_roots: list[tuple[str, Any]]) -> None:
        self.slots: dict[tuple[int, Any], Slot] = {}
        self.tensors: dict[int, tuple[str, Tensor]] = {}
        self.state: set[int] = set()  # the ids of modules' and optimizers' tensors
        self.generators: list[torch.Generator] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.schedulers: list[LRScheduler] = []
        self.scalers: list[torch.GradScaler] = []
        self.functions: list[FunctionType] = []  # the user's
        roots = [Reference("global", name, value) for name, value in named_roots]
        names = objects.names_reached(roots, _expand, _ALWAYS_READ, lambda function: True)
        for reference, first in objects.walk(roots, functools.partial(_expand, names)):
            self._add(reference, reference is first)

    def _add(self, reference: Reference, is_new: bool) -> None:
        kind, key, value, holder, parent = reference
        path = reference.path()
        name = _name(reference)
        # As in optimizer.param_groups[0]["lr"] and optimizer.state[parameter]["exp_avg"].
        in_optimizer = (
            path[-3].key if path[3:] and isinstance(path[-4].value, torch.optim.Optimizer) else None
        )
        if holder is not None:
            owner = _AsItem(holder) if kind == "closure" else holder
            slot = Slot(name, owner, key, value, is_hyperparameter=in_optimizer == "param_groups")
            self.slots.setdefault((id(holder.owner if isinstance(holder, _AsItem) else holder), key), slot)
        if isinstance(value, torch.Generator) and is_new and value.device.type == "cuda":
            self.generators.append(value)
        elif isinstance(value, torch.optim.Optimizer) and is_new:
            self.optimizers.append(value)
        elif isinstance(value, LRScheduler) and is_new:
            self.schedulers.append(value)
        elif isinstance(value, torch.GradScaler) and is_new:
            self.scalers.append(value)
        elif isinstance(value, FunctionType) and is_new and not _is_installed(value):
            self.functions.append(value)
        elif isinstance(value, Tensor):
            is_member = parent and isinstance(parent.value, nn.Module) and holder is not vars(parent.value)
            if is_member or in_optimizer == "state":
                self.state.add(id(value))
            # An optimizer may lead to a parameter first, but has no name for it.
            if (is_new or is_member) and _has_own_storage(value):
                self.tensors[id(value)] = name, value


def _expand(names: Names, reference: Reference) -> Iterator[Reference]:
    value = reference.value
    if isinstance(value, Tensor) and (inner := autograd.wrapped_tensors(value)) is not None:
        yield from (Reference("part", "inner", tensor) for tensor in inner)
    elif isinstance(value, torch.optim.Optimizer):
        for key in ("param_groups", "state"):
            yield Reference("attribute", key, vars(value)[key], vars(value))
            yield Reference("attribute", "length", len(vars(value)[key]), _AsItem(vars(value)[key]))
    elif isinstance(value, FunctionType) and _is_installed(value):
        yield Reference("part", "__wrapped__", getattr(value, "__wrapped__", None))  # by no_grad, for example
    elif not objects.is_dead_end(value):
        for table in autograd.attribute_dicts(value)[1:] if isinstance(value, nn.Module) else ():
            yield Reference("attribute", "length", len(table), _AsItem(table))
            yield from (Reference("attribute", key, member, table) for key, member in table.items())
        for each in objects.references(value, names):
            is_method = isinstance(each.value, FunctionType | staticmethod | property)
            if each.kind == "class attribute" and not is_method:
                continue
            if each.kind != "attribute" or each.key not in _BOOKKEEPING:
                yield each


def _is_installed(function: FunctionType) -> bool:
    return objects.is_library(function) or "-packages" in function.__code__.co_filename


def _name(reference: Reference) -> str:
    """The user's expression for the value."""
    name = ""
    for kind, key, _, holder, _ in reference.path():
        if kind in ("closure", "global"):
            name = key
        elif kind == "part":
            name = _PART_NAMES.get(key, name)
        elif kind == "item":
            name += "[…]" if isinstance(key, Tensor) else f"[{key!r}]"
        elif isinstance(holder, _AsItem):
            name = f"the number of members of {name}"
        elif kind == "attribute" and key != "_orig_mod":
            name = f"{name}.{key}".lstrip(".")
    return name


def _has_own_storage(tensor: Tensor) -> bool:
    is_plain = autograd.wrapped_tensors(tensor) is None and tensor.layout == torch.strided
    return is_plain and not autograd.is_overwritten(tensor)


def _is_constant(value: Any) -> bool:
    return isinstance(value, SCALARS) or (type(value) is tuple and all(map(_is_constant, value)))
