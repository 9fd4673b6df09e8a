"""Predicts, before Inductor runs, which ops it can fuse and which memory format it will choose."""

import sys
from contextlib import ExitStack

from torch import fx
from torch._inductor import lowering
from torch._inductor.graph import GraphLowering

from jointscope.internals import effects
from jointscope.internals.patches import table


def can_fuse(node: fx.Node) -> bool:
    if effects.is_scalar(node):
        return True
    is_lowered = node.target in lowering.lowerings and node.target not in lowering.fallbacks
    return effects.is_builtin(node) and is_lowered and not effects.is_compute_intensive(node)


def uses_channels_last(module: fx.GraphModule) -> bool:
    return GraphLowering.decide_layout_opt(module, is_inference=False)


def disable_horizontal_fusion(stack: ExitStack) -> None:
    """Inductor still fuses an op with its readers, but no longer two ops because they share an input."""
    table.PLAN_SETTINGS.assign(stack, "score_fusion_memory_threshold", sys.maxsize)
