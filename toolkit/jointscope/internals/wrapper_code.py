"""Finds the nodes that each line of Inductor's wrapper code launches a kernel or allocates a buffer for."""

import ast
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jointscope.internals import allocations
from jointscope.internals.listener import WrapperLine


@dataclass(frozen=True, eq=False)
class Launch:
    """One use of a kernel in the wrapper, and the buffers that it writes. Layers share a kernel's name."""

    kernel: str
    buffers: frozenset[str]


def lines_of(
    text: str, lowering: Any, nodes_of: Mapping[Launch, Sequence[str]], known: Collection[str]
) -> dict[int, WrapperLine]:
    """`nodes_of` has the launches in the order of their making, and `known` the graph's node names."""
    if lowering is None or lowering.cpp_wrapper:
        return {}
    unused = defaultdict(list)
    for launch in nodes_of:
        unused[launch.kernel].append(launch)
    found: dict[int, WrapperLine] = {}
    for function in ast.walk(ast.parse(text)):
        if not (isinstance(function, ast.FunctionDef) and function.name.startswith(("call", "partition_"))):
            continue
        allocated_at: dict[str, int] = {}
        for statement in allocations.statements(function):
            value = getattr(statement, "value", None)
            names = allocations.names_in(statement)
            buffers = [lowering.name_to_buffer[name] for name in names if name in lowering.name_to_buffer]
            callee = ast.unparse(value.func).removesuffix(".run") if isinstance(value, ast.Call) else ""
            if waiting := unused.get(callee):
                # Order alone is not enough: graph partitions reorder the code, and fusion discards kernels.
                launch = next((each for each in waiting if not each.buffers.isdisjoint(names)), waiting[0])
                waiting.remove(launch)
                nbytes = allocations.bytes_of(names, lowering)
                found[statement.lineno] = WrapperLine(tuple(nodes_of[launch]), callee, nbytes)
            elif buffers and not isinstance(statement, ast.Delete | ast.Return):
                found[statement.lineno] = WrapperLine((allocations.origin(buffers[0], known),))
            if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
                is_reuse = isinstance(value, ast.Name) or callee == "reinterpret_tensor"
                earlier = (allocated_at[name] for name in names[1:] if is_reuse and name in allocated_at)
                allocated_at[names[0]] = next(earlier, statement.lineno)
            elif isinstance(statement, ast.Return):
                # Memory that was reused outlives the call as its last tenant.
                for buffer in buffers:
                    at = allocated_at.get(buffer.get_name())
                    if at in found and not found[at].kernel:
                        found[at] = WrapperLine((allocations.origin(buffer, known),))
    return found
