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

    def run_as(kind: Any, original: Callable[..., Any], manager: Any, *args: Any) -> Any:
        nonlocal reported
        starts_step = manager.current_node is None
        outputs = original(manager, *args)
        reported += 1
        listener.cudagraph_called(kind, starts_step, [] if kind == "warm-up" else _path(manager))
        return outputs

    # Not `run`: each function bound that method when it was added.
    def dispatch(original: Callable[..., Any], manager: Any, inputs: Any, function_id: Any) -> Any:
        nonlocal reported
        before = reported
        outputs = original(manager, inputs, function_id)
        if reported == before:
            reported += 1
            starts_step = manager.current_node is None and _phase(manager, function_id) != "backward"
            listener.cudagraph_called("fallback", starts_step, [])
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
