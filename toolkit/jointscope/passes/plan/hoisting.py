"""Moves pointwise ops up into the fused kernel that produces their inputs, if that leaves less memory live.

In SwiGLU's backward, two matmuls separate such kernels, so float32 intermediates would count as stored.
"""

from torch import fx

from jointscope.fx.kernels import Kernels, tensors_read
from jointscope.internals import effects, fx_meta, partitions


def hoist(kernels: Kernels) -> None:
    """Reorders the graph behind `kernels`, which is stale afterwards."""
    moved: set[fx.Node] = set()
    for at, kernel in enumerate(kernels.nodes):
        for ops in _independent_parts(kernel):
            producer = _producer_kernel(kernels, ops)
            if producer is None or (anchor := kernels.nodes[producer][-1]) in moved:
                continue
            nodes = sorted(fx_meta.with_ancestors(ops, anchor.__lt__))  # those that come after it
            passed = (op for between in kernels.nodes[producer + 1 : at + 1] for op in between)
            if (
                _saves_memory(kernels, producer, at, ops)
                and not any(map(partitions.must_run, passed))
                and all(node in ops or effects.is_view(node) or effects.is_getitem(node) for node in nodes)
            ):
                moved |= ops
                for node in reversed(nodes):
                    anchor.append(node)


def _independent_parts(kernel: list[fx.Node]) -> list[set[fx.Node]]:
    parts: list[set[fx.Node]] = []
    for op in kernel:
        sources = set(map(effects.producer_of, tensors_read({op})))
        joined = {op}.union(*(part for part in parts if part & sources))
        parts = [*(part for part in parts if not part & sources), joined]
    return parts


def _producer_kernel(kernels: Kernels, ops: set[fx.Node]) -> int | None:
    """The last kernel that makes an input of `ops`, if they can join it."""
    if not all(kernels.is_fused(op) and effects.is_pointwise(op) for op in ops):
        return None
    sources = map(effects.producer_of, tensors_read(ops))
    producer = max((kernels.kernel_of[each] for each in sources if each in kernels.kernel_of), default=None)
    return producer if producer is not None and kernels.is_fused(kernels.nodes[producer][0]) else None


def _saves_memory(kernels: Kernels, producer: int, at: int, ops: set[fx.Node]) -> bool:
    """Saved tensors that `producer` does not already read count as a cost, since they are needed sooner."""
    reads = tensors_read(ops)
    made = filter(kernels.is_stored, ops)
    sooner = (each for each in reads if each.op == "placeholder" and each not in kernels.reads[producer])
    freed = (
        each for each in reads if kernels.kernel_of.get(each) == producer and kernels.last_read[each] == at
    )
    return sum(map(kernels.nbytes, freed)) > sum(map(kernels.nbytes, (*made, *sooner)))
