"""Installs every observer."""

from contextlib import ExitStack

from jointscope.internals import (
    accumulation,
    aot,
    backends,
    calls,
    compiled_nodes,
    cuda_capture,
    cudagraph_skips,
    cudagraphs,
    dynamo,
    inductor,
    interpreter,
    kernel_access,
    lifetimes,
)
from jointscope.internals.listener import Listener
from jointscope.internals.support import require_supported_torch


def observe(stack: ExitStack, listener: Listener) -> None:
    require_supported_torch()
    for seam in (
        calls,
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
        compiled_nodes,
    ):
        seam.observe(stack, listener)
    interpreter.allow_cpu_kernels(stack, listener.note)
