"""Finds hooks and methods that a compiled graph lacks, though its guards still pass.

A graph's first call notes the tables of hooks that no guard covers, and the end of the run looks into them.
"""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch import nn

from jointscope.fx.sources import definition, hook_source
from jointscope.internals import fx_meta, guards
from jointscope.internals.listener import CallCounter
from jointscope.internals.patches import calls
from jointscope.model.hazards import StaleModule
from jointscope.model.records import Source
from jointscope.model.text import listed
from jointscope.record.names import QualifiedNames

# Its hooks stay for good, but act only in a call that asks for hidden states, which has a graph of its own.
_IDLE_HOOKS = "transformers.utils.output_capturing"


@dataclass(frozen=True)
class _Graph:
    guards: guards.Guards
    frame: Source
    calls: CallCounter | None  # None for one of the user's own, under capture


@dataclass(frozen=True)
class _Table:
    """Holds the hooks but not their module, which the run must not keep alive."""

    hooks: dict[int, Any]
    kind: str
    module: str | None  # None for the hooks of all modules
    graph: _Graph
    layer: CallCounter | None = None  # the calls of a layer that may share the graph of another


class StaleLog:
    def __init__(self) -> None:
        self.includes_the_users_graphs = False
        self._names = QualifiedNames()
        self._tables: list[_Table] = []
        self._known_to: dict[int, list[_Graph]] = defaultdict(list)  # by the id of a table of hooks
        self._forwards: dict[type[nn.Module], Any] = {}
        # Layers that are compiled one by one share their graphs. These are by the layer's class.
        self._layers: dict[type, list[tuple[weakref.ref[nn.Module], CallCounter]]] = defaultdict(list)
        self._graphs: dict[type, list[tuple[str, _Graph]]] = defaultdict(list)

    def add_entry(self, entry: Any, counter: CallCounter) -> None:
        if isinstance(entry, nn.Module):
            for module in (*calls.calling_modules(), entry):
                self._names.add(module)
            self._layers[type(entry)].append((weakref.ref(entry), counter))
            for variable, graph in self._graphs[type(entry)]:
                self._add(graph, {variable: entry}, counter)

    def add_graph(self, code: CodeType, counter: CallCounter, variables: dict[str, Any], entry: Any) -> None:
        for at, each in enumerate(guards.guards_of(code, self.includes_the_users_graphs)):
            graph = _Graph(each, definition(code), None if at else counter)
            self._add(graph, variables, None)
            variable = next((name for name, value in variables.items() if value is entry), None)
            if variable and graph.calls and isinstance(entry, nn.Module):
                self._graphs[type(entry)].append((variable, graph))
                for layer, layer_calls in self._layers[type(entry)]:
                    self._add(graph, {variable: layer()}, layer_calls)

    def _add(self, graph: _Graph, variables: dict[str, Any], layer: CallCounter | None) -> None:
        called = list(graph.guards.called_modules(variables))
        names = self._names.by_id() if called else {}
        for kind in guards.HOOK_TABLES if called else ():
            if not layer and not graph.guards.knows_global_hooks(kind):
                self._tables.append(_Table(guards.global_hooks(kind), kind, None, graph))
            for expression, module in called:
                name = (
                    names[id(module)].text if id(module) in names else fx_meta.readable_expression(expression)
                )
                if graph.guards.knows_hooks(expression, kind):
                    self._known_to[id(getattr(module, kind))].append(graph)
                else:
                    self._tables.append(_Table(getattr(module, kind), kind, name, graph, layer))
        if graph.calls and not layer and not graph.guards.knows_forward():
            self._forwards |= {type(module): _forward(type(module)) for _, module in called}

    def facts(self) -> Iterator[StaleModule]:
        owners: dict[tuple[str, Source, bool], dict[str, None]] = defaultdict(dict)
        for table in self._tables:
            for hook in self._missed(table):
                text, source = _describe(hook, table.kind)
                owners[text, source or table.graph.frame, table.module is None][table.module or ""] = None
        for (text, source, is_global), modules in owners.items():
            yield StaleModule(listed(list(modules)), "global hook" if is_global else "hook", text, source)
        for kind, forward in self._forwards.items():
            if _forward(kind) is not forward:
                yield StaleModule(kind.__name__, "forward", "", hook_source(kind.forward))

    def _missed(self, table: _Table) -> Iterator[Any]:
        def ran_since(graph: _Graph, layer: CallCounter) -> bool:
            return graph.calls is not None and graph.calls.latest > layer.latest

        if layer := table.layer:
            knowing = self._known_to.get(id(table.hooks), ())
            if not ran_since(table.graph, layer) or any(ran_since(each, layer) for each in knowing):
                return
        for number, hook in list(table.hooks.items()):
            was_there = table.graph.calls is None or number < table.graph.calls.next_hook_id
            if was_there and getattr(hook, "__module__", None) != _IDLE_HOOKS:
                yield hook


def _forward(kind: type[nn.Module]) -> Any:
    return inspect.getattr_static(kind, "forward")


def _describe(hook: Any, kind: str) -> tuple[str, Source | None]:
    function = getattr(hook, "func", hook)
    name = getattr(function, "__name__", type(function).__name__)
    source = hook_source(hook) or hook_source(type(hook).__call__)
    return f"{kind.strip('_').replace('_', ' ').removesuffix('s')} {name}", source
