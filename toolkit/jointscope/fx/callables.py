"""Names functions, modules and Dynamo's frames as their author would, looking through what wraps them."""

import contextlib
import functools
import inspect
import linecache
import re
import traceback
import weakref
from collections.abc import Hashable, Mapping
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from jointscope.fx.sources import definition, user_source
from jointscope.internals.listener import FrameStart
from jointscope.internals.patches import calls
from jointscope.model.records import Source

_AFTER = " after line "
_MODULE_CALLS = ("forward", "__call__", "_call_impl", "_wrapped_call_impl")
_PARALLEL_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.")
_WRAPPER_NAME = re.compile(r"_*(wrap(per|ped)?|inner|decorat(ed|or))(_(fn|func|function))?")
_WRAPS = re.compile(r"@(?:\w+\.)?wraps\((\w+)")
_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class FrameName(NamedTuple):
    name: str
    source: Source
    wraps: Hashable  # for the code of a decorator or of torch, which many share, whom it runs for. Else None


def function_of(target: Any) -> Any:
    """The function that a call of `target` runs."""
    if isinstance(target, functools.partial):
        return function_of(target.func)
    if isinstance(target, nn.Module):
        return target.forward
    return target if inspect.isroutine(target) else type(target).__call__


def describe_callable(target: Any, instance: Any = None) -> tuple[str, Source | None]:
    """The name of a function or a module, and its definition, or else the line that is calling.

    `instance` is the first argument of the call, which a method is named for.
    """
    function, instance = _unwrap(target, instance)
    if code := getattr(function, "__code__", None):
        return _name(code, instance), definition(code)
    name = _class_name(instance) if isinstance(instance, nn.Module) else function.__name__
    return name, user_source(traceback.extract_stack())


def describe_frame(frame: FrameStart, name_before_break: str | None) -> FrameName:
    """A frame that resumes after a break may have lost `self`, so it builds on the name before the break."""
    code, variables = frame.code, frame.variables
    original = calls.original_code(code)
    instance = _first_argument(original, variables)
    wrapped = _wrapped_by(original, variables)
    if original.co_name == "__call__" and hasattr(instance, "__wrapped__"):  # a decorator that is a class
        wrapped, instance = instance, _first_argument(original, variables, skip=1)
    name, source = (
        (_name(original, instance), None) if wrapped is None else describe_callable(wrapped, instance)
    )
    wraps: Hashable = None
    if wrapped is not None:
        owner = _unwrap(wrapped, None)[1]
        wraps = weakref.ref(owner) if isinstance(owner, nn.Module) else (name, source)
    if original is code:
        return FrameName(name, source or definition(code), wraps)
    name = f"{(name_before_break or name).partition(_AFTER)[0]}{_AFTER}{code.co_firstlineno}"
    decorator = f" of @{original.co_qualname.partition('.')[0]}" if wraps else ""
    return FrameName(name + decorator, definition(code), wraps)


def _unwrap(target: Any, instance: Any) -> tuple[Any, Any]:
    """The innermost function of `target`, and the object that it is a method of."""
    seen: list[Any] = []
    while not any(target is each for each in seen):  # a recursive function is in its own closure
        seen.append(target)
        if isinstance(target, nn.Module):
            instance = _user_module(target)
            target = instance.forward
        elif isinstance(target, functools.partial):
            target, instance = target.func, next(iter(target.args), instance)
        elif inspect.ismethod(target):
            instance = target.__self__
            is_call = isinstance(instance, nn.Module) and target.__name__ in _MODULE_CALLS[1:]
            target = instance if is_call else target.__func__
        elif hasattr(target, "__wrapped__"):
            target = target.__wrapped__
        elif inspect.isfunction(target):
            wrapped = _wrapped_by(target.__code__, _closure(target))
            target = target if wrapped is None else wrapped
        elif not inspect.isroutine(target):
            target, instance = type(target).__call__, target
    return function_of(target), instance


def _wrapped_by(code: CodeType, variables: Mapping[str, Any]) -> Any:
    """If `code` is a decorator's wrapper, what it wraps. A frame has no function with a `__wrapped__`."""
    free = {name: variables.get(name) for name in code.co_freevars}
    functions = {name: each for name, each in free.items() if callable(each) and not inspect.isclass(each)}
    if wraps := _WRAPS.search(linecache.getline(code.co_filename, code.co_firstlineno)):
        return functions.get(wraps[1])
    passes_all_on = code.co_flags & _ANY_ARGUMENTS == _ANY_ARGUMENTS
    if len(functions) == 1 and (passes_all_on or _WRAPPER_NAME.fullmatch(code.co_name)):
        return functions.popitem()[1]
    return None


def _closure(function: Any) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    return variables


def _first_argument(code: CodeType, variables: Mapping[str, Any], skip: int = 0) -> Any:
    arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if isinstance(rest, tuple) else ()
    return next(iter(arguments[skip:]), None)


def _name(code: CodeType, instance: Any) -> str:
    *outer, name = (part for part in code.co_qualname.split(".") if part != "<locals>")
    if isinstance(instance, nn.Module):
        forward, _ = _unwrap(instance, None)
        if name in _MODULE_CALLS or code is getattr(forward, "__code__", None):
            return _class_name(_user_module(instance))
    if name == "<lambda>":
        return f"lambda at {definition(code)}"
    if outer and name.startswith("<"):
        return f"comprehension in {'.'.join(outer)}"
    if outer and any(each.__name__ == outer[-1] for each in type(instance).__mro__):
        return f"{_class_name(instance)}.{name}"  # AdamW.step, though Adam defines it
    if outer and _WRAPPER_NAME.fullmatch(name):
        return f"{outer[-1]}.{name}"
    return code.co_qualname.rpartition("<locals>.")[2]


def _user_module(module: nn.Module) -> nn.Module:
    """What is inside torch.compile, DDP, FSDP and `checkpoint_wrapper`."""
    module = calls.uncompiled(module)
    children = list(module.children())
    is_wrapper = _user_class(module) is nn.Module and len(children) == 1
    return _user_module(children[0]) if is_wrapper else module


def _user_class(instance: Any) -> type:
    """`fully_shard` gives a module a new class, such as FSDPBlock, which derives from the user's."""
    return next(each for each in type(instance).__mro__ if not each.__module__.startswith(_PARALLEL_WRAPPERS))


def _class_name(instance: Any) -> str:
    users = _user_class(instance)
    return (type(instance) if users in (nn.Module, object) else users).__name__
