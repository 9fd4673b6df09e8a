"""Finds the user's source lines: in a stack trace, and for a function, a module or a hook."""

import ast
import contextlib
import inspect
import itertools
import linecache
import os
import re
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Sequence
from traceback import FrameSummary
from types import CodeType
from typing import Any

import torch
from torch import fx

from jointscope.internals import fx_meta
from jointscope.internals.patches import calls
from jointscope.model.records import Source
from jointscope.model.source import package_of

# The folders of torch and of jointscope.
_FRAMEWORK = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_BREAKS_BY_DESIGN = {
    os.path.join("torch", "optim", ""): "the optimizer",
    os.path.join("torch", "nn", "parallel", ""): "DistributedDataParallel",
    os.path.join("torch", "distributed", "fsdp", ""): "FSDP",
    os.path.join("torch", "amp", "grad_scaler"): "GradScaler",
}
_NEAREST_FRAMES = 3  # how many of the user's innermost frames are searched for `_SETS_STORAGE`
_SETS_STORAGE = re.compile(r"(?<!self)\.data\s*=(?!=)|\.set_\(")
_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_MAGIC = re.compile(rf"get_ipython\(\)\.run_(line|cell)_magic\(({_STRING}, {_STRING}).*")
_LAUNCHERS = sysconfig.get_path("scripts")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def user_source(stack: Sequence[FrameSummary]) -> Source | None:
    """The innermost line outside torch, jointscope and the standard library."""
    frame = next((frame for frame in reversed(stack) if is_users(frame.filename)), None)
    return source_at(frame.filename, frame.lineno or 0, frame.name) if frame is not None else None


def own_source(stack: Sequence[FrameSummary]) -> tuple[Source | None, Source | None]:
    """The innermost line outside all installed packages, and the line of a package that it leads to."""
    innermost = user_source(stack)
    own = user_source([frame for frame in stack if is_own(frame.filename)]) or innermost
    return own, None if own == innermost else innermost


def is_own(file: str) -> bool:
    return is_users(file) and not package_of(file) and os.path.dirname(file) != _LAUNCHERS


def source_in_trace(stack_trace: str) -> Source | None:
    """`user_source` for a formatted stack trace, such as an FX node's."""
    return user_source(fx_meta.parse_stack(stack_trace))


def line_of(node: fx.Node) -> str:
    """The words " at model.py:12", for an error message."""
    source = source_in_trace(fx_meta.stack_text(node))
    return f" at {source}" if source else ""


def breaks_on_purpose(stack: Sequence[FrameSummary], explanation: str) -> str | None:
    """If a graph break is inside a part of torch that breaks by design, such as DDP, that part's name."""
    if "`Optimizer." in explanation:  # Dynamo breaks before it enters zero_grad, so the stack lacks it
        return "the optimizer"
    below = itertools.takewhile(lambda frame: not is_users(frame.filename), reversed(stack))
    files = [explanation, *(frame.filename for frame in below)]
    return next(
        (name for folder, name in _BREAKS_BY_DESIGN.items() if any(folder in file for file in files)), None
    )


def definition(code: CodeType) -> Source:
    lines = itertools.count(code.co_firstlineno)
    below_decorators = next(
        at for at in lines if not linecache.getline(code.co_filename, at).lstrip().startswith("@")
    )
    return source_at(code.co_filename, below_decorators, code.co_name)


def argument_name(function: Callable[..., Any], position: int) -> str:
    names = []
    with contextlib.suppress(ValueError):  # a builtin has no signature
        parameters = inspect.signature(function).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names[position] if position < len(names) else f"argument {position}"


def hook_source(hook: Any) -> Source | None:
    code = getattr(getattr(hook, "func", hook), "__code__", None)
    return definition(code) if code and is_users(code.co_filename) else None


def hook_name(hook: Any) -> str:
    name = getattr(getattr(hook, "func", hook), "__name__", type(hook).__name__).lstrip("_")
    return f"{name} ({source})" if (source := hook_source(hook)) else name


def last_return(function: Any) -> Source | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return None
    lines = sorted({line for _, _, line in code.co_lines() if line}, reverse=True)
    sources = (source_at(code.co_filename, line, code.co_name) for line in lines)
    return next((source for source in sources if re.match(r"return\b", source.text)), definition(code))


def lines_that_move_tensors(stack: Sequence[FrameSummary]) -> tuple[Source, ...]:
    """Lines of the user's running functions that change a tensor's address: `.data =` or `.set_()`."""
    found: dict[Source, None] = {}
    for frame in [frame for frame in stack if is_users(frame.filename)][-_NEAREST_FRAMES:]:
        lines = linecache.getlines(frame.filename)
        at = frame.lineno or 0
        # Search the whole top-level statement, such as a `def`, that contains the call.
        starts = [number for number, line in enumerate(lines, 1) if line[:1].isalpha()]
        first = max((start for start in starts if start <= at), default=1)
        last = min((start for start in starts if start > at), default=len(lines) + 1)
        moving = (n for n in range(first, last) if _SETS_STORAGE.search(lines[n - 1].partition("#")[0]))
        found |= dict.fromkeys(source_at(frame.filename, number, frame.name) for number in moving)
    return tuple(found)


def class_text(function: type) -> str:
    """Put together from its methods, because `inspect` cannot find a class that a notebook cell defined."""
    parts = [f"class {function.__name__}({', '.join(base.__name__ for base in function.__bases__)}):"]
    for name in ("forward", "setup_context", "backward", "vjp"):
        code = getattr(inspect.unwrap(getattr(function, name)), "__code__", None)
        if code and is_users(code.co_filename):
            with contextlib.suppress(OSError):  # defined by exec, or in a plain interpreter
                parts.append(textwrap.indent(textwrap.dedent(inspect.getsource(code)), "    "))
    return "\n".join(parts)


def source_at(file: str, line: int, function: str) -> Source:
    function = calls.original_name(function)
    text = linecache.getline(file, line).strip()
    if cell := _cell_name(file):
        return Source(cell, line, function, _MAGIC.sub(_as_typed, text))
    return Source(file, line, function, text)


def _as_typed(call: re.Match[str]) -> str:
    """IPython keeps a line with a magic as the call that it was translated to."""
    name, arguments = ast.literal_eval(call[2])
    return f"{'%%' if call[1] == 'cell' else '%'}{name} {arguments}".strip()


def is_users(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    is_generated = file.startswith(("<eval_with_key>", "<frozen")) or "torchinductor" in file
    return not (file.startswith(_FRAMEWORK) or is_standard or is_generated)


def _cell_name(file: str) -> str | None:
    """IPython compiles a cell under a temporary path, which means nothing to its author."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    described = shell and shell.compile.format_code_name(file)
    return described[1] if described else None
