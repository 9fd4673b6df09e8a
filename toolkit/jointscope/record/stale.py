"""Finds hooks and methods that a compiled graph lacks, though its guards still pass.

A graph's first call notes the tables of hooks that no guard covers, and the end of the run looks into them.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch import nn

from jointscope.fx.sources import definition, hook_source
from jointscope.internals import guards
from jointscope.internals.listener import CallCounter
from jointscope.internals.patches import calls
from jointscope.model.hazards import StaleModule
from jointscope.model.records import Source
from jointscope.model.text import listed
from jointscope.record.names import QualifiedNames


@dataclass(frozen=True)
class _Table:
    """Holds the hooks but not their module, which the run must not keep alive."""

    hooks: dict[int, Any]
    kind: str
    module: str | None  # None for the hooks of all modules
    next_hook_id: Callable[[], float]  # as of the graph's latest call
    frame: Source
    is_guess: bool = False  # the module shares the graph of another, unless it has compiled its own


class StaleLog:
    def __init__(self) -> None:
        self.includes_the_users_graphs = False
        self._names = QualifiedNames()
        self._tables: list[_Table] = []
        self._known: set[int] = set()
        self._forwards: dict[type[nn.Module], Any] = {}
        self._graphs: dict[type, list[tuple[str, guards.Guards, CallCounter, Source]]] = {}

    def add_graph(self, code: CodeType, counter: CallCounter, variables: dict[str, Any], entry: Any) -> None:
        self._names.add(entry)
        for name, value in variables.items():
            self._names.add(value, "" if name == "self" else name)
        own = [name for name, value in variables.items() if value is entry and isinstance(entry, nn.Module)]
        for at, each in enumerate(guards.guards_of(code, self.includes_the_users_graphs)):
            self._add(each, variables, definition(code), None if at else counter, is_guess=False)
            for name in () if at else own:
                self._graphs.setdefault(type(entry), []).append((name, each, counter, definition(code)))

    def add_entry(self, entry: Any) -> None:
        """Layers that are compiled one by one share the graph of the first."""
        for module in calls.calling_modules():
            self._names.add(module)
        for name, each, counter, frame in self._graphs.get(type(entry), ()):
            self._add(each, {name: entry}, frame, counter, is_guess=True)

    def _add(
        self,
        graph: guards.Guards,
        variables: dict[str, Any],
        frame: Source,
        counter: CallCounter | None,
        is_guess: bool,
    ) -> None:
        def next_hook_id() -> float:
            return counter.next_hook_id if counter else math.inf

        called = list(graph.called_modules(variables))
        names = self._names.by_id() if called else {}
        for kind in guards.HOOK_TABLES if called else ():
            if not graph.knows_global_hooks(kind):
                self._tables.append(_Table(guards.global_hooks(kind), kind, None, next_hook_id, frame))
            for expression, module in called:
                name = names[id(module)].text if id(module) in names else type(module).__name__
                if graph.knows_hooks(expression, kind):
                    self._known.add(id(getattr(module, kind)))
                else:
                    self._tables.append(
                        _Table(getattr(module, kind), kind, name, next_hook_id, frame, is_guess)
                    )
        if counter and not is_guess and not graph.knows_forward():
            self._forwards |= {type(module): _forward(type(module)) for _, module in called}

    def facts(self) -> Iterator[StaleModule]:
        owners: dict[tuple[str, Source, bool], dict[str, None]] = {}
        for table in self._tables:
            is_known = table.is_guess and id(table.hooks) in self._known
            for number, hook in () if is_known else list(table.hooks.items()):
                if number < table.next_hook_id():
                    text, source = _describe(hook, table.kind)
                    key = text, source or table.frame, table.module is None
                    owners.setdefault(key, {})[table.module or ""] = None
        for (text, source, is_global), modules in owners.items():
            yield StaleModule(listed(list(modules)), "global hook" if is_global else "hook", text, source)
        for kind, forward in self._forwards.items():
            if _forward(kind) is not forward:
                yield StaleModule(kind.__name__, "forward", "", hook_source(kind.forward))


def _forward(kind: type[nn.Module]) -> Any:
    return inspect.getattr_static(kind, "forward")


def _describe(hook: Any, kind: str) -> tuple[str, Source | None]:
    function = getattr(hook, "func", hook)
    name = getattr(function, "__name__", type(function).__name__)
    source = hook_source(hook) or hook_source(type(hook).__call__)
    return f"{kind.strip('_').replace('_', ' ').removesuffix('s')} {name}", source
