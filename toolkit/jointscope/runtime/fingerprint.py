"""What a hook's behaviour depends on, so that equal hooks share a graph and a changed one gets its own."""

import functools
from collections.abc import Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.internals import autograd
from jointscope.record.sources import is_users

Fingerprint = dict[tuple[Any, ...], Any]

_DEPTH, _WIDTH = 6, 64
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, CodeType)


class _Same:
    """Equal by identity. It holds on to its object, so that no other gets that identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def fingerprint(root: Any, ignored: Iterable[tuple[Any, ...]] = ()) -> Fingerprint:
    """Each value that `root` leads to, by its path."""
    found: Fingerprint = {}
    pending: list[tuple[tuple[Any, ...], Any]] = [((), root)]
    for path, value in pending:
        if path in ignored:
            continue
        parts = _parts(value) if len(path) < _DEPTH else None
        if isinstance(value, _PLAIN):
            found[path] = type(value), repr(value) if isinstance(value, float) else value
        elif parts is None or len(parts) > _WIDTH:
            found[path] = _Same(value), autograd.version_of(value) if isinstance(value, Tensor) else None
        else:
            found[path] = type(value), list(parts)
            pending += (((*path, key), part) for key, part in parts.items())
    return found


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, FunctionType):
        code = value.__code__
        parts = {"<code>": code, "<defaults>": value.__defaults__, "<keywords>": value.__kwdefaults__}
        parts |= dict(zip(code.co_freevars, map(_contents, value.__closure__ or ()), strict=True))
        names = _global_names(code) if is_users(code.co_filename) else ()
        return parts | {name: value.__globals__[name] for name in names if name in value.__globals__}
    if isinstance(value, MethodType):
        return {"<function>": value.__func__, "<self>": value.__self__}
    if isinstance(value, functools.partial):
        return {"<function>": value.func, "<arguments>": value.args, **value.keywords}
    if isinstance(value, list | tuple | dict):
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    if isinstance(value, Tensor | ModuleType | type | fx.GraphModule) or not hasattr(value, "__dict__"):
        return None
    if isinstance(value, torch.nn.Module):  # a whole model would take too long
        return {"<self>": id(value)} | {name: each for name, each in vars(value).items() if name[0] != "_"}
    return None if callable(value) and type(value).__module__.startswith("torch") else vars(value)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


@functools.lru_cache
def _global_names(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _global_names(each))
    return [*code.co_names, *inner]
