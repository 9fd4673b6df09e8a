"""Traces `unpack(pack(x))` for one saved tensor, and inserts pack into forward and unpack into backward."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.fx.objects import tensors_in
from jointscope.fx.sources import hook_name, line_of
from jointscope.internals import effects, fx_meta, saved_hooks, transfers
from jointscope.internals.saved_hooks import Pair
from jointscope.passes.partition.graphs import PartitionedGraphs, after

_TRANSCENDENTAL = {"tanh", "erf", "exp", "log", "sigmoid", "sin", "cos"}
_FUSED_OPS = 16  # how far back to look for one


class HookError(RuntimeError):
    """A pair of hooks that cannot be put into the graphs."""


class RoundTrip:
    """`module` is the traced graph and `packing` its nodes from pack. `tensor` names the original tensor."""

    def __init__(self, pair: Pair, node: fx.Node, tensor: str, backend: str) -> None:
        self.node = node
        self.tensor = tensor
        self.hook = hook_name(pair[0])
        value = fx_meta.value_of(node)
        hooks = f"{self.hook} and {hook_name(pair[1])}"
        about = f"The hooks {hooks} cannot take {tensor} ({_describe(value)}{line_of(node)})"
        try:
            self.module, self.packing = saved_hooks.trace_round_trip(pair, value, backend, tensors_in)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise HookError(
                f"{about}: tracing them failed with {type(error).__name__}: {cause}. Write them with tensor "
                "operations alone, without .item(), .numpy(), addresses or files."
            ) from error
        back = fx_meta.value_of(self.module.graph.output_node().all_input_nodes[0])
        if (back.shape, back.dtype, back.device) != (value.shape, value.dtype, value.device):
            raise HookError(
                f"{about}: it comes back as {_describe(back)}. Have pack return its shape, dtype and device "
                "too, and have unpack restore them."
            )
        random_ops = set(filter(effects.is_random, self.module.graph.nodes))
        if random_ops & self.packing and random_ops - self.packing:
            raise HookError(
                f"{about}: both draw random numbers, and a graph sets no seed, so unpack cannot repeat those "
                "of pack. Have pack return them, or draw them once outside the hooks."
            )
        # Fused into pack's reduction, GPT-2's GELU takes twice as long as two separate kernels do.
        reduces = any(map(effects.is_reduction, self.packing))
        self._needs_barrier = backend == "inductor" and reduces and _is_slow_to_compute(node)

    def splice(self, graphs: PartitionedGraphs) -> list[fx.Node]:
        """Packs after forward's last use, and unpacks before backward's first. Returns pack's results."""
        node = self.node
        graph = self.module.graph
        places = {"pack": after(_last_use(node)), "unpack": graphs.first_reader(node)}
        old = graphs.saved_to_placeholder.pop(node)
        given = node
        if self._needs_barrier:
            given = graphs.emit(places["pack"], node, "barrier", transfers.barrier, node)
            saved_hooks.mark(given, "pack", self.hook, self.tensor)
        forward_nodes: dict[fx.Node, fx.Node] = {graph.find_nodes(op="placeholder")[0]: given}
        backward_nodes: dict[fx.Node, fx.Node] = {}
        saved: dict[fx.Node, None] = {}

        def in_backward(traced: fx.Node) -> fx.Node:
            if traced in backward_nodes:
                return backward_nodes[traced]
            saved[forward_nodes[traced]] = None
            return graphs.receive(forward_nodes[traced])

        for traced in graph.nodes:
            sources = traced.all_input_nodes
            is_size = effects.is_scalar(traced) and all(source in forward_nodes for source in sources)
            if traced.op in ("placeholder", "output"):
                continue
            if (
                traced in self.packing
                or is_size
                or (effects.is_getitem(traced) and sources[0] in forward_nodes)
            ):
                forward_nodes[traced] = self._copy(
                    graphs, traced, "pack", places["pack"], forward_nodes.__getitem__
                )
            else:
                backward_nodes[traced] = self._copy(graphs, traced, "unpack", places["unpack"], in_backward)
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
        return [each for each in saved if isinstance(fx_meta.value_of(each), Tensor)]

    def _copy(
        self,
        graphs: PartitionedGraphs,
        traced: fx.Node,
        side: str,
        before: fx.Node,
        source: Callable[[fx.Node], fx.Node],
    ) -> fx.Node:
        role = f"{side}_{effects.short_name(traced).strip('_')}"
        value = fx_meta.value_of(traced)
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
    """The last node that reads the memory of `node`, directly or through a view."""
    uses = [effects.base_of(node)]
    for each in uses:
        if each is uses[0] or effects.is_view(each):
            uses += (user for user in each.users if user.op != "output" and user not in uses)
    last = max(node, *(each for each in uses if not effects.is_view(each)))
    while effects.is_getitem(last.next):
        last = last.next
    return last


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device}"
