"""Intercepts eager calls of autograd.Functions and launches of Triton kernels, for js.check.

Each patch lasts until `stack` closes. `table` names the function of torch or Triton that it replaces.
"""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from traceback import FrameSummary
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, FunctionCtx
from torch.utils import _triton

from jointscope.internals.fx_meta import qualified_op_name
from jointscope.internals.patches import table

FunctionClass = type[torch.autograd.Function]


def on_each_call(stack: ExitStack, report: Callable[[FunctionClass, tuple[Any, ...]], None]) -> None:
    """Reports the class and the arguments of each of the user's Functions that runs with gradients on.

    `apply` cannot be wrapped: people bind it to names of their own. But every call makes a ctx
    first, and looks up `forward` right after.
    """

    def make_ctx(ctx: Any) -> None:
        function = ctx._forward_cls
        if not torch.is_grad_enabled() or _is_builtin(function):
            return
        forward, own = function.forward, vars(function).get("forward")

        @functools.wraps(forward)
        def forward_once(*args: Any, **kwargs: Any) -> Any:
            if own is None:
                del function.forward
            else:
                function.forward = own
            report(function, args[1:] if args and isinstance(args[0], FunctionCtx) else args)
            return forward(*args, **kwargs)

        function.forward = staticmethod(forward_once)

    # The target is BackwardCFunction, the base class of every ctx.
    table.FUNCTION_PROBES.substitute(stack, "__init__", lambda original: make_ctx)


def function_name(function: FunctionClass) -> str:
    """For a custom op, whose Function torch generates, that is the op's: "namespace::op"."""
    op = _closure_of(function).get("op") if is_generated(function) else None
    return str(op.name()) if op else function.__name__


def is_generated(function: type) -> bool:
    return function.__name__.startswith("GeneratedBackwardFor_")


def user_backward(function: FunctionClass) -> Any:
    """For a custom op, that is the function that was given to `register_autograd`."""
    if is_generated(function):
        return getattr(_closure_of(function).get("info"), "_backward_fn", None) or function.backward
    return function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp


def wrap_backward(stack: ExitStack, function: FunctionClass, around: Callable[..., Any]) -> None:
    """Routes backward through `around(original, ctx, *gradients)`."""
    name = "backward" if function.vjp is torch.autograd.Function.vjp else "vjp"
    wrapper = staticmethod(functools.partial(around, getattr(function, name)))
    stack.enter_context(mock.patch.object(function, name, wrapper))


def wrap_tensor_hooks(stack: ExitStack, around: Callable[..., Any]) -> None:
    """Routes the tensor hooks that are registered from now on through `around(hook, gradient)`."""
    is_open = [True]  # a hook on a parameter may outlive the stack
    stack.callback(is_open.clear)

    def register(original: Callable[..., Any], tensor: Tensor, hook: Any) -> Any:
        @functools.wraps(hook)
        def wrapper(gradient: Tensor | None) -> Any:
            return around(hook, gradient) if is_open and gradient is not None else hook(gradient)

        return original(tensor, wrapper)

    table.HOOK_PROBES.wrap(stack, "register_hook", register)


def _closure_of(function: FunctionClass) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function.forward).nonlocals)


def ctx_of(outputs: Sequence[Any]) -> Any:
    """The ctx of the call that returned `outputs`. Its `apply` runs backward on exactly the tensors given."""
    nodes = (output.grad_fn for output in outputs if isinstance(output, Tensor))
    return next((node for node in nodes if isinstance(node, BackwardCFunction)), None)


def on_each_launch(stack: ExitStack, report: Callable[[str, list[Any]], None]) -> None:
    """Reports the name and the arguments of each Triton kernel, just before it runs."""
    if not _triton.has_triton_package():
        return

    def launch(original: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            report(kernel.fn.__name__, [*args, *kwargs.values()])
            return original(kernel, *args, **kwargs)

    table.KERNEL_PROBES.wrap(stack, "run", launch)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_custom_op(target: Any) -> bool:
    name = qualified_op_name(target)
    return name is not None and not name.startswith(("aten::", "prims::", "profiler::"))


def current_stack() -> list[FrameSummary]:
    return traceback.StackSummary.extract(traceback.walk_stack(sys._getframe(1)), lookup_lines=False)[::-1]


def _is_builtin(function: type) -> bool:
    return function.__module__.startswith("torch.") and not is_generated(function)
