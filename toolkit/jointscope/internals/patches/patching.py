"""Patches torch for as long as an ExitStack is open, unless a target is gone or has changed."""

import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

from torch._C._dynamo import eval_frame
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.utils._config_module import ConfigModule

from jointscope.internals import support
from jointscope.internals.listener import call_or_report, report_bug, report_limitation

Function = Callable[..., Any]

_NEVER_COMPILE = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
# Patches that have ended while another still lay on top of them, each with what it had replaced.
_ended: dict[object, object] = {}


class Target(NamedTuple):
    """An attribute of torch or Triton, as "module:Class.name". A function has its expected `signature`.

    That lists the parameters' names in order. "..." stands for any others, and "a|b" for either name.
    """

    path: str
    signature: str | None = None

    def resolve(self) -> tuple[Any, str]:
        """The module or class that has the attribute, and the attribute's name."""
        module, _, dotted = self.path.partition(":")
        owner, _, name = dotted.rpartition(".")
        return pkgutil.resolve_name(f"{module}:{owner}"), name

    def problem(self) -> str | None:
        """Why it cannot be patched, if so."""
        try:
            owner, name = self.resolve()
            if self.signature is None and _is_set_in_init(owner, name):
                return None
            value = getattr(owner, name)
        except (ImportError, AttributeError):
            return f"{self.path} is gone"
        if self.signature is None:
            return None
        try:
            actual = "".join(f"{name}," for name in inspect.signature(value).parameters)
        except (TypeError, ValueError):  # it is no longer a Python function
            actual = "?"
        names = self.signature.replace(",", "").split()
        expected = "".join(r"(\w+,)*" if name == "..." else f"({name})," for name in names)
        return None if re.fullmatch(expected, actual) else f"{self.path} has a new signature"


class Feature:
    """Patches that work only together. If one target has a problem, none is applied, and `loss` is reported.

    The methods take the last part of a target's path as its `name`.
    """

    def __init__(self, loss: str, *targets: Target) -> None:
        self.loss, self.targets = loss, targets

    def is_available(self) -> bool:
        problem = next(filter(None, map(Target.problem, self.targets)), None)
        if problem:
            report_limitation(f"{self.loss}, because {problem}. {support.INSTALL_ADVICE}")
        return problem is None

    def substitute(self, stack: ExitStack, name: str, make: Callable[[Function], Function]) -> None:
        """Replaces a function by `make(original)`. That saves a call where `wrap` would be too slow."""
        for owner, attribute in self._find(name):
            original = getattr(owner, attribute)
            wrapper = functools.wraps(original)(make(original))
            never_compile(wrapper)
            is_static = isinstance(inspect.getattr_static(owner, attribute), staticmethod)
            _install(stack, owner, attribute, staticmethod(wrapper) if is_static else wrapper)

    def wrap(self, stack: ExitStack, name: str, around: Function) -> None:
        """Routes a function's calls through `around(original, *args, **kwargs)`."""
        is_active = _while_open(stack)

        def make(original: Function) -> Function:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return around(original, *args, **kwargs) if is_active else original(*args, **kwargs)

            return wrapper

        self.substitute(stack, name, make)

    def observe(self, stack: ExitStack, name: str, around: Function) -> None:
        """Like `wrap`, for an `around` that only looks on. If it fails, torch's call still goes through."""
        self.wrap(stack, name, functools.partial(_call_observed, around))

    def observe_reads(
        self, stack: ExitStack, name: str, reader: Callable[[Any, Any, FrameType], Any]
    ) -> None:
        """Calls `reader(instance, value, frame)` at each read of a slot. It may return another value."""
        for owner, attribute in self._find(name):
            slot, is_active = getattr(owner, attribute), _while_open(stack)

            def read(instance: Any, slot: Any = slot, is_active: object = is_active) -> Any:
                value, frame = slot.__get__(instance), sys._getframe()
                while frame.f_back and frame.f_code.co_filename == __file__:  # nested runs stack these
                    frame = frame.f_back
                return (is_active and call_or_report(reader, instance, value, frame)) or value

            _install(stack, owner, attribute, property(read, slot.__set__))

    def assign(self, stack: ExitStack, name: str, value: Any, instance: Any = None) -> None:
        """Sets a variable or a config option, or the attribute of one `instance` of the target's class."""
        for owner, attribute in self._find(name):
            holder = owner if instance is None else instance
            if isinstance(holder, ConfigModule):
                stack.enter_context(holder.patch({attribute: value}))
            else:
                stack.callback(setattr, holder, attribute, getattr(holder, attribute))
                setattr(holder, attribute, value)

    def _find(self, name: str) -> list[tuple[Any, str]]:
        named = [target for target in self.targets if target.path.endswith((f":{name}", f".{name}"))]
        assert named, f"{name} is not in the table of patches"
        return [target.resolve() for target in named] if self.is_available() else []


def never_compile(function: Function) -> None:
    """Eager code between graph breaks can call one of our functions, and Dynamo would then compile it."""
    eval_frame.set_code_exec_strategy(function.__code__, _NEVER_COMPILE)


def _is_set_in_init(owner: Any, name: str) -> bool:
    inits = (inspect.unwrap(vars(base).get("__init__", print)) for base in getattr(owner, "__mro__", ()))
    return any(name in init.__code__.co_names for init in inits if inspect.isfunction(init))


def _while_open(stack: ExitStack) -> list[bool]:
    """A list that is true until `stack` closes. Torch may keep a reference to a wrapper for longer."""
    stack.callback((flag := [True]).clear)
    return flag


def _install(stack: ExitStack, owner: Any, name: str, patch: object) -> None:
    """Patches may end in any order. One that has another on top of it stays until that one ends."""
    replaced = vars(owner).get(name)

    def undo() -> None:
        _ended[patch] = replaced
        while (top := vars(owner).get(name)) in _ended:
            if (below := _ended.pop(top)) is None:  # the attribute was inherited
                delattr(owner, name)
            else:
                setattr(owner, name, below)

    stack.callback(undo)
    setattr(owner, name, patch)


def _call_observed(around: Function, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    results: list[Any] = []
    errors: list[Exception] = []

    def call_original(*args: Any, **kwargs: Any) -> Any:
        try:
            results.append(original(*args, **kwargs))
        except Exception as error:
            errors.append(error)
            raise
        return results[0]

    vars(call_original)["__wrapped__"] = original  # for inspect.signature; functools.wraps is slower
    try:
        return around(call_original, *args, **kwargs)
    except Exception as error:
        if error in errors:
            errors.clear()  # a cycle through the traceback would keep the step's tensors alive
            raise
        report_bug(getattr(around, "func", around), error)
    if errors:
        raise errors.pop()
    return results[0] if results else original(*args, **kwargs)
