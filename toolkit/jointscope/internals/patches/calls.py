"""Reports calls of compiled functions and of compiled graphs, also of those compiled long ago."""

import inspect
import itertools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch._dynamo import convert_frame, eval_frame

from jointscope.internals.listener import Listener, Tally
from jointscope.internals.patches.patching import assign, substitute

_RESUME_PREFIX = "torch_dynamo_resume_in_"

# For each observer, what takes its tallies out of torch's wrappers again.
_observers: list[ExitStack] = []


def observe(stack: ExitStack, listener: Listener, on_hooks: Callable[[], None]) -> None:
    """`on_hooks` is called before a graph that runs under saved-tensor hooks."""
    # This runs in every warm step, so the listener hears of each thing once, and gets a tally of the rest.
    entries: dict[Any, Tally] = {}
    callers: dict[Any, Tally] = {}
    clock, planted = itertools.count(1), ExitStack()

    def learn(callback: Any, wrapper: FrameType | None) -> None:
        while wrapper and wrapper.f_code.co_filename != eval_frame.__file__:
            wrapper = wrapper.f_back
        if wrapper and callback:
            entries[callback] = Tally(latest=next(clock))
            listener.entered(_user_callable(wrapper.f_locals.get("fn")), entries[callback])
        elif (
            wrapper
            and wrapper.f_back
            and isinstance(context := wrapper.f_locals.get("self"), eval_frame.DisableContext)
        ):
            if context not in callers:
                callers[context], code = Tally(), wrapper.f_back.f_code
                if code in convert_frame.output_codes and context.msg == "do not trace Dynamo-compiled graph":
                    callers[context].is_of_graph = True
                    listener.ran(code, callers[context])
            callers[context].count += 1
            if _top_saved_tensors_default_hooks(False):
                on_hooks()
            # The wrapper will hand us its tally in place of None, which is quicker than reading frames.
            if _observers == [planted]:
                assign(planted, context, "callback", callers[context])

    # Both of torch's wrappers, the one that turns Dynamo on and the one that turns it off around a
    # compiled graph, look this function up at every call. So it also reaches existing wrappers.
    def make(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        is_torchs = not hasattr(original, "__wrapped__")

        def choose_callback(callback: Any) -> Any:
            if type(callback) is Tally:
                callback.count += 1
                if callback.is_of_graph and _top_saved_tensors_default_hooks(False):
                    on_hooks()
                callback = None
            elif callback in entries:
                entries[callback].latest = next(clock)
            else:
                learn(callback, sys._getframe(1))
            stance = eval_frame._stance  # under the default one, torch's own returns its argument
            return (
                callback
                if is_torchs and stance.stance == "default" and not stance.backend
                else original(callback)
            )

        return choose_callback

    for other in _observers:  # we would never see the calls that hand over their tallies
        other.close()
    substitute(stack, eval_frame, "_callback_from_stance", make)
    _observers.append(planted)
    stack.callback(_observers.remove, planted)
    stack.enter_context(planted)


def is_compiled(fn: Any) -> bool:
    if isinstance(fn, nn.Module):
        return fn._compiled_call_impl is not None or is_compiled(fn.forward)
    return hasattr(fn, "get_compiler_config")


def calling_modules() -> list[nn.Module]:
    """The modules that are being called right now, outermost first."""
    modules = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code is nn.Module._call_impl.__code__:
            modules.append(uncompiled(frame.f_locals["self"]))
        frame = frame.f_back
    return modules[::-1]


def uncompiled(module: nn.Module) -> nn.Module:
    return module._orig_mod if isinstance(module, eval_frame.OptimizedModule) else module


def frame_name(code: CodeType) -> str:
    """The name of a function, also where Dynamo made it to resume another after a break."""
    if not code.co_name.startswith(_RESUME_PREFIX):
        return code.co_qualname.rpartition("<locals>.")[2]
    function, _, line = code.co_name.removeprefix(_RESUME_PREFIX).rpartition("_at_")
    return f"{function} after line {line}"


def is_shared_wrapper(code: CodeType) -> bool:
    """Whether this is the one frame through which torch compiles all of its own modules."""
    return code.co_filename.endswith("external_utils.py") and code.co_name == "inner"


def _user_callable(fn: Any) -> Any:
    if inspect.isfunction(fn) and is_shared_wrapper(fn.__code__):
        fn = getattr(fn, "__wrapped__", fn)
    if inspect.ismethod(fn) and fn.__name__ in ("_wrapped_call_impl", "_call_impl", "__call__"):
        return fn.__self__
    return fn
