"""Finds the line of an op that an operator such as `+` called. The profiler has lines only for calls."""

import ast
import contextlib
import functools
import linecache
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from jointscope.internals.trace import Event, Line

_OPS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div reciprocal",
    ast.MatMult: "matmul",
    ast.Mod: "remainder",
    ast.USub: "neg",
    ast.Invert: "bitwise_not",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.Compare: "lt le gt ge eq ne",
    ast.Subscript: "index index_put select slice copy fill",
    ast.If: "is_nonzero",
    ast.While: "is_nonzero",
    ast.Assert: "is_nonzero",
    ast.FormattedValue: "item",
}
_CONVERSIONS = {"float": "item", "int": "item", "bool": "is_nonzero"}


def with_lines(frame: Event) -> Iterator[tuple[Event, Line | None]]:
    """The children of a Python call, each with the line that called it.

    An operator is the next one of its kind in the source, between the lines of the calls around it.
    """
    if frame.kind != "call" or frame.value is None:
        yield from ((child, child.caller) for child in frame.children)
        return
    now: Line = frame.value
    used: set[object] = set()
    for at, child in enumerate(frame.children):
        if child.caller:
            if child.caller.number < now.number:  # a loop has come round
                used.clear()
            now = child.caller
        elif child.kind == "op":
            later = (frame.children[each].caller for each in range(at, len(frame.children)))
            limit = next((each.number for each in later if each), 0)
            found = _operators(now.file, now.function).get(child.name.partition("::")[2].strip("_"), [])
            ahead = (each for each in found if each not in used and each[0] >= now.number)
            if (next_one := next(ahead, None)) and not now.number <= limit < next_one[2]:
                used.add(next_one)
                now = now._replace(number=next_one[2])
        yield child, now


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> ast.Module:
    with contextlib.suppress(SyntaxError):  # the file was edited since it was imported
        return ast.parse(text)
    return ast.Module([], [])


def _operators(file: str, function: str) -> dict[str, list[tuple[int, int, int]]]:
    return _in_function(_parse("".join(linecache.getlines(file))), function)


@functools.lru_cache(maxsize=1024)
def _in_function(tree: ast.Module, function: str) -> dict[str, list[tuple[int, int, int]]]:
    """By op, the last line, last column and first line of each operator, in the order that they run."""
    bodies = [each for each in ast.walk(tree) if getattr(each, "name", None) == function] or [tree]
    found: dict[str, list[Any]] = defaultdict(list)
    nodes = (node for body in bodies for node in ast.walk(body) if isinstance(node, ast.expr | ast.stmt))
    for node in nodes:
        ops = _OPS.get(type(getattr(node, "op", node)), "")
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            ops = _CONVERSIONS.get(node.func.id, "")
        for op in ops.split():
            at = getattr(node, "test", node)
            found[op].append((at.end_lineno, at.end_col_offset, at.lineno))
    return {op: sorted(places) for op, places in found.items()}
