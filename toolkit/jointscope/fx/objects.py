"""Traverses Python objects: everything that a step or a hook refers to, and the tensors in containers."""

import copy
import dataclasses
import dis
import functools
import gc
import inspect
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from jointscope.internals import autograd

SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
# These are safe to read. Iterating over any other container could load a dataset.
SEQUENCES = (list, tuple, set, frozenset, deque, UserList)
MAPPINGS = (dict, MappingProxyType, UserDict, ChainMap)
_STANDARD_LIBRARY = sys.stdlib_module_names - {"builtins", "collections", "functools", "types"}
# Objects of these packages refer to the whole process or a whole dataset, and hold no training state.
_DEAD_ENDS = ("IPython", "ipykernel", "numpy", "triton", "pytest", "_pytest", "torch._", "torch.utils.data")


class Reference(NamedTuple):
    """`holder[key]` is `value`, or for a closure's cell its contents are. Read-only ones have no holder."""

    kind: Literal["item", "attribute", "class attribute", "closure", "global", "part"]
    key: Any
    value: Any
    holder: Any = None
    parent: "Reference | None" = None  # the reference to the object that has this one

    def path(self) -> list["Reference"]:
        """The references from a root down to this one."""
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]


class Names(NamedTuple):
    """The names in some bytecode: its globals, the attributes that it reads, and the methods it calls."""

    variables: frozenset[str] = frozenset()
    attributes: frozenset[str] = frozenset()
    methods: frozenset[str] = frozenset()

    def union(self, others: Iterable["Names"]) -> "Names":
        return Names(*(frozenset().union(*column) for column in zip(self, *others, strict=True)))


Expand = Callable[[Reference], Iterable[Reference]]


def walk(roots: Iterable[Reference], expand: Expand) -> Iterator[tuple[Reference, Reference]]:
    """Yields each reference, breadth first from `roots`, paired with the first one to the same object.

    `expand` chooses which of an object's references to follow. It is asked once for each object.
    """
    firsts: dict[int, Reference] = {}
    for reference in (pending := list(roots)):
        is_scalar = issubclass(type(reference.value), SCALARS)
        first = reference if is_scalar else firsts.setdefault(id(reference.value), reference)
        yield reference, first
        if first is reference and not is_scalar:
            pending += (each._replace(parent=reference) for each in expand(reference))


def references(value: Any, names: Names) -> Iterator[Reference]:
    """What `value` refers to directly. Attributes count only if they are among `names`."""
    if isinstance(value, FunctionType):
        code, scope = value.__code__, value.__globals__
        yield from (Reference("part", key, getattr(value, key)) for key in ("__defaults__", "__kwdefaults__"))
        for key, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            # `cell.cell_contents` would raise for an empty cell.
            yield from (Reference("closure", key, each, cell) for each in gc.get_referents(cell))
        for key in () if is_library(value) else sorted(names_in(code).variables & scope.keys()):
            yield Reference("global", key, scope[key], scope)
    elif isinstance(value, MethodType | staticmethod | classmethod | property | functools.partial):
        parts = ("__func__", "__self__", "fget", "func", "args", "keywords")
        yield from (Reference("part", key, getattr(value, key)) for key in parts if hasattr(value, key))
    elif isinstance(value, Tensor):
        yield from (Reference("part", "hook", hook) for hook in autograd.accumulation_hooks(value))
    else:
        items: Iterable[tuple[Any, Any]] = enumerate(value) if isinstance(value, SEQUENCES) else ()
        items = value.items() if isinstance(value, MAPPINGS) else items
        holder = value if isinstance(value, dict | list | deque) else None
        yield from (Reference("item", key, item, holder) for key, item in items)
        yield from _attributes(value, names)


