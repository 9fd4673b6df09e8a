"""Finds out from autograd's graph why a backward call through compiled code raised."""

import re
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from jointscope.internals.errors import is_second_backward
from jointscope.internals.patches.calls import variables_of
from jointscope.model.autograd import BackwardError

_MODIFIED = re.compile(r"modified by an inplace operation: \[\S+ \[([\d, ]*)\]\].* is at version (\d+)")

Edge = tuple[Any, int]  # an autograd node, and which of its forward's outputs


def aot_id(node: Any) -> int | None:
    """AOTAutograd's id of the graph, if this autograd node is a compiled region's."""
    return getattr(getattr(node, "_forward_cls", None), "_aot_id", None)


def edges(roots: Sequence[Any]) -> list[Edge]:
    """`roots` are tensors or GradientEdges."""
    found = ((each.grad_fn if isinstance(each, Tensor) else each.node, each.output_nr) for each in roots)
    return [(node, output) for node, output in found if node]


def has_freed_graph(tensor: Tensor) -> bool:
    """Whether a backward from this tensor would meet a node whose saved tensors are gone."""
    seen: set[Any] = set()
    pending: list[Any] = [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        try:
            for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
                # Unpacking a tensor that is still there could run hooks, or a checkpoint's recomputation.
                if getattr(getattr(node, name), "data", True) is None:
                    getattr(node, name.removeprefix("_raw"))
        except RuntimeError as error:
            return is_second_backward(error)
        pending += (each for each, _ in node.next_functions)
    return False


def diagnose(
    error: Exception, roots: list[Edge], step_began: int, is_repeat: bool
) -> tuple[int | None, BackwardError] | None:
    """The graph at fault, and the error without its region and line.

    Nodes with a sequence number below `step_began` are older than the last call that freed its graph.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    contexts = [variables_of(frame).get("ctx") for frame in frames if frame.f_code.co_name == "backward"]
    failed = next((each for each in contexts if aot_id(each) is not None), None)
    if is_second_backward(error):
        used: dict[Any, set[int]] = defaultdict(set)
        carried = list(_old_inputs(roots, step_began, used))
        if carried:
            _, node, position = max(carried, key=lambda each: each[0])
            return aot_id(node), BackwardError("carried", position=position, outputs=tuple(used[node]))
        if failed and not is_repeat:
            return aot_id(failed), BackwardError("freed", outputs=tuple(used[failed]))
    elif failed and (modified := _MODIFIED.search(str(error))):
        saved = [each.data for each in failed._raw_saved_tensors]
        seen = [(", ".join(map(str, each.shape)), str(each._version)) for each in saved]
        at = next((at for at, each in enumerate(seen) if each == modified.groups()), None)
        return aot_id(failed), BackwardError("modified", position=at)
    return None


def _old_inputs(
    roots: list[Edge], step_began: int, used: dict[Any, set[int]]
) -> Iterator[tuple[int, Any, int]]:
    """Each old node that is reached through an input of a new compiled node: its number, that node and input.

    Fills `used` with the outputs of each node that the roots depend on.
    """
    pending: list[tuple[Edge, tuple[Any, int] | None]] = [(root, None) for root in roots]
    while pending:
        (node, output), through = pending.pop()
        is_old, is_seen = node._sequence_nr() < step_began, node in used
        used[node].add(output)
        if is_old and through:
            yield node._sequence_nr(), *through
        elif not is_seen:
            is_new_region = aot_id(node) is not None and not is_old
            inputs = enumerate(node.next_functions)
            pending += ((edge, (node, at) if is_new_region else through) for at, edge in inputs if edge[0])
