"""Reports calls of compiled functions and of compiled graphs, even if they were compiled before the run."""

import inspect
import itertools
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch._dynamo import eval_frame
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch.utils.hooks import RemovableHandle

from jointscope.internals.listener import CallCounter, Listener, call_or_report
from jointscope.internals.patches import table

_RESUME_NAME = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")
_GRAPH_PREFIX = "__compiled_fn"
WRAPPER_FILE = eval_frame.__file__
_MODULE_CALL = (nn.modules.module.__file__, WRAPPER_FILE)  # the files of those frames

# For each run that is being recorded, callbacks that remove its call counters from torch's wrappers.
_installed_counters: list[ExitStack] = []


def observe(stack: ExitStack, listener: Listener, on_hooks: Callable[[], None]) -> None:
    """`on_hooks` is called before a graph that runs under saved-tensor hooks."""
    # This runs in every warm step, so each callable is reported once, with a counter for its later calls.
    entries: dict[Any, CallCounter] = {}
    graphs: dict[Any, CallCounter] = {}
    clock = itertools.count(1)
    installed = ExitStack()

    def report_first_call(callback: Any, wrapper: FrameType | None) -> None:
        while wrapper and wrapper.f_code.co_filename != WRAPPER_FILE:
            wrapper = wrapper.f_back
        if wrapper is None or wrapper.f_back is None:
            return
        fn, context = wrapper.f_locals.get("fn"), wrapper.f_locals.get("self")
        if callback:
            entries[callback] = CallCounter(latest=next(clock))
            listener.on_entry_call(_user_callable(fn), entries[callback])
        elif isinstance(context, eval_frame.DisableContext):
            if context not in graphs:
                caller = graph_caller(wrapper)
                graphs[context] = CallCounter(is_graph=bool(caller))
                if caller:
                    listener.on_graph_call(caller.f_code, graphs[context], variables_of(caller))
            graphs[context].count += 1
            graphs[context].latest, graphs[context].next_hook_id = next(clock), RemovableHandle.next_id
            if on_call := graphs[context].on_call:
                call_or_report(on_call)
            if _top_saved_tensors_default_hooks(False):
                on_hooks()
            # The wrapper will now pass its counter in place of None, which is quicker than reading frames.
            if _installed_counters == [installed]:
                table.CALLS.assign(installed, "callback", graphs[context], instance=context)

    # Torch has one wrapper that turns Dynamo on, and one that turns it off around a compiled graph.
    # Both look this function up at every call, so the patch also reaches wrappers that exist already.
    def make(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        is_unpatched = not hasattr(original, "__wrapped__")

        def choose_callback(callback: Any) -> Any:
            if type(callback) is CallCounter:
                callback.count += 1
                callback.latest, callback.next_hook_id = next(clock), RemovableHandle.next_id
                if callback.on_call:
                    call_or_report(callback.on_call)
                if callback.is_graph and _top_saved_tensors_default_hooks(False):
                    on_hooks()
                callback = None
            elif callback in entries:
                entries[callback].latest = next(clock)
            else:
                call_or_report(report_first_call, callback, sys._getframe(1))
            stance = eval_frame._stance  # under the default stance, the original returns its argument
            is_default = is_unpatched and stance.stance == "default" and not stance.backend
            return callback if is_default else original(callback)

        return choose_callback

    for outer in _installed_counters:  # an outer run's counters would hide calls from this one
        outer.close()
    table.CALLS.substitute(stack, "_callback_from_stance", make)
    _installed_counters.append(installed)
    stack.callback(_installed_counters.remove, installed)
    stack.enter_context(installed)


def graph_caller(wrapper: FrameType) -> FrameType | None:
    """If this frame of one of Dynamo's wrappers is around a compiled graph, the frame that called it."""
    # A backend may return an nn.Module, as DDP's does. Its __call__ then stands in between.
    callers = (frame for frame, _ in traceback.walk_stack(wrapper))
    caller = next(frame for frame in callers if frame.f_code.co_filename not in _MODULE_CALL)
    # Dynamo's bytecode loads its graph from a generated global. Other disabled functions are the user's.
    loaded = (caller.f_globals.get(name) for name in caller.f_code.co_names if name.startswith(_GRAPH_PREFIX))
    graphs = (each.forward if isinstance(each, nn.Module) else each for each in loaded if each is not None)
    is_graph = any(inspect.unwrap(each) is inspect.unwrap(variables_of(wrapper)["fn"]) for each in graphs)
    return caller if is_graph else None


def variables_of_graph_caller() -> dict[str, Any]:
    """Those of the frame that is about to call a compiled graph."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    caller = graph_caller(next(frame for frame in frames if frame.f_code.co_filename == WRAPPER_FILE))
    return variables_of(caller) if caller else {}


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` is a copy that the frame keeps, and it would keep tensors alive."""
    variables = dict(copy := frame.f_locals)
    if type(copy) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        copy.clear()
    return variables


def modules_in(variables: dict[str, Any], calling: list[nn.Module]) -> dict[str, nn.Module]:
    """The modules that a frame can see, by variable. The one that is being called has the name ""."""
    given: dict[str, Any] = {
        name: getattr(each, "__self__", each) if inspect.ismethod(each) else each
        for name, each in variables.items()
    }
    found = {name: uncompiled(each) for name, each in given.items() if issubclass(type(each), nn.Module)}
    return {"": calling[-1], **found} if calling else found


def is_compiled(fn: Any) -> bool:
    if isinstance(fn, nn.Module):
        return fn._compiled_call_impl is not None or is_compiled(fn.forward)
    return hasattr(fn, "get_compiler_config")


def calling_modules(innermost: FrameType | None = None) -> list[nn.Module]:
    """The modules that are being called right now, outermost first."""
    calls = _module_calls(innermost or sys._getframe(1))
    return [uncompiled(frame.f_locals["self"]) for frame in calls][::-1]


def module_arguments() -> list[Any]:
    """Those of the modules that are being called right now."""
    calls = map(variables_of, _module_calls(sys._getframe(1)))
    return [(each["args"], each["kwargs"]) for each in calls]


def _module_calls(innermost: FrameType) -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    return [frame for frame in frames if frame.f_code is nn.Module._call_impl.__code__]


def uncompiled(module: nn.Module) -> nn.Module:
    return module._orig_mod if isinstance(module, eval_frame.OptimizedModule) else module


def original_code(code: CodeType) -> CodeType:
    """The function's own code, if Dynamo made `code` to resume it after a graph break."""
    resumed = ContinueExecutionCache.generated_code_metadata.get(code)
    return resumed.code if resumed else code


def original_name(function: str) -> str:
    return _RESUME_NAME.sub(r"\1", function)


def code_before_break(code: CodeType) -> CodeType | None:
    """If `code` resumes after a graph break, the rewritten code that is calling it."""
    if original_code(code) is code:
        return None
    callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((each for each in callers if each.co_filename == code.co_filename), None)


def _is_shared_wrapper(code: CodeType) -> bool:
    """Whether this is the wrapper frame that Dynamo shares among all built-in modules, such as nn.Linear."""
    return code.co_filename.endswith("external_utils.py") and code.co_name == "inner"


def _user_callable(fn: Any) -> Any:
    if inspect.isfunction(fn) and _is_shared_wrapper(fn.__code__):
        fn = getattr(fn, "__wrapped__", fn)
    if inspect.ismethod(fn) and fn.__name__ in ("_wrapped_call_impl", "_call_impl", "__call__"):
        return fn.__self__
    return fn
