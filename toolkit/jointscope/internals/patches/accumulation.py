"""Tags each gradient accumulation in the joint graph with the autograd node that consumes the sum.

Eager autograd accumulates on that consumer's stream, and torch's joint graph does not record it.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import fx
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from jointscope.internals import streams
from jointscope.internals.fx_meta import is_accumulation
from jointscope.internals.listener import Listener, call_or_report
from jointscope.internals.patches import table

_CONSUMER = "jointscope_consumer"


def observe(stack: ExitStack, listener: Listener) -> None:
    def before_backward(original: Callable[..., None], roots: list[Any]) -> None:
        original(roots)
        tracer: Any = getattr(get_proxy_mode(), "tracer", None)
        if tracer is None or not any(map(streams.stream_of, tracer.graph.nodes)):
            return
        pending = list(roots)
        seen = set()
        while pending:
            if (consumer := pending.pop()) is not None and consumer not in seen:
                seen.add(consumer)
                consumer.register_prehook(
                    functools.partial(call_or_report, _tag_sums, tracer, consumer._sequence_nr())
                )
                pending += (earlier for earlier, _ in consumer.next_functions)

    def assign_streams(original: Callable[..., None], joint: fx.GraphModule) -> None:
        listener.on_joint_traced(joint)
        original(joint)

    table.BACKWARD_STREAMS.observe(stack, "setup_stacktrace_preservation_hooks", before_backward)
    table.BACKWARD_STREAMS.observe(stack, "assign_backward_streams", assign_streams)


def consumer_sequence_number(node: fx.Node) -> int | None:
    """The `seq_nr` of the autograd node that consumes this accumulated gradient."""
    return node.meta.get(_CONSUMER)


def _tag_sums(tracer: Any, number: int, gradients: tuple[Any, ...]) -> None:
    for gradient in gradients:
        if isinstance(gradient, FunctionalTensor):
            # Not from_functional(), which would add the gradient's pending updates to the graph.
            traced = tracer.tensor_tracker.get(torch._from_functional_tensor(gradient.elem))
            # The first consumer counts: the backward of `x + 1` passes the same gradient on to another.
            if traced and is_accumulation(traced.proxy.node):
                traced.proxy.node.meta.setdefault(_CONSUMER, number)
