"""`streams="auto"`: puts independent branches of forward on separate streams if they underuse the GPU.

A heavy op is a matmul, a convolution or attention. A lane is a stream's number, and 0 is the caller's stream.
"""

from dataclasses import dataclass, field

from torch import fx

from jointscope.fx.phases import joint_phases
from jointscope.internals import effects, fx_meta
from jointscope.measure import costs

MAX_STREAMS = 8
_MIN_IDLE_SECONDS = 5e-6  # less does not repay a fork and a join
_NORM_SECONDS = 5e-6  # a norm takes about three kernels, and at least their launches leave the GPU idle
_MIN_IDLE_SHARE = 0.03  # of all heavy ops' time. Less is not worth a second compile and a trial.


@dataclass(eq=False)
class _Branch:
    """A chain of heavy ops that waits for others only at its start."""

    ops: list[fx.Node] = field(default_factory=list)
    lane: int = 0


def lanes(graph: fx.Graph, *, is_joint: bool = False) -> dict[fx.Node, int]:
    """The lane of each forward op. In an inference graph that is every op, whatever it feeds."""
    phases = joint_phases(graph) if is_joint else dict.fromkeys(graph.nodes, "forward")
    ops = [node for node in graph.nodes if node.op == "call_function" and phases[node] == "forward"]
    # Sets of heavy ops are bit masks, since each node has one.
    bits = {node: 1 << at for at, node in enumerate(filter(effects.is_compute_intensive, ops))}
    ancestors: dict[fx.Node, int] = {}
    for node in ops:
        ancestors[node] = 0
        for source in node.all_input_nodes:
            ancestors[node] |= ancestors.get(source, 0) | bits.get(source, 0)
    branches = _branches(bits, ancestors)
    model = costs.CostModel(fx_meta.device_of(graph))
    if len(branches) > 1:
        idle = {node: model.idle_seconds(node) + _NORM_SECONDS * _feeds_a_norm(node) for node in bits}
        _choose_lanes(_overlapping(branches, bits, ancestors, idle), bits, ancestors, model)
    chosen = {node: branch.lane for branch in branches for node in branch.ops}
    if not is_worthwhile([node for node, lane in chosen.items() if lane], list(bits), model):
        return dict.fromkeys(ops, 0)
    return _with_light_ops(ops, chosen)


def is_worthwhile(moved: list[fx.Node], heavy: list[fx.Node], model: costs.CostModel) -> bool:
    idle = sum(map(model.idle_seconds, moved))
    return idle >= _MIN_IDLE_SECONDS and idle >= _MIN_IDLE_SHARE * sum(map(model.seconds, heavy))


def share_of_device(run: fx.Graph, lanes: int) -> float:
    """The fraction of the GPU's SMs for one lane's matmuls: an equal share, or more if they can use more."""
    heavy = list(filter(effects.is_compute_intensive, run.nodes))
    has_matmul = any("mm" in effects.short_name(node) for node in heavy)
    return max(1 / lanes, *map(costs.share_of_device, heavy)) if has_matmul else 1.0


def _feeds_a_norm(op: fx.Node) -> bool:
    return any("_norm" in (fx_meta.decomposed_from(user) or fx_meta.op_name(user)) for user in op.users)


def _branches(bits: dict[fx.Node, int], ancestors: dict[fx.Node, int]) -> list[_Branch]:
    branches: list[_Branch] = []
    # An op continues a branch if its heavy ancestors are exactly that branch's last op and its ancestors.
    by_reach: dict[int, _Branch] = {}
    for node, bit in bits.items():
        branch = by_reach.pop(ancestors[node], None)
        if branch is None:
            branches.append(branch := _Branch())
        branch.ops.append(node)
        by_reach[ancestors[node] | bit] = branch
    return branches


def _overlapping(
    branches: list[_Branch],
    bits: dict[fx.Node, int],
    ancestors: dict[fx.Node, int],
    idle: dict[fx.Node, float],
) -> list[_Branch]:
    """Those that leave the GPU idle while another such could run."""

    def idle_beside(branch: _Branch, other: _Branch) -> float:
        head = other.ops[0]
        tail = other.ops[-1]
        free = (op for op in branch.ops if not ancestors[head] & bits[op] and not ancestors[op] & bits[tail])
        return sum(map(idle.__getitem__, free))

    long_enough = [
        branch for branch in branches if sum(map(idle.__getitem__, branch.ops)) >= _MIN_IDLE_SECONDS
    ]
    return [
        branch
        for branch in long_enough
        if any(
            idle_beside(branch, other) >= _MIN_IDLE_SECONDS for other in long_enough if other is not branch
        )
    ]


def _choose_lanes(
    branches: list[_Branch], bits: dict[fx.Node, int], ancestors: dict[fx.Node, int], model: costs.CostModel
) -> None:
    """A branch takes the first lane whose last op it depends on anyway, or else the least loaded."""
    last = [0] * MAX_STREAMS
    load = [0.0] * MAX_STREAMS
    for branch in branches:
        needs = ancestors[branch.ops[0]]
        free = (lane for lane in range(MAX_STREAMS) if last[lane] & needs == last[lane])
        branch.lane = next(free, load.index(min(load)))
        last[branch.lane] = bits[branch.ops[-1]]
        load[branch.lane] += sum(map(model.seconds, branch.ops))


def _with_light_ops(ops: list[fx.Node], chosen: dict[fx.Node, int]) -> dict[fx.Node, int]:
    """Any other op gets the lane of its inputs, or else of its users. If those differ, it gets lane 0."""
    leads_to: dict[fx.Node, set[int]] = {}
    for node in reversed(ops):
        after = {lane for user in node.users for lane in leads_to.get(user, ())}
        leads_to[node] = {chosen[node]} if node in chosen else after
    for node in ops:
        feeding = {chosen[source] for source in node.all_input_nodes if source in chosen}
        if feeding == {0} and len(leads_to[node]) == 1:  # it opens a branch, as a pooling may
            feeding = set(leads_to[node])
        if feeding and node not in chosen and fx_meta.tensors_of(node):
            chosen[node] = feeding.pop() if len(feeding) == 1 else 0
    spare = (max(chosen.values()) + 1) % MAX_STREAMS
    for node in reversed(ops):
        if node.users and all(map(effects.mutated_inputs, node.users)) and not leads_to[node]:
            chosen.setdefault(node, spare)  # such as a batch norm's counter, which is a kernel of its own
        fed = {chosen[user] for user in node.users if user in chosen}
        chosen.setdefault(node, fed.pop() if len(fed) == 1 else 0)
    return chosen
