"""Traces one pair of hooks on one tensor, and splices pack and unpack into the two graphs."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.fx.objects import tensors_in
from jointscope.fx.sources import hook_name, line_of
from jointscope.internals import effects, fx_meta, saved_hooks, transfers
from jointscope.internals.saved_hooks import Pair
from jointscope.passes.partition.graphs import PartitionedGraphs, after

_TRANSCENDENTAL, _FUSED_OPS = {"tanh", "erf", "exp", "log", "sigmoid", "sin", "cos"}, 16


class HookError(RuntimeError):
    """A pair of hooks that cannot be put into the graphs."""


@dataclass(frozen=True)
class RoundTrip:
    """`unpack(pack(node))`, traced. `tensor` is the name that it had before any hook."""

    node: fx.Node
    tensor: str
    hook: str
    module: fx.GraphModule
    packing: set[fx.Node]
    stands_apart: bool

    @classmethod
    def of(cls, pair: Pair, node: fx.Node, tensor: str, backend: str) -> "RoundTrip":
        value, name = fx_meta.value_of(node), hook_name(pair[0])
        about = (
            f"The hooks {name} and {hook_name(pair[1])} cannot take {tensor} ({_told(value)}{line_of(node)})"
        )
        try:
            module, packing = saved_hooks.trace_round_trip(pair, value, backend, tensors_in)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise HookError(
                f"{about}: tracing them failed with {type(error).__name__}: {cause}. Write them with tensor "
                "operations alone, without .item(), .numpy(), addresses or files."
            ) from error
        back = fx_meta.value_of(module.graph.output_node().all_input_nodes[0])
        if (back.shape, back.dtype, back.device) != (value.shape, value.dtype, value.device):
            raise HookError(
                f"{about}: it comes back as {_told(back)}. Have pack return its shape, dtype and device too, "
                "and have unpack restore them."
            )
        if {each in packing for each in module.graph.nodes if effects.is_random(each)} == {True, False}:
            raise HookError(
                f"{about}: both draw random numbers, and a graph sets no seed, so unpack cannot repeat those "
                "of pack. Have pack return them, or draw them once outside the hooks."
            )
        # Fused into a reduction, GPT-2's GELU takes twice as long as the two kernels apart.
        stands_apart = (
            backend == "inductor" and any(map(effects.is_reduction, packing)) and _is_slow_to_compute(node)
        )
        return cls(node, tensor, name, module, packing, stands_apart)

    def splice(self, graphs: PartitionedGraphs) -> list[fx.Node]:
        """Pack follows the last use, and unpack precedes the next. Returns what is saved instead."""
        node, graph = self.node, self.module.graph
        places = {"pack": after(_last_use(node)), "unpack": graphs.first_reader(node)}
        old = graphs.saved_to_placeholder.pop(node)
        given = node
        if self.stands_apart:
            given = graphs.emit(places["pack"], node, "barrier", transfers.barrier, node)
            saved_hooks.mark(given, "pack", self.hook, self.tensor)
        early: dict[fx.Node, fx.Node] = {graph.find_nodes(op="placeholder")[0]: given}
        late: dict[fx.Node, fx.Node] = {}
        handed_over: dict[fx.Node, None] = {}

        def in_backward(traced: fx.Node) -> fx.Node:
            if traced in late:
                return late[traced]
            handed_over[early[traced]] = None
            return graphs.receive(early[traced])

        for traced in graph.nodes:
            sources = traced.all_input_nodes
            is_size = effects.is_scalar(traced) and all(source in early for source in sources)
            if traced.op in ("placeholder", "output"):
                continue
            if traced in self.packing or is_size or (effects.is_getitem(traced) and sources[0] in early):
                early[traced] = self._copy(graphs, traced, "pack", places["pack"], early.__getitem__)
            else:
                late[traced] = self._copy(graphs, traced, "unpack", places["unpack"], in_backward)
        unpacked = in_backward(graph.output_node().all_input_nodes[0])
        if fx_meta.value_of(unpacked).stride() != fx_meta.value_of(node).stride():
            empty = graphs.empty_like(node, places["unpack"])
            unpacked = graphs.emit(
                places["unpack"], node, "restrided", torch.ops.aten.copy.default, empty, unpacked
            )
            for each in (empty, unpacked):
                saved_hooks.mark(each, "unpack", self.hook, self.tensor)
        old.replace_all_uses_with(unpacked)
        graphs.backward.graph.erase_node(old)
        return [each for each in handed_over if isinstance(fx_meta.value_of(each), Tensor)]

    def _copy(
        self,
        graphs: PartitionedGraphs,
        traced: fx.Node,
        side: str,
        before: fx.Node,
        source: Callable[[fx.Node], fx.Node],
    ) -> fx.Node:
        role, value = f"{side}_{effects.short_name(traced).strip('_')}", fx_meta.value_of(traced)
        if traced.op == "get_attr":
            return graphs.constant(before, self.node, getattr(self.module, str(traced.target)), value)
        call: Any = fx.node.map_arg((traced.args, traced.kwargs), source)
        copy = graphs.emit(before, self.node, role, traced.target, *call[0], value=value, **call[1])
        saved_hooks.mark(copy, side, self.hook, self.tensor)
        return copy


def _is_slow_to_compute(node: fx.Node) -> bool:
    """Whether the elementwise ops that make it include a transcendental one."""
    fused = [node]
    for each in itertools.islice(fused, _FUSED_OPS):
        if effects.is_pointwise(each):
            fused += (source for source in each.all_input_nodes if source not in fused)
    return any(effects.short_name(each) in _TRANSCENDENTAL for each in fused)


def _last_use(node: fx.Node) -> fx.Node:
    """Of its memory, through any view."""
    uses = [effects.base_of(node)]
    for each in uses:
        if each is uses[0] or effects.is_view(each):
            uses += (user for user in each.users if user.op != "output" and user not in uses)
    last = max(node, *(each for each in uses if not effects.is_view(each)))
    while effects.is_getitem(last.next):
        last = last.next
    return last


def _told(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device}"
