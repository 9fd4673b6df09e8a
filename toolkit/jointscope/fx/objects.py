"""Walks tuples, lists, mappings and dataclasses, registered with torch or not."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for member in members(value).values():
        yield from tensors_in(member)


def with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Copies only those containers in which `change` replaced something."""
    if isinstance(value, Tensor):
        return change(value)
    old = members(value)
    new = {key: with_tensors(member, change) for key, member in old.items()}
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


def members(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}
