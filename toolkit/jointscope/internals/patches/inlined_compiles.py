"""Notices when Dynamo inlines a result of js.compile into an outer compile, which drops its settings."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from jointscope.internals.listener import Listener
from jointscope.internals.patches import table

_names: dict[int, str] = {}  # by the id of the compiled function or module


def register(compiled: Any, name: str) -> None:
    _names[id(compiled)] = name
    weakref.finalize(compiled, _names.pop, id(compiled))


def observe(stack: ExitStack, listener: Listener) -> None:
    def trace_value(original: Callable[..., Any], builder: Any, value: Any) -> Any:
        if name := _names.get(id(value)):
            listener.note(
                f"Torch inlines {name} into a compile around it, unless it has a graph break. The settings "
                "that js.compile gave it are then lost. Call it from eager code, and record with js.watch."
            )
        return original(builder, value)

    table.INLINED_COMPILES.observe(stack, "_wrap", trace_value)
