"""`streams="auto"`: moves weights' gradients, which nothing heavy waits for, off backward's critical path.

A heavy op is a matmul, a convolution or attention. A lane is a stream's number, and 0 is the caller's stream.
"""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from jointscope.fx import editing
from jointscope.internals import effects, fx_meta
from jointscope.measure.costs import CostModel
from jointscope.passes.streams.branches import MAX_STREAMS, is_worthwhile

_CONVOLUTION = torch.ops.aten.convolution_backward.default
_FOR_A_CHAIN = 2  # one lane can fall behind, since a weight's gradient often takes longer than the input's


def split_convolutions(backward: fx.Graph) -> None:
    """One op gives the gradients of a convolution's input and of its weight, but in separate kernels."""
    for node in backward.find_nodes(op="call_function", target=_CONVOLUTION):
        arguments: Any = node.args
        *given, (of_input, of_weight, of_bias) = arguments
        if of_input and of_weight:
            values, mask = fx_meta.value_of(node), [False, True, of_bias]
            name = f"{node.name}_weight"
            weight = editing.insert(
                node.next, node, name, _CONVOLUTION, *given, mask, value=(None, *values[1:])
            )
            node.args = (*given, [True, False, False])
            node.meta["val"] = values[0], None, None
            for user in [each for each in node.users if each.target is operator.getitem and each.args[1]]:
                user.replace_input_with(node, weight)
                weight.append(user)


def lanes(backward: fx.Graph, present: Mapping[fx.Node, int]) -> dict[fx.Node, int]:
    """New lanes for these gradients and for all that is made from them. `present` has each op's lane."""
    heavy = list(filter(effects.is_compute_intensive, backward.nodes))
    sources = (source for node in heavy for source in node.all_input_nodes)
    critical = set(fx_meta.with_ancestors(sources, lambda node: True))
    costs = CostModel(fx_meta.device_of(backward))
    moved = [node for node in heavy[:-1] if node not in critical and costs.idle_seconds(node)]
    if not is_worthwhile(moved, heavy, costs):
        return {}
    busy = sorted({present[node] for node in heavy})
    spare = [lane for lane in range(1, MAX_STREAMS) if lane not in busy]
    each_gets = _FOR_A_CHAIN if len(busy) == 1 else 1
    helpers = {lane: itertools.cycle(spare[at * each_gets :][:each_gets]) for at, lane in enumerate(busy)}
    chosen = {node: lane for node in moved if (lane := next(helpers[present[node]], 0))}
    # A bias's gradient sums what its weight's reads, so it goes along without a wait of its own.
    read_on = {effects.base_of(each): lane for node, lane in chosen.items() for each in node.all_input_nodes}
    for node in backward.find_nodes(op="call_function", target=torch.ops.aten.sum.dim_IntList):
        if node not in critical and (lane := read_on.get(effects.base_of(node.all_input_nodes[0]), 0)):
            chosen[node] = lane
    for node in backward.nodes:
        feeding = [source for source in node.all_input_nodes if source in chosen]
        if feeding and node.op == "call_function":
            chosen[node] = chosen[max(feeding)]
    return chosen
