"""Turns failed guards into records, and finds the user's line that sets each value."""

import ast
import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FrameType

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from jointscope.fx.sources import is_own, is_users, own_source, source_at
from jointscope.internals.failed_guards import FailedGuard
from jointscope.internals.patches.backward_errors import has_freed_graph
from jointscope.internals.patches.calls import original_code, variables_of
from jointscope.model.frames import Guard, Guarded
from jointscope.model.records import Source

_MAX_GUARDS = 32
_VARIABLE = re.compile(r"(\w+)(?:\[\d+\])*|kwargs\['\w+'\]")
_GLOBAL = re.compile(r"G\['(\w+)'\](?:\[\d+\])*")
_ATTRIBUTE_OR_KEY = re.compile(r"(\.\w+|\['\w+'\])(?:\[\d+\])*$")


def describe_guards(code: CodeType, failed: list[FailedGuard]) -> tuple[Guard, ...]:
    """`code` is about to be compiled again, for the call that is on the stack."""
    running = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frames = [frame for frame in running if is_users(frame.f_code.co_filename)]
    callers = traceback.extract_stack()
    if not is_own(code.co_filename):
        callers.append(traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name))
    guards = []
    for each in failed[:_MAX_GUARDS]:
        source, inside = own_source([*callers, *each.stack])
        scheduler = set_at = None
        if "param_groups" in each.expression:
            scheduler, set_at = next(_scheduler_steps(frames), (None, None))
        variable = _VARIABLE.fullmatch(each.expression)
        if variable and variable[1] not in code.co_freevars:
            source = own_source(callers)[0]  # the call that passes it
        elif not scheduler and (
            name := variable
            or _GLOBAL.fullmatch(each.expression)
            or _ATTRIBUTE_OR_KEY.search(each.expression)
        ):
            set_at = _assignment(name[1], code, [line.filename for line in each.stack], frames)
        guards.append(Guard(each.condition, _guarded(each.value), source, inside, set_at, scheduler))
    return tuple(guards)


def _guarded(value: object) -> Guarded:
    if isinstance(value, Tensor):
        return (
            "parameter"
            if isinstance(value, nn.Parameter)
            else "carried"
            if has_freed_graph(value)
            else "tensor"
        )
    return "other"


def _scheduler_steps(frames: list[FrameType]) -> Iterator[tuple[str, Source | None]]:
    """The class of each scheduler that a running function steps, and the line if it is the user's."""
    for frame in frames:
        code, variables = frame.f_code, frame.f_globals | variables_of(frame)
        for line in sorted(_lines(frame)):
            for path in re.findall(r"([\w.]+)\.step\(", linecache.getline(code.co_filename, line)):
                first, *attributes = path.split(".")
                found = variables.get(first)
                for name in (*attributes, "scheduler"):  # accelerate wraps a scheduler under that name
                    found = inspect.getattr_static(found, name, found)
                if isinstance(found, LRScheduler):
                    source = source_at(code.co_filename, line, code.co_name)
                    yield type(found).__name__, source if is_own(code.co_filename) else None


def _assignment(target: str, code: CodeType, files: list[str], frames: list[FrameType]) -> Source | None:
    """The user's line that assigns to a variable, `.attribute` or `['key']`. Running code is likeliest."""
    running = {(frame.f_code.co_filename, line) for frame in frames for line in _lines(frame)}
    running |= {(code.co_filename, line) for _, _, line in original_code(code).co_lines() if line}
    files = [code.co_filename, *files, *(each.f_code.co_filename for each in frames)]
    found = []
    for file in filter(is_own, dict.fromkeys(files)):
        with suppress(SyntaxError):  # the file was edited
            for node, function, in_loop in _stores(ast.parse("".join(linecache.getlines(file)))):
                text = ast.unparse(node)
                # What is outside any function and loop, or in __init__, only sets the first value.
                is_repeated = in_loop or function not in ("__init__", "<module>")
                if is_repeated and (text == target if target.isidentifier() else text.endswith(target)):
                    rank = (file, node.lineno) in running, in_loop
                    found.append((rank, source_at(file, node.lineno, function)))
    return max(found, key=lambda each: each[0])[1] if found else None


def _stores(
    node: ast.AST, function: str = "<module>", in_loop: bool = False
) -> Iterator[tuple[ast.expr, str, bool]]:
    """Each target of an assignment, its function, and whether it is in a loop."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        function, in_loop = node.name if isinstance(node, ast.FunctionDef) else "__init__", False
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        yield node, function, in_loop
    for child in ast.iter_child_nodes(node):
        yield from _stores(child, function, in_loop or isinstance(node, ast.For | ast.While))


def _lines(frame: FrameType) -> set[int]:
    return {line for _, _, line in original_code(frame.f_code).co_lines() if line}
