"""Picks the user's line out of a stack."""

import itertools
import linecache
import os
import sys
import sysconfig
from collections.abc import Sequence
from traceback import FrameSummary
from types import CodeType

import torch

from jointscope.model.records import Source

_FRAMEWORK = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_PARTLY_EAGER = {
    os.path.join("torch", "optim", ""): "the optimizer",
    os.path.join("torch", "nn", "parallel", ""): "DistributedDataParallel",
    os.path.join("torch", "distributed", "fsdp", ""): "FSDP",
    os.path.join("torch", "amp", "grad_scaler"): "GradScaler",
}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def user_source(stack: Sequence[FrameSummary]) -> Source | None:
    """The innermost line outside torch, jointscope and the standard library."""
    frame = next((frame for frame in reversed(stack) if _is_users(frame.filename)), None)
    return source_at(frame.filename, frame.lineno or 0, frame.name) if frame is not None else None


def breaks_on_purpose(stack: Sequence[FrameSummary], explanation: str) -> str | None:
    """The part of torch, below the user's line, that runs some of itself eagerly by design."""
    if "`Optimizer." in explanation:  # Dynamo stops at the door of zero_grad, so no frame shows it
        return "the optimizer"
    below = itertools.takewhile(lambda frame: not _is_users(frame.filename), reversed(stack))
    files = [explanation, *(frame.filename for frame in below)]
    return next(
        (name for folder, name in _PARTLY_EAGER.items() if any(folder in file for file in files)), None
    )


def definition(code: CodeType) -> Source:
    return source_at(code.co_filename, code.co_firstlineno, code.co_name)


def source_at(file: str, line: int, function: str) -> Source:
    return Source(_cell_name(file) or file, line, function, linecache.getline(file, line).strip())


def _is_users(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    is_generated = file.startswith(("<eval_with_key>", "<frozen")) or "torchinductor" in file
    return not (file.startswith(_FRAMEWORK) or is_standard or is_generated)


def _cell_name(file: str) -> str | None:
    """IPython compiles a cell under a temporary path, which means nothing to its author."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    described = shell and shell.compile.format_code_name(file)
    return described[1] if described else None
