"""Predicts Inductor's fusions and memory format, and turns off the fusions that would undo a memory plan."""

import sys
from collections.abc import Callable
from contextlib import ExitStack

from torch import fx
from torch._inductor import lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.pattern_matcher import Match
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler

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


def keep_matmuls_in_place(stack: ExitStack) -> None:
    """Inductor turns an mm and an add into one addmm, at the add. That holds the mm's operands until then.

    With tied weights, it would hold the logits' gradient through all of backward. But an add that waits only
    for the mm stays fused, or Inductor would sum all gradients of a shared weight at once, and hold them all.
    """

    def prefers_unfused(original: Callable[[Match], bool], match: Match) -> bool:
        node, last_term = min(match.nodes).next, max(match.output_node().all_input_nodes)
        while node < last_term and not effects.is_compute_intensive(node):
            node = node.next
        return node < last_term or original(match)

    table.PLAN_SETTINGS.wrap(stack, "should_prefer_unfused_addmm", prefers_unfused)


def keep_kernels_in_place(stack: ExitStack) -> None:
    """Inductor fuses a kernel with one that waits for a later matmul, which holds its inputs until then.

    The sum of a shared bias's gradients would hold every layer's output gradient until backward ends. And
    SwiGLU's recomputed product would be made with its gradients, with six wide tensors alive, not four.
    """

    def can_fuse_vertical(
        original: Callable[..., bool],
        scheduler: Scheduler,
        producer: BaseSchedulerNode,
        reader: BaseSchedulerNode,
        *args: int,
    ) -> bool:
        readers = (op for op in reader.get_nodes() if op.ancestors & producer.get_operation_names())
        is_delayed = producer.is_reduction() and all(_waits_for_matmul_after(op, producer) for op in readers)
        return not is_delayed and original(scheduler, producer, reader, *args)

    def can_fuse_horizontal(
        original: Callable[..., bool],
        scheduler: Scheduler,
        one: BaseSchedulerNode,
        other: BaseSchedulerNode,
        *args: int,
    ) -> bool:
        is_delayed = _waits_for_matmul_after(one, other) or _waits_for_matmul_after(other, one)
        return not is_delayed and original(scheduler, one, other, *args)

    table.PLAN_SETTINGS.wrap(stack, "can_fuse_vertical", can_fuse_vertical)
    table.PLAN_SETTINGS.wrap(stack, "can_fuse_horizontal", can_fuse_horizontal)


def _waits_for_matmul_after(kernel: BaseSchedulerNode, earlier: BaseSchedulerNode) -> bool:
    awaited = (kernel.scheduler.name_to_fused_node[name] for name in kernel.ancestors)
    return any(each.is_extern() and each.min_order > earlier.max_order for each in awaited)
