"""Reports what the cudagraph tree manager does with each call."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

from jointscope.internals.listener import Listener, TreeNode
from jointscope.internals.patching import wrap

_KINDS = {"run_eager": "warm-up", "record_function": "record", "execute_node": "replay"}


def observe(stack: ExitStack, listener: Listener) -> None:
    reported = 0
    last_phase = None

    def report(kind: Any, manager: Any, function_id: Any, was_at_root: bool) -> None:
        nonlocal reported, last_phase
        phase = _phase(manager, function_id)
        starts_step = phase != "backward" and (was_at_root or last_phase == "backward")
        reported, last_phase = reported + 1, phase
        listener.cudagraph_called(kind, starts_step, _path(manager) if kind in ("record", "replay") else [])

    def run_as(kind: str, original: Callable[..., Any], manager: Any, *args: Any) -> Any:
        was_at_root = manager.current_node is None
        outputs = original(manager, *args)
        report(kind, manager, manager.current_node.wrapped_function.id, was_at_root)
        return outputs

    # Not `run`: each function bound that method when it was added.
    def dispatch(original: Callable[..., Any], manager: Any, inputs: Any, function_id: Any) -> Any:
        before = reported
        outputs = original(manager, inputs, function_id)
        if reported == before:
            report("fallback", manager, function_id, manager.current_node is None)
        return outputs

    for method, kind in _KINDS.items():
        wrap(stack, CUDAGraphTreeManager, method, functools.partial(run_as, kind))
    wrap(stack, CUDAGraphTreeManager, "_run", dispatch)


def _path(manager: Any) -> list[TreeNode]:
    path = []
    node = manager.current_node
    while node:
        function_id = node.wrapped_function.id
        path.append(TreeNode(node, _phase(manager, function_id), str(manager.id_to_compile_id[function_id])))
        node = node.parent
    return path[::-1]


def _phase(manager: Any, function_id: Any) -> Any:
    return manager.id_to_mode[function_id].name.lower()
