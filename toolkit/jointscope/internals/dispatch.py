"""Reports each op's results, without turning torch.compile off as other dispatch modes do."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class ResultObserver(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, on_result: Callable[[Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_result = on_result

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        self._on_result(result)
        return result


def unobserved() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


def backward_id() -> int:
    """A number for the backward call that is running, or -1."""
    return torch._C._current_graph_task_id()


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class OpInterceptor(ResultObserver):
    """Routes each op through `around(op, args, kwargs)`."""

    def __init__(self, around: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__(lambda result: None)
        self._around = around

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._around(op, args, kwargs or {})


def running_backward() -> tuple[str, int] | None:
    """The name and the sequence number of the autograd node that is running."""
    node = torch._C._current_autograd_node()
    return (node.name(), node._sequence_nr()) if node else None
