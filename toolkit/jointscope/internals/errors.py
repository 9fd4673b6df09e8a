"""Turns the compiler's exceptions and guard failures into records of graph breaks and failures."""

import inspect
import re
import traceback
from collections.abc import Iterator
from traceback import FrameSummary
from typing import Any

from torch import OutOfMemoryError
from torch._dynamo import exc
from torch._inductor.exc import GPUTooOldForTriton, InductorError, InvalidCxxCompiler, TritonMissing
from torch.utils.checkpoint import CheckpointError

from jointscope.internals.fx_meta import parse_stack
from jointscope.model.frames import Break, Failure
from jointscope.model.records import Phase

_FUNCTION_ATTRIBUTE = "_jointscope_function"
_EXPLAINED_ATTRIBUTE = "_jointscope_explained"
_COMPILER_FILES = re.compile(
    r"torch[/\\](_inductor|_functorch[/\\]_aot_autograd|_dynamo[/\\]convert_frame)|<eval_with_key>"
)
_LACKING = (MemoryError, OutOfMemoryError, InvalidCxxCompiler, TritonMissing, GPUTooOldForTriton)
_LACKING_TEXT = re.compile("DefaultCPUAllocator|out of memory|ran in Triton's interpreter|0 active drivers")


def is_graph_break(error: BaseException) -> bool:
    return isinstance(error, exc.Unsupported)


def is_recompile_limit(error: BaseException) -> bool:
    return isinstance(error, exc.FailOnRecompileLimitHit) or "recompile limit" in getattr(
        error, "gb_type", ""
    )


def involves_compiler(error: BaseException) -> bool:
    """Whether the compiler, or code that it generated, raised this or passed it on."""
    return (
        overwritten_output(error) is not None
        or hasattr(error, _EXPLAINED_ATTRIBUTE)
        or isinstance(error, exc.TorchDynamoException | exc.FailOnRecompileLimitHit)
        or any(
            _COMPILER_FILES.search(frame.f_code.co_filename)
            for frame, _ in traceback.walk_tb(error.__traceback__)
        )
    )


def is_the_machines(error: BaseException) -> bool:
    """Whether memory, a compiler or a GPU was lacking, which says nothing about the step."""
    links = (error, getattr(error, "inner_exception", error), *_chained_exceptions(error))
    return any(
        isinstance(link, _LACKING)
        or _LACKING_TEXT.search(" ".join([str(link), *getattr(link, "__notes__", ())]))
        for link in links
    )


def has_own_finding(error: BaseException) -> bool:
    """Whether a finding explains this error, so that it need not be recorded as a compiler failure."""
    return (
        is_donated_buffer_error(error)
        or is_double_backward(error)
        or isinstance(error, CheckpointError)
        or hasattr(error, _EXPLAINED_ATTRIBUTE)
        or is_second_backward(error)  # with no finding, it is eager's error too
    )


def mark_as_explained(error: BaseException) -> None:
    setattr(error, _EXPLAINED_ATTRIBUTE, True)


def is_double_backward(error: BaseException) -> bool:
    return "does not currently support double backward" in str(error)


def is_second_backward(error: BaseException) -> bool:
    return "through the graph a second time" in str(error)


def is_donated_buffer_error(error: BaseException) -> bool:
    return "non-empty donated buffers" in str(error)


def overwritten_output(error: BaseException) -> str | None:
    """If this is torch's refusal to read an old output of a CUDA graph: the stack that made the output."""
    found = re.search(r"overwritten by a subsequent run\. Stack trace: (.*)", str(error), re.DOTALL)
    return found[1] if found else None


def blame_function(error: BaseException, function: type) -> None:
    """Marks `error` as having stopped the tracing of `function`. The outermost Function stays."""
    setattr(error, _FUNCTION_ATTRIBUTE, function)


def describe_break(error: BaseException) -> tuple[Break, list[FrameSummary], type | None]:
    """The break without its source line, its stack, and the autograd.Function that it is in."""
    # A break inside a loop or a higher-order op is raised again as a break of that construct.
    chain = [error, *(link for link in _chained_exceptions(error) if is_graph_break(link))]
    root = chain[-1]
    stack = _user_stack(root) or _user_stack(error)
    function: Any = next(
        (getattr(link, _FUNCTION_ATTRIBUTE) for link in chain if hasattr(link, _FUNCTION_ATTRIBUTE)), None
    )
    text = str(getattr(root, "msg", root))
    explanation = re.search(r"Explanation: (.*)", text)
    backward = function and getattr(inspect.unwrap(function.backward), "__name__", "backward")
    phase: Phase = "backward" if any(frame.name == backward for frame in stack) else "forward"
    found = Break(
        kind=str(getattr(root, "gb_type", None) or text.partition("\n")[0]),
        explanation=explanation[1].strip() if explanation else "",
        source=None,
        in_checkpoint=any("checkpoint" in str(getattr(link, "_hop_name", "")) for link in chain),
        in_loop=any("in loop" in str(getattr(link, "gb_type", "")) for link in chain),
        function=function and function.__name__,
        function_phase=function and phase,
    )
    return found, [*traceback.extract_stack(), *stack], function


def describe_failure(
    error: BaseException, while_compiling: bool = False
) -> tuple[Failure, list[FrameSummary]]:
    """The failure without its source line, and its stack."""
    inner = getattr(error, "inner_exception", error)
    if isinstance(error, InductorError):
        stage = "Inductor"
    elif isinstance(error, exc.BackendCompilerFailed):
        stage = f"the {error.backend_name} backend"
    elif while_compiling or isinstance(error, exc.TorchDynamoException):
        stage = "Dynamo"
    else:
        stage = "the compiled code"
    text = str(inner)
    # AOTAutograd and Inductor quote the stack of the node that they failed on.
    stack = _user_stack(error) or parse_stack(text) or traceback.extract_tb(inner.__traceback__)
    message = re.split(r"\n\s*(?:Hint:|Developer debug|from user code|While executing|target:)", text)[0]
    return Failure(stage, type(inner).__name__, " ".join(message.split())[:500], None), stack


def _chained_exceptions(error: BaseException) -> Iterator[BaseException]:
    cause = error.__cause__ or error.__context__
    if cause:
        yield cause
        yield from _chained_exceptions(cause)


def _user_stack(error: BaseException) -> list[FrameSummary]:
    return list(getattr(error, "real_stack", None) or ())
