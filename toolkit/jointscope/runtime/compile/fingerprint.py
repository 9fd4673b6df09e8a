"""Fingerprints saved-tensor hooks by their code and the values that it reads, to tell when to recompile."""

from array import array
from collections.abc import Collection, Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy
from torch import Tensor, fx

from jointscope.fx import objects
from jointscope.fx.objects import Names, Reference
from jointscope.fx.sources import is_users
from jointscope.internals import autograd

Keys = tuple[Any, ...]

_MAX_DEPTH = 10
_MAX_ITEMS = 256
_ARRAYS = (numpy.ndarray, numpy.generic, array, bytearray)
_ARITHMETIC = {name for name in {*dir(int)} - {*dir(object)} if name.startswith("__")}
_ACCESS = {"__getattr__", "__getitem__", "__contains__", "__iter__", "__len__", "__enter__", "__exit__"}
# Python calls these without their names in the code. Comparisons are left out: those of a dataclass read
# every field, so that a change in any would recompile.
_IMPLICIT = frozenset({"__call__", "forward", "__matmul__", "__rmatmul__", *_ARITHMETIC, *_ACCESS})


class _ByIdentity:
    """Compares by identity. It keeps its object alive, so that the id cannot be reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


class ByFingerprint(_ByIdentity):
    """Wraps hooks, and compares equal to other hooks that would behave the same."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ByFingerprint):
            return False
        return other.value is self.value or fingerprint(other.value) == fingerprint(self.value)


def attributes_named(hooks: Any) -> Names:
    """The attributes that the user's code behind `hooks` mentions. They cannot depend on any other."""
    return objects.names_reached(
        [Reference("part", None, hooks)], _expand, Names(methods=_IMPLICIT), _is_users
    )


def fingerprint(hooks: Any, ignored: Collection[Keys] = (), names: Names | None = None) -> dict[Keys, Any]:
    """Each value reachable from `hooks`, by its path of keys and attributes, except the `ignored` paths."""
    names = names or attributes_named(hooks)

    def expand(reference: Reference) -> list[Reference]:
        keys = _keys(reference)
        return [each for each in _expand(names, reference) if (*keys, each.key) not in ignored]

    found = objects.walk([Reference("part", None, hooks)], expand)
    return {_keys(each): _describe(each) if each is first else _keys(first) for each, first in found}


def _keys(reference: Reference) -> Keys:
    return tuple(each.key for each in reference.path()[1:])


def _expand(names: Names, reference: Reference) -> Iterable[Reference]:
    return () if _is_opaque(reference) else objects.references(reference.value, names)


def _describe(reference: Reference) -> object:
    value = reference.value
    if isinstance(value, objects.SCALARS):
        return type(value), repr(value) if isinstance(value, float) else value  # NaN must equal itself
    if isinstance(value, _ARRAYS) and (data := numpy.asarray(value)).size <= _MAX_ITEMS:
        return type(value), data.dtype, data.shape, data.tobytes()
    if _is_opaque(reference) or isinstance(value, type | ModuleType):
        return _ByIdentity(value), autograd.version_of(value) if isinstance(value, Tensor) else None
    if isinstance(value, objects.MAPPINGS + objects.SEQUENCES):
        return type(value), list(value) if isinstance(value, objects.MAPPINGS) else len(value)
    return value.__code__ if isinstance(value, FunctionType) else type(value)


def _is_opaque(reference: Reference) -> bool:
    """Whether the object is compared by identity, and not by what it refers to."""
    value = reference.value
    if len(reference.path()) > _MAX_DEPTH or isinstance(value, (Tensor, fx.GraphModule, *_ARRAYS)):
        return True
    if isinstance(value, objects.MAPPINGS + objects.SEQUENCES):
        return len(value) > _MAX_ITEMS
    if isinstance(value, ModuleType):
        return not is_users(getattr(value, "__file__", None) or "<cell>")
    has_attributes = isinstance(value, property) or hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return not has_attributes or type(value).__module__.startswith("torch._")


def _is_users(function: FunctionType) -> bool:
    return is_users(function.__code__.co_filename)
