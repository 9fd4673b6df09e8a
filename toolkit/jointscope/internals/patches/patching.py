"""Wraps an attribute of torch for as long as an ExitStack is open."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any
from weakref import WeakSet

from torch._C._dynamo import eval_frame
from torch._dynamo.types import FrameAction, FrameExecStrategy

from jointscope.internals.support import UnsupportedTorch

_NEVER_COMPILE = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
_retired: WeakSet[Any] = WeakSet()
Reader = Callable[[Any, Any, FrameType], Any]
_intercepted: dict[tuple[type, str], tuple[Any, bool, list[Reader]]] = {}


def wrap(stack: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Routes calls of `owner.name` through `around(original, *args, **kwargs)`.

    Wrappers may be undone in any order. One that is undone while another lies on top of it, or
    that somebody kept a reference to, only passes calls on.
    """
    active = True

    def make(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if active else original(*args, **kwargs)

        return wrapper

    def deactivate() -> None:
        nonlocal active
        active = False

    substitute(stack, owner, name, make)
    stack.callback(deactivate)


def substitute(stack: ExitStack, owner: Any, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    """Puts `make(original)` in the place of `owner.name`. It saves a call, where `wrap` would be too slow."""
    if name not in vars(owner):
        raise UnsupportedTorch(f"it has no {owner.__name__}.{name}")
    original = getattr(owner, name)
    is_static = isinstance(vars(owner)[name], staticmethod)
    wrapper = functools.wraps(original)(make(original))

    def install(function: Callable[..., Any]) -> None:
        setattr(owner, name, staticmethod(function) if is_static else function)

    def undo() -> None:
        _retired.add(wrapper)
        while (top := getattr(owner, name)) in _retired:
            install(top.__wrapped__)

    # Eager code between graph breaks can call a wrapper, and Dynamo would then compile it.
    eval_frame.set_code_exec_strategy(wrapper.__code__, _NEVER_COMPILE)  # type: ignore[attr-defined]
    stack.callback(undo)
    install(wrapper)


def assign(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def intercept_reads(stack: ExitStack, owner: type, name: str, reader: Reader) -> None:
    """A read of a slot or property of `owner` gives `reader(instance, value, the frame that reads)`."""
    key, descriptor = (owner, name), getattr(owner, name, None)
    if not hasattr(descriptor, "__set__"):
        raise UnsupportedTorch(f"it has no slot {owner.__name__}.{name}")

    def read(instance: Any) -> Any:
        value = _intercepted[key][0].__get__(instance)
        for each in _intercepted[key][2]:
            value = each(instance, value, sys._getframe(1))
        return value

    def undo() -> None:
        original, is_own, readers = _intercepted[key]
        readers.remove(reader)
        if not readers:
            del _intercepted[key]
            setattr(owner, name, original) if is_own else delattr(owner, name)

    if key not in _intercepted:
        _intercepted[key] = descriptor, name in vars(owner), []
        setattr(owner, name, property(read, descriptor.__set__))  # type: ignore[union-attr]
    _intercepted[key][2].append(reader)
    stack.callback(undo)