def _attributes(value: Any, names: Names) -> Iterator[Reference]:
    is_class = isinstance(value, type)
    mentioned = names.attributes | names.methods
    own = (
        autograd.attribute_dicts(value) if isinstance(value, nn.Module) else [getattr(value, "__dict__", {})]
    )
    for table in () if is_class else own:
        for key, member in table.items():
            # A method's name matches only callables, so `optimizer.step()` does not match a counter `step`.
            if key in names.attributes or (key in names.methods and callable(member)):
                yield Reference("attribute", key, member, table)
    # Every base, since `super()` reaches what a subclass overrides.
    for depth, base in enumerate((value if is_class else type(value)).__mro__):
        for key in sorted(vars(base).keys() & mentioned):
            if isinstance(member := vars(base)[key], MemberDescriptorType) and not is_class:  # in __slots__
                yield Reference("attribute", key, getattr(value, key, None))
            else:
                yield Reference("class attribute", (depth, key), member)


def names_reached(
    roots: list[Reference],
    expand: Callable[[Names, Reference], Iterable[Reference]],
    names: Names,
    counts: Callable[[FunctionType], bool],
) -> Names:
    """`names`, plus those in each function that is reachable from `roots` and that `counts` accepts."""
    while True:  # to a fixed point: a function found later may read an attribute of an earlier object
        values = (each.value for each, _ in walk(roots, functools.partial(expand, names)))
        functions = (each for each in values if isinstance(each, FunctionType) and counts(each))
        more = names.union(names_in(each.__code__) for each in functions)
        if more == names:
            return names
        names = more


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """Every object that a step could change through `roots`, whichever attributes its code names."""

    def expand(reference: Reference) -> Iterable[Reference]:
        kind = type(value := reference.value)
        if issubclass(kind, Tensor | FunctionType):
            return references(value, Names())
        if issubclass(kind, nn.Module):
            parts = [vars(value), inspect.getattr_static(kind, "forward")]
        else:  # the garbage collector also sees into iterators and C types
            parts = [] if is_dead_end(value) else gc.get_referents(value)
        return (Reference("part", None, part) for part in parts if not issubclass(type(part), SCALARS))

    found = walk((Reference("part", None, root) for root in roots), expand)
    return (each.value for each, first in found if each is first)


def is_dead_end(value: Any) -> bool:
    """Whether a traversal should stop at this object, since it holds no training state."""
    package = str(type(value).__module__)
    return not issubclass(type(value), nn.Module) and (
        issubclass(type(value), type | ModuleType | FrameType | BuiltinFunctionType)
        or package.startswith(_DEAD_ENDS)
        or package.partition(".")[0] in _STANDARD_LIBRARY
    )


def is_library(function: FunctionType) -> bool:
    module = function.__globals__.get("__name__") or ""
    package = module.partition(".")[0]
    return (
        package in ("torch", "jointscope")
        or package in sys.stdlib_module_names
        or module.startswith(_DEAD_ENDS)
    )


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    variables = set[str]()
    attributes = set[str]()
    methods = set[str]()
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            variables.add(each.argval)
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            is_call = each.opname == "LOAD_METHOD" or "NULL|self" in each.argrepr
            (methods if is_call else attributes).add(each.argval)
    nested = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return Names(frozenset(variables), frozenset(attributes), frozenset(methods)).union(nested)


def members(value: Any) -> dict[Any, Any]:
    """The items of a tuple, list or mapping, or a dataclass's fields, whether or not it is a pytree node."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for member in members(value).values():
        yield from tensors_in(member)


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Like `tree_map_only`, but it copies only those containers in which `change` replaced something."""
    if isinstance(value, Tensor):
        return change(value)
    old = members(value)
    new = {key: map_tensors(member, change) for key, member in old.items()}
    if all(new[key] is member for key, member in old.items()):
        return value
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(new.values())
    rebuilt = copy.copy(value)
    for key, member in new.items():
        if isinstance(value, list | Mapping):
            rebuilt[key] = member
        else:
            object.__setattr__(rebuilt, key, member)
    return rebuilt


def live_objects(*kinds: type) -> list[Any]:
    everything = gc.get_objects()
    # isinstance would run the __class__ property of every lazy proxy in the process.
    wanted = {kind for kind in set(map(type, everything)) if issubclass(kind, kinds)}
    return [each for each in everything if type(each) in wanted]
