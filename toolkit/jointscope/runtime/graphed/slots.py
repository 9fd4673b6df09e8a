"""Walks from a step to its tensors and settings, and notes each place where they could be exchanged."""

import collections
import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from jointscope.internals import autograd
from jointscope.record import reach

SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_MODULE_BOOKKEEPING = set(vars(nn.Module())) - {"training"}
_GONE = object()


@dataclass
class Slot:
    """An item, an attribute or a variable: `owner[key]` was `value`."""

    name: str
    owner: Any
    key: Any
    value: Any
    is_hyperparameter: bool = False

    def now(self) -> Any:
        return _item(self.owner, self.key)

    def has_changed(self) -> bool:
        now, then = self.now(), self.value
        return not (
            now is then or (type(now) is type(then) and _is_plain(now) and _is_plain(then) and now == then)
        )


class _Contents:
    """Lets a closure's cell, or a container's length, be read as an item."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, what: str) -> Any:
        return len(self.owner) if what == "length" else self.owner.cell_contents

    def __setitem__(self, what: str, value: Any) -> None:
        self.owner.cell_contents = value


class Walk:
    """An attribute counts only if code that the step may run reads it. So `self.epoch` changes freely."""

    def __init__(self, roots: list[tuple[str, Any]]) -> None:
        self._read: set[str] = {"training"}
        self._called: set[str] = {"__call__", "forward"}
        known = None
        # Code that is met late may read an attribute of an object that was met early.
        while known != (known := len(self._read) + len(self._called)):
            self._from(roots)

    def _from(self, roots: list[tuple[str, Any]]) -> None:
        self.slots: dict[tuple[int, Any], Slot] = {}
        self.tensors: dict[int, tuple[str, Tensor]] = {}
        self.state: set[int] = set()  # the ids of modules' and optimizers' tensors
        self.generators: list[torch.Generator] = []
        self._member_names: dict[int, str] = {}
        self._classes: set[type] = set()
        # Breadth first, so that each thing has its shortest name.
        pending, seen = [*roots], set()
        for name, value in pending:
            if not isinstance(value, SCALARS) and id(value) not in seen:
                seen.add(id(value))
                pending += self._parts(name, value)
        # An optimizer may have led to a parameter first, but knows no name for it.
        self.tensors = {
            key: (self._member_names.get(key, name), each) for key, (name, each) in self.tensors.items()
        }

    def _slot(
        self, name: str, owner: Any, key: Any, is_hyperparameter: bool = False
    ) -> list[tuple[str, Any]]:
        if (value := _item(owner, key)) is _GONE:
            return []
        place = id(owner.owner if isinstance(owner, _Contents) else owner), key
        self.slots.setdefault(place, Slot(name, owner, key, value, is_hyperparameter))
        return [(name, value)]

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Tensor):
            if (inner := autograd.wrapped_tensors(value)) is not None:
                yield from ((name, part) for part in inner)
            elif value.layout == torch.strided and not autograd.is_overwritten(value):
                self.tensors[id(value)] = name, value
                yield from ((f"a hook of {name}", hook) for hook in autograd.accumulation_hooks(value))
        elif isinstance(value, torch.Generator):
            self.generators += [value] * (value.device.type == "cuda")
        elif isinstance(value, nn.Module):
            yield from self._module(name, value)
        elif isinstance(value, torch.optim.Optimizer):
            yield from self._optimizer(name, value)
        elif isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, types.MethodType):
            yield from (("", value.__func__), ("self", value.__self__))
        elif isinstance(value, functools.partial):
            yield from (("", value.func), (name, value.args), (name, value.keywords))
        elif isinstance(value, tuple):
            yield from ((f"{name}[{at}]", item) for at, item in enumerate(value))
        elif isinstance(value, dict | list | collections.deque):
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                yield from self._slot(f"{name}[{key!r}]", value, key)
        elif not reach.is_dead_end(value) and hasattr(value, "__dict__"):
            yield from self._attributes(name, value)

    def _module(self, name: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
        _, *tables = autograd.state_tables(module)
        for table in tables:
            self.state.update(map(id, table.values()))
            self._member_names |= {id(each): f"{name}.{key}".lstrip(".") for key, each in table.items()}
            yield from self._slot(f"the number of members of {name}", _Contents(table), "length")
            for key in table:
                yield from self._slot(name if key == "_orig_mod" else f"{name}.{key}".lstrip("."), table, key)
        yield from self._attributes(name, module)

    def _attributes(self, name: str, owner: Any) -> Iterator[tuple[str, Any]]:
        for key, value in vars(owner).items():
            if (
                key in self._read or (key in self._called and callable(value))
            ) and key not in _MODULE_BOOKKEEPING:
                yield from self._slot(f"{name}.{key}".lstrip("."), vars(owner), key)
        for kind in [kind for kind in type(owner).__mro__ if kind not in self._classes]:
            self._classes.add(kind)
            for key in vars(kind).keys() & (self._read | self._called):
                member = vars(kind)[key]
                method = getattr(member, "fget", None) if isinstance(member, property) else member
                if isinstance(method, types.FunctionType | staticmethod):
                    yield "", getattr(method, "__func__", method)

    def _optimizer(self, name: str, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Any]]:
        for key in ("param_groups", "state"):
            self._slot(f"{name}.{key}", vars(optimizer), key)
        yield from self._slot(f"the number of {name}'s groups", _Contents(optimizer.param_groups), "length")
        for at, group in enumerate(optimizer.param_groups):
            for key in group:
                yield from self._slot(
                    f"{name}.param_groups[{at}][{key!r}]", group, key, is_hyperparameter=True
                )
        yield from self._slot(f"{name}.state", _Contents(optimizer.state), "length")
        for state in optimizer.state.values():
            self.state.update(map(id, state.values()))
            for key in state:
                yield from self._slot(f"{name}'s {key}", state, key)

    def _function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        names = reach.names_in(function.__code__)
        self._read |= names.attributes
        self._called |= names.methods
        if reach.is_library(function) or "-packages" in function.__code__.co_filename:
            yield "", getattr(function, "__wrapped__", None)  # as by torch.compile or no_grad
            return
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield from self._slot(variable, _Contents(cell), "contents")
        for variable in sorted(names.variables & function.__globals__.keys()):
            yield from self._slot(variable, function.__globals__, variable)
        yield from (("a default", function.__defaults__), ("a default", function.__kwdefaults__))


def _item(owner: Any, key: Any) -> Any:
    try:
        return owner[key]
    except (LookupError, ValueError):
        return _GONE


def _is_plain(value: Any) -> bool:
    return isinstance(value, SCALARS) or (type(value) is tuple and all(map(_is_plain, value)))
