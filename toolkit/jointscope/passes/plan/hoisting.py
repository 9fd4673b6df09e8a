"""Moves pointwise ops up into the fused kernel that feeds them, where less is then held between the two.

SwiGLU's backward is such a pair, with two products between. Left apart, its float32 values count as stored.
"""

from torch import fx

from jointscope.internals import effects, fx_meta, partitions
from jointscope.passes.plan.kernels import Kernels, tensors_read


def hoist(kernels: Kernels) -> None:
    """Changes their graph, so `kernels` is stale afterwards."""
    moved: set[fx.Node] = set()
    for at, kernel in enumerate(kernels.nodes):
        for ops in _independent_parts(kernel):
            feeder = _feeder(kernels, ops)
            if feeder is None or (anchor := kernels.nodes[feeder][-1]) in moved:
                continue
            nodes = sorted(fx_meta.with_ancestors(ops, anchor.__lt__))  # those that come after it
            passed = (op for between in kernels.nodes[feeder + 1 : at + 1] for op in between)
            if (
                _holds_less(kernels, feeder, at, ops)
                and not any(map(partitions.must_run, passed))
                and all(node in ops or effects.is_view(node) or effects.is_getitem(node) for node in nodes)
            ):
                moved |= ops
                for node in reversed(nodes):
                    anchor.append(node)


def _independent_parts(kernel: list[fx.Node]) -> list[set[fx.Node]]:
    parts: list[set[fx.Node]] = []
    for op in kernel:
        makers = set(map(effects.producer_of, tensors_read({op})))
        joined = {op}.union(*(part for part in parts if part & makers))
        parts = [*(part for part in parts if not part & makers), joined]
    return parts


def _feeder(kernels: Kernels, ops: set[fx.Node]) -> int | None:
    """The last kernel that makes an input of `ops`, if they can join it."""
    if not all(kernels.is_fused(op) and effects.is_pointwise(op) for op in ops):
        return None
    makers = map(effects.producer_of, tensors_read(ops))
    feeder = max((kernels.place[each] for each in makers if each in kernels.place), default=None)
    return feeder if feeder is not None and kernels.is_fused(kernels.nodes[feeder][0]) else None


def _holds_less(kernels: Kernels, feeder: int, at: int, ops: set[fx.Node]) -> bool:
    """A saved tensor that the feeder does not read counts against it, since that would be needed sooner."""
    reads = tensors_read(ops)
    made = filter(kernels.is_stored, ops)
    sooner = (each for each in reads if each.op == "placeholder" and each not in kernels.reads[feeder])
    freed = (each for each in reads if kernels.place.get(each) == feeder and kernels.last_read[each] == at)
    return sum(map(kernels.nbytes, freed)) > sum(map(kernels.nbytes, (*made, *sooner)))
