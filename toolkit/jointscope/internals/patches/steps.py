"""Reports what ends a training step, and what a profile must know of graph calls and CUDA graphs."""

import functools
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch._guards import CompileContext
from torch.optim.optimizer import register_optimizer_step_post_hook

from jointscope.internals.listener import CallCounter, call_or_report
from jointscope.internals.patches import calls, patching, table


def after_optimizer_steps(stack: ExitStack, callback: Callable[[object], None]) -> None:
    def hook(optimizer: object, args: Any, kwargs: Any) -> None:
        torch._dynamo.graph_break()  # Dynamo inlines the hooks of a compiled optimizer, and would warn below
        # An optimizer that calls its base class's step runs the hooks twice.
        wrapper = sys._getframe(1)
        callers = (frame for frame, _ in traceback.walk_stack(wrapper.f_back))
        if is_outermost() and all(frame.f_code is not wrapper.f_code for frame in callers):
            call_or_report(callback, optimizer)

    patching.never_compile(hook)
    stack.enter_context(register_optimizer_step_post_hook(hook))


def after_backward_calls(stack: ExitStack, callback: Callable[[], None]) -> None:
    def run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if is_outermost():
            callback()
        return result

    table.STEPS.observe(stack, "_engine_run_backward", run)


def around_backward_calls(stack: ExitStack, around: Callable[[Callable[[], Any], Any], Any]) -> None:
    """`around` gets a function that runs this backward, and the tensors that it starts from."""

    def run(original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        backward = functools.partial(original, roots, *args, **kwargs)
        return around(backward, roots) if is_outermost() else backward()

    table.STEPS.wrap(stack, "_engine_run_backward", run)


def before_entry_calls(stack: ExitStack, callback: Callable[[object], None]) -> None:
    """`callback` gets an object that stands for one result of `torch.compile`."""

    def choose_callback(original: Callable[..., Any], given: Any) -> Any:
        if given and type(given) is not CallCounter and is_outermost():
            callback(given)
        return original(given)

    table.STEPS.observe(stack, "_callback_from_stance", choose_callback)


def before_graph_calls(stack: ExitStack, callback: Callable[[FrameType], None]) -> None:
    """`callback` gets the frame of the bytecode that Dynamo rewrote, and that now calls its graph."""

    def choose_callback(original: Callable[..., Any], given: Any) -> Any:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        wrapper = next((frame for frame in frames if frame.f_code.co_filename == calls.WRAPPER_FILE), None)
        if wrapper and (caller := calls.graph_caller(wrapper)):
            callback(caller)
        return original(given)

    table.STEPS.observe(stack, "_callback_from_stance", choose_callback)


def before_other_profilers(stack: ExitStack, callback: Callable[[], None]) -> None:
    def start(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        callback()
        return original(*args, **kwargs)

    for name in ("_prepare_profiler", "_run_on_profiler_start"):
        table.PROFILER.observe(stack, name, start)


def around_cuda_graphs(
    stack: ExitStack,
    before_begin: Callable[[object], Callable[[], None]],
    before_end: Callable[[object], Callable[[], None]],
    before_replay: Callable[[object], None],
) -> None:
    """The first two are for a capture, and return what to call once it has begun or ended."""

    def around(
        before: Callable[[object], Any], original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any
    ) -> Any:
        after = before(graph)
        try:
            return original(graph, *args, **kwargs)
        finally:
            if after:
                after()

    for name, before in (
        ("capture_begin", before_begin),
        ("capture_end", before_end),
        ("replay", before_replay),
    ):
        table.CUDA_GRAPHS.observe(stack, name, functools.partial(around, before))


def after_cuda_graphs(
    stack: ExitStack, captured: Callable[[object], None], replayed: Callable[[object], None]
) -> None:
    def after(callback: Callable[[object], None], original: Callable[..., Any], graph: Any) -> None:
        original(graph)
        callback(graph)

    for name, callback in (("capture_end", captured), ("replay", replayed)):
        table.CUDA_GRAPHS.observe(stack, name, functools.partial(after, callback))


def before_op_calls(stack: ExitStack, name: str, callback: Callable[[dict[str, Any]], None]) -> None:
    """`callback` gets the arguments by name when Python calls this aten op, as compiled graphs do."""
    op = getattr(torch.ops.aten, name.removeprefix("aten::")).default
    names = [each.name for each in op._schema.arguments]
    original = op._op

    def call(*args: Any, **kwargs: Any) -> Any:
        call_or_report(callback, dict(zip(names, args, strict=False)) | kwargs)
        return original(*args, **kwargs)

    patching.never_compile(call)
    table.ATTENTION_MASKS.assign(stack, "_op", call, instance=op)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_outermost() -> bool:
    """False inside a backward, as for a reentrant checkpoint's own, and inside the compiler."""
    return torch._C._current_graph_task_id() == -1 and not CompileContext.try_get()
