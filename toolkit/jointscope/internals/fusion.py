"""What Inductor will make of a graph, as far as that can be told or settled beforehand."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torch import fx
from torch._inductor import config, lowering
from torch._inductor.graph import GraphLowering

from jointscope.internals import effects


def can_fuse(node: fx.Node) -> bool:
    if effects.is_number(node):
        return True
    is_lowered = node.target in lowering.lowerings and node.target not in lowering.fallbacks
    return effects.is_builtin(node) and is_lowered and not effects.is_heavy(node)


def goes_channels_last(module: fx.GraphModule) -> bool:
    return GraphLowering.decide_layout_opt(module, is_inference=False)


@contextmanager
def only_vertical() -> Iterator[None]:
    """Inductor still fuses an op with its readers, but no longer two ops because they share an input."""
    with config.patch(score_fusion_memory_threshold=sys.maxsize):
        yield
