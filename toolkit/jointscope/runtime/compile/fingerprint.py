"""What a hook's behaviour depends on, so that equal hooks share a graph and a changed one gets its own."""

import functools
from array import array
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Collection
from itertools import islice
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, fx

from jointscope.fx.sources import is_users
from jointscope.internals import autograd
from jointscope.record.reach import names_in

Path = tuple[Any, ...]

_DEPTH, _WIDTH = 10, 256
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, CodeType)
_ARITHMETIC = {name for name in {*dir(int)} - {*dir(object)} if name.startswith("__")}
_ACCESS = {"__getattr__", "__getitem__", "__contains__", "__iter__", "__len__", "__enter__", "__exit__"}
# Not comparisons: those of a dataclass read every field, so that a change in any would recompile.
_CALLED_WITHOUT_NAMING = {"__call__", "forward", "__matmul__", "__rmatmul__", *_ARITHMETIC, *_ACCESS}


class _Same:
    """Equal by identity. It holds on to its object, so that no other gets that identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class Alike:
    """Equal to another whose hooks would do the same."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Alike):
            return False
        return other.value is self.value or fingerprint(other.value) == fingerprint(self.value)


def attributes_named(root: Any) -> set[str]:
    """Those that the code behind `root` mentions. It cannot depend on an object's others."""
    names = set(_CALLED_WITHOUT_NAMING)
    while True:
        values = (each[1] for each in fingerprint(root, (), names).values())
        codes = (value for value in values if isinstance(value, CodeType) and is_users(value.co_filename))
        mentioned = {name for read in map(names_in, codes) for name in read.attributes | read.methods}
        if not (more := mentioned - names):
            return names
        names |= more


def fingerprint(root: Any, ignored: Collection[Path] = (), names: set[str] | None = None) -> dict[Path, Any]:
    """Each value that `root` leads to, by its path."""
    names = names or attributes_named(root)
    found: dict[Path, Any] = {}
    first_paths: dict[int, Path] = {}
    pending: list[tuple[Path, Any]] = [((), root)]
    for path, value in pending:
        if path in ignored:
            continue
        if isinstance(value, _PLAIN):
            found[path] = type(value), repr(value) if isinstance(value, float) else value
        elif first_paths.setdefault(id(value), path) is not path:
            found[path] = None, first_paths[id(value)]
        elif len(path) == _DEPTH or (parts := _parts(value, names)) is None or len(parts) > _WIDTH:
            found[path] = _Same(value), autograd.version_of(value) if isinstance(value, Tensor) else None
        else:
            found[path] = _Same(value if isinstance(value, type | ModuleType) else type(value)), list(parts)
            pending += (((*path, key), part) for key, part in parts.items())
    return found


def _parts(value: Any, names: set[str]) -> dict[Any, Any] | None:
    if isinstance(value, FunctionType):
        code = value.__code__
        parts = {"<code>": code, "<defaults>": value.__defaults__, "<keywords>": value.__kwdefaults__}
        parts |= dict(zip(code.co_freevars, map(_contents, value.__closure__ or ()), strict=True))
        used = sorted(names_in(code).variables) if is_users(code.co_filename) else ()
        return parts | {name: value.__globals__[name] for name in used if name in value.__globals__}
    if isinstance(value, MethodType | staticmethod | classmethod | property):
        return {name: getattr(value, name, None) for name in ("__func__", "__self__", "fget")}
    if isinstance(value, functools.partial):
        return {"<function>": value.func, "<arguments>": value.args, **value.keywords}
    if isinstance(value, ModuleType):
        is_ours = is_users(getattr(value, "__file__", None) or "<cell>")
        return _named(value, [vars(value)], names) if is_ours else None
    if isinstance(value, type):
        return _named(None, list(map(vars, value.__mro__)), names) | _inherited(value, names)
    items = _items(value)
    is_opaque = not (hasattr(value, "__dict__") or hasattr(value, "__slots__"))
    if (
        is_opaque
        or isinstance(value, Tensor | fx.GraphModule)
        or type(value).__module__.startswith("torch._")
    ):
        return items
    own = (
        autograd.state_tables(value)
        if isinstance(value, torch.nn.Module)
        else [getattr(value, "__dict__", {})]
    )
    named = _named(value, [*own, *map(vars, type(value).__mro__)], names)
    return named | _inherited(type(value), names) | (items or {})


def _items(value: Any) -> dict[Any, Any] | None:
    """Of the containers that are safe to read: to iterate over any other could load a dataset."""
    if isinstance(value, list | tuple | set | frozenset | deque | UserList):
        return dict(enumerate(islice(value, _WIDTH + 1)))
    if isinstance(value, dict | MappingProxyType | UserDict | ChainMap):
        return dict(islice(value.items(), _WIDTH + 1))
    if isinstance(value, numpy.ndarray | numpy.generic | array | bytearray):
        data = numpy.asarray(value)
        return {"<data>": repr((data.dtype, data.shape, data.tobytes()))} if data.size <= _WIDTH else None
    return None


def _named(owner: Any, tables: list[Any], names: set[str]) -> dict[str, Any]:
    found = {name: table[name] for table in reversed(tables) for name in sorted(table.keys() & names)}
    slots = (name for name, each in found.items() if isinstance(each, MemberDescriptorType))
    return found | {name: getattr(owner, name, None) for name in slots}


def _inherited(kind: type, names: set[str]) -> dict[Any, Any]:
    """What `super()` leads to, even if `kind` overrides it."""
    tables = enumerate(map(vars, kind.__mro__[1:]))
    return {(at, name): table[name] for at, table in tables for name in sorted(table.keys() & names)}


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
