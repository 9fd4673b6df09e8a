"""Installs every observer."""

from contextlib import ExitStack

from jointscope.internals import backends, cuda_capture
from jointscope.internals.listener import Listener
from jointscope.internals.patches import (
    accumulation,
    aot,
    calls,
    compiled_nodes,
    cudagraph_skips,
    cudagraphs,
    dynamo,
    inductor,
    interpreter,
    kernel_access,
    lifetimes,
)
from jointscope.internals.support import require_supported_torch


def observe(stack: ExitStack, listener: Listener) -> None:
    require_supported_torch()
    calls.observe(stack, listener, on_hooks=compiled_nodes.Observer(stack, listener).see_saving)
    for seam in (
        dynamo,
        aot,
        inductor,
        cudagraphs,
        cudagraph_skips,
        cuda_capture,
        kernel_access,
        accumulation,
        lifetimes,
        backends,
    ):
        seam.observe(stack, listener)
    interpreter.allow_cpu_kernels(stack, listener.note)
