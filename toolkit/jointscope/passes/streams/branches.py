"""Finds the independent branches of a forward graph, and gives streams to those that leave the GPU idle."""

from dataclasses import dataclass, field

from torch import fx

from jointscope.fx.phases import joint_phases
from jointscope.internals import effects, fx_meta
from jointscope.measure import costs

MAX_STREAMS = 8
# Less idle time than this does not repay a fork, a join and the fusion lost at both.
_WORTH_MICROSECONDS = 10.0


@dataclass(eq=False)
class _Branch:
    """A chain of heavy ops that waits for others only at its start."""

    ops: list[fx.Node] = field(default_factory=list)
    lane: int = 0


def lanes(graph: fx.Graph) -> dict[fx.Node, int]:
    """A lane for each forward op. Lane 0 is the caller's stream."""
    phases = joint_phases(graph)
    ops = [node for node in graph.nodes if node.op == "call_function" and phases[node] == "forward"]
    # Sets of heavy ops are bit masks, since each node has one.
    bits = {node: 1 << at for at, node in enumerate(filter(effects.is_compute_intensive, ops))}
    before: dict[fx.Node, int] = {}
    for node in ops:
        before[node] = 0
        for source in node.all_input_nodes:
            before[node] |= before.get(source, 0) | bits.get(source, 0)
    branches = _branches(bits, before)
    _choose_lanes(_worthwhile(branches, bits, before), bits, before)
    return _with_light_ops(ops, {node: branch.lane for branch in branches for node in branch.ops})


def share_of_device(run: fx.Graph, lanes: int) -> float:
    """What the products of one lane's run should take: an equal part, or more if they can fill more."""
    needs = [costs.share_of_device(node) for node in run.nodes if effects.is_compute_intensive(node)]
    return max(1 / lanes, *needs) if needs else 1.0


def _branches(bits: dict[fx.Node, int], before: dict[fx.Node, int]) -> list[_Branch]:
    branches: list[_Branch] = []
    # An op continues a branch if that branch's end, with all before it, is just what the op needs.
    by_reach: dict[int, _Branch] = {}
    for node, bit in bits.items():
        branch = by_reach.pop(before[node], None)
        if branch is None:
            branches.append(branch := _Branch())
        branch.ops.append(node)
        by_reach[before[node] | bit] = branch
    return branches


def _worthwhile(
    branches: list[_Branch], bits: dict[fx.Node, int], before: dict[fx.Node, int]
) -> list[_Branch]:
    idle = {node: costs.microseconds(node) * (1 - costs.share_of_device(node)) for node in bits}

    def idle_beside(branch: _Branch, other: _Branch) -> float:
        head, tail = other.ops[0], other.ops[-1]
        free = (op for op in branch.ops if not before[head] & bits[op] and not before[op] & bits[tail])
        return sum(map(idle.__getitem__, free))

    long_enough = [
        branch for branch in branches if sum(map(idle.__getitem__, branch.ops)) >= _WORTH_MICROSECONDS
    ]
    return [
        branch
        for branch in long_enough
        if any(
            idle_beside(branch, other) >= _WORTH_MICROSECONDS for other in long_enough if other is not branch
        )
    ]


def _choose_lanes(branches: list[_Branch], bits: dict[fx.Node, int], before: dict[fx.Node, int]) -> None:
    """Each takes the first lane whose work it follows anyway, or else the one with the least work."""
    last, load = [0] * MAX_STREAMS, [0.0] * MAX_STREAMS
    for branch in branches:
        needs = before[branch.ops[0]]
        free = (lane for lane in range(MAX_STREAMS) if last[lane] & needs == last[lane])
        branch.lane = next(free, load.index(min(load)))
        last[branch.lane] = bits[branch.ops[-1]]
        load[branch.lane] += sum(map(costs.microseconds, branch.ops))


def _with_light_ops(ops: list[fx.Node], chosen: dict[fx.Node, int]) -> dict[fx.Node, int]:
    """A light op joins the branch that feeds it, or else the one that it feeds. Joins go to lane 0."""
    for node in ops:
        feeding = {chosen[source] for source in node.all_input_nodes if source in chosen}
        if feeding and node not in chosen and fx_meta.tensors_of(node):
            chosen[node] = feeding.pop() if len(feeding) == 1 else 0
    for node in reversed(ops):
        fed = {chosen[user] for user in node.users if user in chosen}
        chosen.setdefault(node, fed.pop() if len(fed) == 1 else 0)
    return chosen
