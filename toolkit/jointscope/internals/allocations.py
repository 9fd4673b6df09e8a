"""Finds when each buffer is allocated and freed, in an FX graph or in Inductor's wrapper code."""

import ast
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import fx
from torch._inductor import ir

from jointscope.internals import effects, fx_meta
from jointscope.model.memory import Allocations, Block


class _RefCounts:
    """Counts references to each block, as Python does for the variables of a graph's code.

    A block is known by its position in `blocks`, and an input by its name. Time counts allocations.
    """

    def __init__(self, inputs: Iterable[str]) -> None:
        self.blocks: list[Block] = []
        self.inputs_freed: dict[str, int] = {}
        self._references: dict[object, set[int | str]] = {name: {name} for name in inputs}
        self._counts: Counter[int | str] = Counter(iter(self._references))  # type: ignore[arg-type]

    def allocate(self, variable: object, node: str, nbytes: int) -> None:
        self.blocks.append(Block(node, nbytes))
        self._bind(variable, {len(self.blocks) - 1})

    def alias(self, variable: object, sources: Iterable[object]) -> None:
        self._bind(variable, {memory for source in sources for memory in self._references.get(source, ())})

    def drop(self, variable: object) -> None:
        for memory in self._references.pop(variable, ()):
            self._counts[memory] -= 1
            if self._counts[memory] == 0 and isinstance(memory, int):
                self.blocks[memory] = replace(self.blocks[memory], freed=len(self.blocks))
            elif self._counts[memory] == 0:
                self.inputs_freed[str(memory)] = len(self.blocks)

    def return_as(self, name: str, variables: Iterable[object]) -> None:
        self.alias(("returned", name), variables)
        for memory in self._references["returned", name]:
            if isinstance(memory, int):
                block = self.blocks[memory]
                self.blocks[memory] = replace(block, returned_as=(*block.returned_as, name))

    def _bind(self, variable: object, memories: set[int | str]) -> None:
        self._counts.update(memories)
        self.drop(variable)
        self._references[variable] = memories


def of_graph(graph: fx.Graph, device: str) -> Allocations:
    """Each op allocates its results, and each value is freed after its last reader."""
    counts = _RefCounts(node.name for node in graph.find_nodes(op="placeholder"))
    last_reader = {source: node for node in graph.nodes for source in (node, *node.all_input_nodes)}
    for node in graph.nodes:
        sources = node.all_input_nodes
        if node.op == "output":
            for source in sources:
                counts.return_as(source.name, [source.name])
            break
        if effects.is_view(node):
            counts.alias(node.name, [sources[0].name])
        elif effects.is_getitem(node):
            counts.alias(node.name, [(sources[0].name, node.args[1])])
        elif node.op == "call_function":
            for variable, tensor in _results(node):
                storage = fx_meta.storage_of(tensor)
                if shared := [source.name for source in sources if storage in fx_meta.storages(source)]:
                    counts.alias(variable, shared)
                elif str(tensor.device) == device:
                    counts.allocate(variable, node.name, fx_meta.storage_bytes(tensor))
        for source in (*sources, node):
            if last_reader[source] is node:
                for variable in (source.name, *(variable for variable, _ in _results(source))):
                    counts.drop(variable)
    return Allocations(tuple(counts.blocks), counts.inputs_freed)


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
    counts, multi_outputs = _RefCounts(lowering.graph_input_names), set()
    assigned = set(names_in(call))
    for statement in statements(call):
        if isinstance(statement, ast.Delete):
            for name in names_in(statement):
                counts.drop(name)
        elif isinstance(statement, ast.Return):
            for name, value in zip(outputs, getattr(statement.value, "elts", ()), strict=False):
                counts.return_as(name, names_in(value))
        elif isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
            buffer, sources = lowering.name_to_buffer.get(target.id), names_in(statement.value)
            if buffer is None:
                continue
            is_alias = isinstance(statement.value, ast.Name) or sources[:1] == ["reinterpret_tensor"]
            aliased = buffer.get_inputs_that_alias_output()
            if results := _multi_outputs(buffer, device):  # allocated while the arguments are still alive
                for each in results:
                    counts.allocate(each.get_name(), origin(each, known), _nbytes(each, lowering))
                names = {each.get_name() for each in results}
                counts.alias(target.id, names)
                multi_outputs |= names
                for name in names - assigned:  # nothing reads it
                    counts.drop(name)
            elif target.id in multi_outputs:
                continue
            elif aliased or not _owns_memory(buffer):
                counts.alias(target.id, sources if is_alias else aliased)
            elif str(buffer.get_device()) == device:
                for source in sources if is_alias else ():  # its memory is reused
                    counts.drop(source)
                counts.allocate(target.id, origin(buffer, known), _nbytes(buffer, lowering))
    return Allocations(tuple(counts.blocks), counts.inputs_freed, fused=True)


def _multi_outputs(buffer: Any, device: str) -> list[Any]:
    """The results of an extern op that returns several. Later lines of the wrapper only unpack them."""
    if not isinstance(buffer.layout, ir.MultiOutputLayout) or buffer.get_inputs_that_alias_output():
        return []
    results = (
        each for each in fx_meta.leaves(getattr(buffer, "outputs", ())) if isinstance(each, ir.MultiOutput)
    )
    return [each for each in results if _owns_memory(each) and str(each.get_device()) == device]


def statements(block: Any) -> Iterator[ast.stmt]:
    for statement in block.body:
        yield from statements(statement) if hasattr(statement, "body") else [statement]


def names_in(tree: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(tree) if isinstance(each, ast.Name)]


def _owns_memory(buffer: Any) -> bool:
    non_owning = ir.NonOwningLayout, ir.MutationLayoutSHOULDREMOVE
    return isinstance(buffer.layout, ir.Layout) and not isinstance(buffer.layout, non_owning)


def origin(buffer: Any, known: Collection[str]) -> str:
    """The last node that went into the buffer, of those that the graph had before Inductor's passes."""
    nodes = [buffer.origin_node] if buffer.origin_node else sorted(buffer.origins, reverse=True)
    nodes += [user for node in nodes for user in node.users]
    return str(next((node.name for node in nodes if node.name in known), buffer.get_name()))


def bytes_of(names: Collection[str], lowering: Any) -> int:
    """The sizes of the buffers, inputs and constants among these variables of the wrapper."""
    constants = set(names) & lowering.constants.keys()  # try_get_buffer fails on these after the compile
    buffers = map(lowering.try_get_buffer, set(names) - constants)
    laid_out = (each for each in buffers if isinstance(getattr(each, "layout", None), ir.Layout))
    return sum(_nbytes(each, lowering) for each in laid_out) + sum(
        fx_meta.tensor_bytes(lowering.constants[name]) for name in constants
    )


def _nbytes(buffer: Any, lowering: Any) -> int:
    def hint(size: Any) -> int:
        return fx_meta.evaluate(size, lowering.sizevars.shape_env)

    sizes, strides = list(map(hint, buffer.layout.size)), map(hint, buffer.layout.stride)
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return int(span * buffer.layout.dtype.itemsize) if math.prod(sizes) else 0
