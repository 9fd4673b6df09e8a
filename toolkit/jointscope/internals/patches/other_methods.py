"""Reports methods that are called on what torch.compile(module) returns, and that bypass its forward."""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import MethodType
from typing import Any

from torch import nn
from torch._guards import CompileContext

from jointscope.internals.listener import Listener, call_or_report
from jointscope.internals.patches import table
from jointscope.internals.patches.backward_calls import callers
from jointscope.internals.patches.calls import is_compiled


def observe(stack: ExitStack, listener: Listener) -> None:
    seen: set[Any] = set()

    def report(method: MethodType) -> None:
        module = method.__self__
        if not isinstance(module, nn.Module) or any(map(is_compiled, (method, *module.modules()))):
            return
        if method.__name__ == "generate" or _runs_layers(module, method.__name__, set()):
            listener.on_other_method(method, callers(sys._getframe()))

    def make(original: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def get_attribute(wrapper: Any, name: str) -> Any:
            found = original(wrapper, name)
            if type(found) is MethodType and found.__func__ not in seen and not CompileContext.try_get():
                seen.add(found.__func__)
                call_or_report(report, found)
            return found

        return get_attribute

    table.OTHER_METHODS.substitute(stack, "__getattr__", make)


def _runs_layers(module: nn.Module, method: str, visited: set[str]) -> bool:
    """Whether the method's source calls the module or one of its children, itself or by another method."""
    function = getattr(type(module), method, None)
    if method in visited or not inspect.isfunction(function):
        return False
    visited.add(method)
    text, this = "", next(iter(inspect.signature(function).parameters), "self")
    with suppress(OSError):  # defined by exec, or in a plain interpreter
        text = inspect.getsource(function)
    called = re.findall(rf"\b{this}(?:\.(\w+))?(?:\[[^]]*\])?\(", text)
    loops = re.findall(rf"\b(\w+) in [\w(]*\b{this}\.(\w+)", text)
    called += (name for variable, name in loops if re.search(rf"(?<![\w.]){variable}\(", text))
    layers = {"", "forward", *dict(module.named_children())}
    return any(name in layers or _runs_layers(module, name, visited) for name in called)
