"""Lets a step compile from scratch, and leaves the user's Dynamo cache and cudagraph trees as they were."""

import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx
from torch._C._dynamo import eval_frame as c_eval_frame
from torch._dynamo import config, convert_frame, eval_frame, guards
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._inductor import cudagraph_trees

from jointscope.internals.fx_meta import device_of
from jointscope.internals.patches import table

_COMPILE_AS_USUAL = FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT)
# Dynamo counts a cache entry as an earlier compile only if its `id_matched_objs` are in the frame.
_FOR_ANOTHER_OBJECT = {"<jointscope>": weakref.ref(torch)}
# Torch gives up on a frame at 256 entries, invalidated ones included. So many of them may be ours.
_MAX_ENTRIES = 64
# Held by each capture, check and sweep. They replace process-wide state, and must restore it in order.
exclusive = threading.RLock()
# What js.compile(memory=...) knows of the user's step, by device. An isolated step gets limits of its own.
memory_limits: dict[torch.device, Any] = {}


class _PrivateCallback(functools.partial[Any]):
    """Dynamo's callback under an identity that none of the user's cache entries matches.

    A partial adds no Python frame, which would hide its caller from `torch.compiler.disable`.
    """

    owner: object

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _PrivateCallback)
            and self.owner is other.owner
            and eval_frame.innermost_backend(self.func) == eval_frame.innermost_backend(other.func)
        )

    def __hash__(self) -> int:
        return id(self.owner)


def isolate(stack: ExitStack) -> None:
    if table.PRIVATE_DYNAMO_CACHE.is_available():
        _isolate_dynamo_cache(stack)
    _isolate_cudagraph_trees(stack)
    release_profiler()
    stack.callback(memory_limits.update, dict(memory_limits))
    stack.callback(memory_limits.clear)
    memory_limits.clear()
    # Shapes seen elsewhere must not make these graphs dynamic, nor these shapes the user's.
    table.PRIVATE_SHAPES.assign(stack, "_CODE_STATE", None)
    table.PRIVATE_SHAPES.assign(stack, "_INIT_CODE_STATE", None)
    # AOTAutogradCache's key does not show that a pass was skipped, so the cache is turned off.
    table.CPU_STREAMS.wrap(stack, "sync_deallocations", _skip_on_cpu)
    table.CPU_STREAMS.assign(stack, "enable_autograd_cache", False)
    table.CPU_STREAMS.assign(stack, "enable_remote_autograd_cache", False)


def release_profiler() -> None:
    """After a forward that has had no backward, memory= is still measuring."""
    for limit in memory_limits.values():
        limit.close()


@contextmanager
def eagerly() -> Iterator[None]:
    """Turns torch.compile off, except where an op such as `cond` needs it in eager too."""

    @contextmanager
    def trace_bodies(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        with torch.compiler.set_stance("default"), original(*args, **kwargs) as backend:
            yield backend

    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        table.EAGER_CONTROL_FLOW.wrap(stack, "setup_compilation_env", trace_bodies)
        yield


def compiled_calls_skipped(stack: ExitStack) -> set[object]:
    """Fills with the compiled callables that `eagerly` turns off. That leaves out `cond`'s own."""
    skipped: set[object] = set()

    def choose_callback(original: Callable[..., Any], callback: Any) -> Any:
        chosen = original(callback)
        if callback and not chosen:
            skipped.add(callback)
        return chosen

    table.CALLS.wrap(stack, "_callback_from_stance", choose_callback)
    return skipped


def use_eager_rng(stack: ExitStack) -> None:
    table.EAGER_RNG.assign(stack, "fallback_random", True)


def _isolate_dynamo_cache(stack: ExitStack) -> None:
    owner = object()

    def choose_callback(original: Callable[..., Any], callback: Any) -> Any:
        chosen = original(callback)
        if not chosen:
            return chosen
        private = _PrivateCallback(chosen)
        private.owner = owner
        return private

    for code in _seen_codes():
        # A frame that Dynamo gave up on is otherwise never offered to it again.
        c_eval_frame.set_code_exec_strategy(code, _COMPILE_AS_USUAL)
        for entry in c_eval_frame._debug_get_cache_entry_list(code):
            table.PRIVATE_DYNAMO_CACHE.assign(
                stack, "id_matched_objs", _FOR_ANOTHER_OBJECT, entry.guard_manager
            )
    stack.callback(_drop_entries, owner)
    table.PRIVATE_DYNAMO_CACHE.wrap(stack, "_callback_from_stance", choose_callback)


def _drop_entries(owner: object) -> None:
    over_the_maximum = 0
    for code in _seen_codes():
        entries: list[Any] = c_eval_frame._debug_get_cache_entry_list(code)
        ours = [entry for entry in entries if getattr(entry.backend, "owner", None) is owner]
        if len(ours) == len(entries):
            c_eval_frame.reset_code(code)
            continue
        over_the_maximum = max(over_the_maximum, min(len(ours), len(entries) - _MAX_ENTRIES))
        c_eval_frame.set_code_exec_strategy(code, _COMPILE_AS_USUAL)
        for manager in [entry.guard_manager for entry in ours]:
            invalidated = guards.DeletedGuardManagerWrapper("compiled by jointscope.capture")
            invalidated.id_matched_objs = _FOR_ANOTHER_OBJECT  # type: ignore[assignment]
            if invalidate := getattr(guards, "_invalidate_cache_entry", None):
                invalidate(manager, invalidated)
            elif manager.extra_state:
                manager.extra_state.invalidate(manager.cache_entry, invalidated)
    # Torch can remove an entry only together with the user's, so the limit makes room for ours instead.
    if over_the_maximum:
        config.accumulated_recompile_limit += over_the_maximum


def _isolate_cudagraph_trees(stack: ExitStack) -> None:
    # A step in the user's tree would overwrite the outputs that they hold.
    containers = getattr(cudagraph_trees.local, "tree_manager_containers", {})
    user_containers = dict(containers)

    def restore() -> None:
        for container in containers.values():
            if container.tree_manager:
                container.tree_manager.shutdown()
        containers.clear()
        containers.update(user_containers)

    stack.callback(restore)
    containers.clear()
    table.PRIVATE_STEP_MARKS.assign(stack, "mark_step_counter", 0)


def _skip_on_cpu(original: Callable[..., None], joint: fx.GraphModule) -> None:
    # The pass delays the reuse of GPU memory across streams. With CPU streams it, or its ops, raise.
    if device_of(joint.graph).type != "cpu":
        original(joint)


def _seen_codes() -> list[types.CodeType]:
    return [code for reference in convert_frame.input_codes.seen if (code := reference())]
