"""Follows each block of memory through a graph, or through the code that Inductor made of it."""

import ast
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy
from torch import fx
from torch._inductor import ir

from jointscope.internals import effects, fx_meta
from jointscope.model.memory import Allocations, Block


class _Ledger:
    """Counts references to each block, as Python does for the variables of a graph's code.

    A block is known by its position in `blocks`, and an input by its name. Time counts allocations.
    """

    def __init__(self, inputs: Iterable[str]) -> None:
        self.blocks: list[Block] = []
        self.inputs_freed: dict[str, int] = {}
        self._held: dict[object, set[int | str]] = {name: {name} for name in inputs}
        self._holders: Counter[int | str] = Counter(iter(self._held))  # type: ignore[arg-type]

    def make(self, variable: object, node: str, nbytes: int) -> None:
        self.blocks.append(Block(node, nbytes))
        self._hold(variable, {len(self.blocks) - 1})

    def share(self, variable: object, sources: Iterable[object]) -> None:
        self._hold(variable, {memory for source in sources for memory in self._held.get(source, ())})

    def drop(self, variable: object) -> None:
        for memory in self._held.pop(variable, ()):
            self._holders[memory] -= 1
            if self._holders[memory] == 0 and isinstance(memory, int):
                self.blocks[memory] = replace(self.blocks[memory], freed=len(self.blocks))
            elif self._holders[memory] == 0:
                self.inputs_freed[str(memory)] = len(self.blocks)

    def return_as(self, name: str, variables: Iterable[object]) -> None:
        self.share(("returned", name), variables)
        for memory in self._held["returned", name]:
            if isinstance(memory, int):
                block = self.blocks[memory]
                self.blocks[memory] = replace(block, returned_as=(*block.returned_as, name))

    def _hold(self, variable: object, memories: set[int | str]) -> None:
        self._holders.update(memories)
        self.drop(variable)
        self._held[variable] = memories


def of_graph(graph: fx.Graph, device: str) -> Allocations:
    """Each op allocates its results, and each value is freed after its last reader."""
    ledger = _Ledger(node.name for node in graph.find_nodes(op="placeholder"))
    last_reader = {source: node for node in graph.nodes for source in (node, *node.all_input_nodes)}
    for node in graph.nodes:
        sources = node.all_input_nodes
        if node.op == "output":
            for source in sources:
                ledger.return_as(source.name, [source.name])
            break
        if effects.is_view(node):
            ledger.share(node.name, [sources[0].name])
        elif effects.is_getitem(node):
            ledger.share(node.name, [(sources[0].name, node.args[1])])
        elif node.op == "call_function":
            for variable, tensor in _results(node):
                storage = fx_meta.storage_of(tensor)
                if shared := [source.name for source in sources if storage in fx_meta.storages(source)]:
                    ledger.share(variable, shared)
                elif str(tensor.device) == device:
                    ledger.make(variable, node.name, fx_meta.storage_bytes(tensor))
        for source in (*sources, node):
            if last_reader[source] is node:
                for variable in (source.name, *(variable for variable, _ in _results(source))):
                    ledger.drop(variable)
    return Allocations(tuple(ledger.blocks), ledger.inputs_freed)


def _results(node: fx.Node) -> Iterator[tuple[object, Any]]:
    value = fx_meta.value_of(node)
    members = dict(enumerate(value)) if isinstance(value, list | tuple) else value
    for key, member in members.items() if isinstance(members, dict) else [(None, value)]:
        for tensor in fx_meta.tensors_in(member)[:1]:
            yield (node.name if key is None else (node.name, key)), tensor


def of_code(
    text: str, lowering: Any, known: Collection[str], outputs: Sequence[str], device: str
) -> Allocations | None:
    """Reads the wrapper's own allocations, reuses and `del`s. None if it is not one Python function."""
    if lowering is None or lowering.cpp_wrapper or "\ndef partition_" in text:
        return None
    calls = (each for each in ast.walk(ast.parse(text)) if getattr(each, "name", None) == "call")
    if (call := next(calls, None)) is None:
        return None
    ledger, taken_out = _Ledger(lowering.graph_input_names), set()
    assigned = set(_names(call))
    for statement in _statements(call):
        if isinstance(statement, ast.Delete):
            for name in _names(statement):
                ledger.drop(name)
        elif isinstance(statement, ast.Return):
            for name, value in zip(outputs, getattr(statement.value, "elts", ()), strict=False):
                ledger.return_as(name, _names(value))
        elif isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
            buffer, sources = lowering.name_to_buffer.get(target.id), _names(statement.value)
            if buffer is None:
                continue
            is_alias = isinstance(statement.value, ast.Name) or sources[:1] == ["reinterpret_tensor"]
            aliased = buffer.get_inputs_that_alias_output()
            if results := _results_of_call(buffer, device):  # made now, while the arguments are still alive
                for each in results:
                    ledger.make(each.get_name(), _origin(each, known), _nbytes(each, lowering))
                names = {each.get_name() for each in results}
                ledger.share(target.id, names)
                taken_out |= names
                for name in names - assigned:  # nothing reads it
                    ledger.drop(name)
            elif target.id in taken_out:
                continue
            elif aliased or not _owns_memory(buffer):
                ledger.share(target.id, sources if is_alias else aliased)
            elif str(buffer.get_device()) == device:
                for source in sources if is_alias else ():  # its memory is reused
                    ledger.drop(source)
                ledger.make(target.id, _origin(buffer, known), _nbytes(buffer, lowering))
    return Allocations(tuple(ledger.blocks), ledger.inputs_freed, fused=True)


def _results_of_call(buffer: Any, device: str) -> list[Any]:
    """Of an op that Inductor calls as it is. Later lines take each out of what it returned."""
    if not isinstance(buffer.layout, ir.MultiOutputLayout) or buffer.get_inputs_that_alias_output():
        return []
    results = (
        each for each in fx_meta.leaves(getattr(buffer, "outputs", ())) if isinstance(each, ir.MultiOutput)
    )
    return [each for each in results if _owns_memory(each) and str(each.get_device()) == device]


def _statements(block: Any) -> Iterator[ast.stmt]:
    for statement in block.body:
        yield from _statements(statement) if hasattr(statement, "body") else [statement]


def _names(tree: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(tree) if isinstance(each, ast.Name)]


def _owns_memory(buffer: Any) -> bool:
    borrowed = ir.NonOwningLayout, ir.MutationLayoutSHOULDREMOVE
    return isinstance(buffer.layout, ir.Layout) and not isinstance(buffer.layout, borrowed)


def _origin(buffer: Any, known: Collection[str]) -> str:
    """The last node that went into the buffer, of those that the graph had before Inductor's passes."""
    nodes = [buffer.origin_node] if buffer.origin_node else sorted(buffer.origins, reverse=True)
    nodes += [user for node in nodes for user in node.users]
    return str(next((node.name for node in nodes if node.name in known), buffer.get_name()))


def _nbytes(buffer: Any, lowering: Any) -> int:
    def hint(size: Any) -> int:
        value = sympy.sympify(size).xreplace(lowering.sizevars.shape_env.backed_var_to_val)
        return int(value) if isinstance(value, int) or value.is_scalar else 0

    sizes, strides = list(map(hint, buffer.layout.size)), map(hint, buffer.layout.stride)
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return int(span * buffer.layout.dtype.itemsize) if math.prod(sizes) else 0
