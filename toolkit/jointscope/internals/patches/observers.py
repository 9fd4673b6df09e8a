"""Installs every patch that recording needs."""

from contextlib import ExitStack

from jointscope.internals.listener import Listener, subscribe
from jointscope.internals.patches import (
    accumulation,
    aot,
    calls,
    compiled_nodes,
    cudagraph_skips,
    cudagraphs,
    dynamo,
    inductor,
    inlined_compiles,
    interpreter,
    kernel_access,
    lifetimes,
    other_methods,
    ranks,
)
from jointscope.internals.support import require_supported_torch


def observe(stack: ExitStack, listener: Listener) -> None:
    require_supported_torch()
    subscribe(stack, listener)
    calls.observe(stack, listener, on_hooks=compiled_nodes.Observer(stack, listener).patch_saving)
    for module in (
        dynamo,
        aot,
        inductor,
        cudagraphs,
        cudagraph_skips,
        inlined_compiles,
        kernel_access,
        accumulation,
        lifetimes,
        other_methods,
        ranks,
    ):
        module.observe(stack, listener)
    interpreter.allow_cpu_kernels(stack)
