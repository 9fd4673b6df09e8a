"""Rebuilds records from parsed JSON, checking every value against the record's annotations."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

Decoder = Callable[[Any], Any]


@functools.cache
def decoder(annotation: Any) -> Decoder:
    """A function that returns its argument as an `annotation`, or raises TypeError."""
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return _record_decoder(annotation)
    if origin in (types.UnionType, typing.Union):
        plain = {member for member in members if member in (bool, int, float, str, types.NoneType)}
        (other,) = [decoder(member) for member in members if member not in plain] or [_reject]
        return lambda value: value if type(value) in plain else other(value)
    if origin is Literal:
        return lambda value: value if value in members else _reject(value)
    if origin is tuple:
        item = decoder(members[0])
        return lambda value: tuple(map(item, _expect(list, value)))
    if origin is dict:
        item = decoder(members[1])
        return lambda value: {key: item(entry) for key, entry in _expect(dict, value).items()}
    return functools.partial(_expect, annotation)


def _record_decoder(record: type) -> Decoder:
    fields = {name: decoder(annotation) for name, annotation in typing.get_type_hints(record).items()}
    return lambda value: record(
        **{name: fields.get(name, _reject)(entry) for name, entry in _expect(dict, value).items()}
    )


def _expect(kind: type, value: Any) -> Any:
    return value if type(value) is kind else _reject(value)


def _reject(value: Any) -> Any:
    raise TypeError(f"unexpected value {value!r:.60}")
