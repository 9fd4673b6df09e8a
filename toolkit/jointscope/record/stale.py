"""Finds hooks, methods and gradients that a compiled graph lacks, though its guards still pass.

A graph's first call notes its frozen parameters, and the tables of hooks that no guard covers. A later call
looks into those tables only if some hook was registered since.
"""

import functools
import inspect
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import nn

from jointscope.fx.sources import definition, hook_source, is_users, user_source
from jointscope.internals import fx_meta, guards
from jointscope.internals.listener import CallCounter
from jointscope.internals.patches import calls
from jointscope.model.hazards import StaleModule, Unfrozen
from jointscope.model.records import Source
from jointscope.model.text import listed
from jointscope.record.names import Name, QualifiedNames

# Its hooks stay for good, but act only in a call that asks for hidden states, which has a graph of its own.
_IDLE_HOOKS = "transformers.utils.output_capturing"
# For a graph that other layers go on using, after the one that it was compiled for is unfrozen.
_MAX_LOOKS = 256


@dataclass(eq=False)
class _Graph:
    guards: guards.Guards
    frame: Source
    calls: CallCounter | None  # None for one of the user's own, under capture
    frozen: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    tables: list["_Table"] = field(default_factory=list)
    unread: list["_Table"] = field(default_factory=list)  # those with hooks that a call may yet miss
    next_hook_id: int | None = None  # when `unread` was made
    previous_call: int = 0
    looks: int = 0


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
        self._missing: dict[tuple[str, Source, bool], dict[str, None]] = defaultdict(dict)  # hooks' modules
        self._unfrozen: dict[Source, dict[str, None]] = defaultdict(dict)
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
        # A module of torch's own has no frame of the user's, so the line that calls it stands in.
        caller = None if is_users(code.co_filename) else user_source(traceback.extract_stack())
        for at, each in enumerate(guards.guards_of(code, self.includes_the_users_graphs)):
            graph = _Graph(each, caller or definition(code), None if at else counter)
            self._add(graph, variables, None)
            if torch.is_grad_enabled():
                self._read_parameters(graph, variables)
            if graph.calls:
                counter.on_call = functools.partial(self._on_call, graph, counter)
            else:
                for table in graph.tables:
                    self._read_hooks(table)
            variable = next((name for name, value in variables.items() if value is entry), None)
            if variable and graph.calls and isinstance(entry, nn.Module):
                self._graphs[type(entry)].append((variable, graph))
                for layer, layer_calls in self._layers[type(entry)]:
                    self._add(graph, {variable: layer()}, layer_calls)

    def _add(self, graph: _Graph, variables: dict[str, Any], layer: CallCounter | None) -> None:
        graph.next_hook_id = None
        called = list(graph.guards.called_modules(variables))
        names = self._names.by_id() if called else {}
        for kind in guards.HOOK_TABLES if called else ():
            if not layer and not graph.guards.knows_global_hooks(kind):
                graph.tables.append(_Table(guards.global_hooks(kind), kind, None, graph))
            for expression, module in called:
                name = _name(module, expression, names)
                if graph.guards.knows_hooks(expression, kind):
                    self._known_to[id(getattr(module, kind))].append(graph)
                else:
                    graph.tables.append(_Table(getattr(module, kind), kind, name, graph, layer))
        if graph.calls and not layer and not graph.guards.knows_forward():
            self._forwards |= {type(module): _forward(type(module)) for _, module in called}

    def _on_call(self, graph: _Graph, counter: CallCounter) -> None:
        if counter.next_hook_id != graph.next_hook_id:
            graph.next_hook_id = counter.next_hook_id
            graph.unread = [table for table in graph.tables if table.hooks]
        if graph.unread:
            graph.unread = [table for table in graph.unread if not self._read_hooks(table)]
        graph.previous_call = counter.latest
        for reference in graph.frozen:
            if (parameter := reference()) is not None and parameter.requires_grad:
                # This call may be for another layer, whose parameters are still frozen.
                graph.looks += 1
                self._read_parameters(graph, calls.variables_of_graph_caller())
                break

    def _read_parameters(self, graph: _Graph, variables: dict[str, Any]) -> None:
        frozen, unfrozen = [], []
        for expression, module, name in graph.guards.frozen_parameters(variables):
            parameter = getattr(module, name)
            if parameter.requires_grad:
                unfrozen.append((expression, module, name))
            else:
                frozen.append(weakref.ref(parameter))
        if unfrozen or graph.looks in (0, _MAX_LOOKS):
            graph.frozen = frozen if graph.looks < _MAX_LOOKS else []
        if unfrozen and (graph.calls or graph.guards.passes(variables)):
            names = self._names.by_id()
            for expression, module, name in unfrozen:
                self._unfrozen[graph.frame][f"{_name(module, expression, names)}.{name}".lstrip(".")] = None

    def _read_hooks(self, table: _Table) -> bool:
        """Notes the hooks that this call misses. False if the call is not for the table's layer."""
        if table.layer:
            knowing = (each.calls.latest for each in self._known_to.get(id(table.hooks), ()) if each.calls)
            if table.layer.latest < max([table.graph.previous_call, *knowing]):
                return False
        for hook in list(table.hooks.values()):
            if getattr(hook, "__module__", None) != _IDLE_HOOKS:
                text, source = _describe(hook, table.kind)
                key = text, source or table.graph.frame, table.module is None
                self._missing[key][table.module or ""] = None
        return True

    def facts(self) -> Iterator[StaleModule | Unfrozen]:
        for source, parameters in self._unfrozen.items():
            yield Unfrozen(tuple(parameters), source)
        for (text, source, is_global), modules in self._missing.items():
            yield StaleModule(listed(list(modules)), "global hook" if is_global else "hook", text, source)
        for kind, forward in self._forwards.items():
            if _forward(kind) is not forward:
                yield StaleModule(kind.__name__, "forward", "", hook_source(kind.forward))


def _name(module: nn.Module, expression: str, names: dict[int, Name]) -> str:
    return names[id(module)].text if id(module) in names else fx_meta.readable_expression(expression)


def _forward(kind: type[nn.Module]) -> Any:
    return inspect.getattr_static(kind, "forward")


def _describe(hook: Any, kind: str) -> tuple[str, Source | None]:
    function = getattr(hook, "func", hook)
    name = getattr(function, "__name__", type(function).__name__)
    source = hook_source(hook) or hook_source(type(hook).__call__)
    return f"{kind.strip('_').replace('_', ' ').removesuffix('s')} {name}", source
