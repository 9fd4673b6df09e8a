"""For a plan, takes a large output that is returned beside its loss, such as the logits, out of backward.

Autograd would hand backward a tensor of zeros for it. So the graph returns it detached, along with the small
tensors that it is made from. If a gradient does come, `_Reattach` repeats the few ops between them.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.fx.sources import line_of
from jointscope.internals import autograd, effects, fx_meta
from jointscope.model.plan import PeakError
from jointscope.model.text import byte_size

Graph = Callable[..., Sequence[Any]]

_SMALLER = 4  # what an output is made from must be this many times smaller, or be an input
# Dynamo's names of the ops that can be repeated: they draw no random numbers, and change nothing.
_REPEATABLE = {
    *("linear", "matmul", "mm", "addmm", "einsum", "add", "sub", "mul", "truediv", "div", "tanh"),
    *("float", "to", "type_as", "contiguous", "view", "reshape", "flatten", "log_softmax", "softmax"),
    *("t", "transpose", "permute", "getattr", "getitem", "size", "Size"),
}
_MODE_SWITCHES = ("_enter_autocast", "_exit_autocast", "_set_grad_enabled")


@dataclass(frozen=True)
class _Tail:
    """The ops that make an output. Its arguments are at these positions of the graph's inputs and outputs."""

    module: fx.GraphModule
    arguments: list[int]
    line: str


class SideOutputs:
    """Edits `module`. With `detaches` off, it only finds the large outputs that need no gradient."""

    def __init__(self, module: fx.GraphModule, least_bytes: int, detaches: bool) -> None:
        self._graph = graph = module.graph
        returned: Any = graph.output_node().args[0]
        self._outputs = list(returned) if isinstance(returned, tuple | list) else []
        self._count = len(self._outputs)
        self._tails: dict[int, _Tail] = {}
        self._lines: dict[int, str] = {}
        values = {
            at: fx_meta.value_of(node) for at, node in enumerate(self._outputs) if isinstance(node, fx.Node)
        }
        tensors = {at: value for at, value in values.items() if isinstance(value, Tensor)}
        self._losses = [at for at, each in tensors.items() if each.requires_grad and each.dim() == 0]
        in_losses = set(fx_meta.with_ancestors([self._outputs[at] for at in self._losses], bool))
        for at, value in tensors.items():
            node = self._outputs[at]
            if self._losses and fx_meta.tensor_bytes(value) >= least_bytes and value.dim():
                if value.requires_grad and detaches and node in in_losses:
                    self._detach(at)
                if at in self._tails or not value.requires_grad:
                    self._lines[at] = line_of(node)
        if self._tails:
            graph.output_node().args = (tuple(self._outputs),)
            module.recompile()

    @property
    def positions(self) -> list[int]:
        return list(self._lines)

    def _detach(self, at: int) -> None:
        output = self._outputs[at]
        size = fx_meta.numel(fx_meta.value_of(output))
        ops = sorted(fx_meta.with_ancestors([output], lambda node: not _is_source(node, size)))
        sources = list(dict.fromkeys(each for op in ops for each in op.all_input_nodes if each not in ops))
        written = {
            each
            for node in self._graph.nodes
            for source in effects.mutated_inputs(node)
            for each in fx_meta.storages(source)
        }
        if (
            self._outputs.count(output) > 1
            or any(op.op == "placeholder" or effects.short_name(op) not in _REPEATABLE for op in ops)
            or any(
                autograd.wrapped_tensors(each) is not None or fx_meta.storage_of(each) in written
                for each in fx_meta.tensors_of(*ops, *sources)
            )
        ):
            return
        tail = fx.Graph()
        copies = {source: tail.placeholder(source.name) for source in sources}
        for node in self._graph.nodes:
            if node in ops or fx_meta.op_name(node) in _MODE_SWITCHES:
                copies[node] = tail.node_copy(node, copies.__getitem__)
        tail.output(copies[output])
        inputs = self._graph.find_nodes(op="placeholder")
        self._outputs += [source for source in sources if source not in (*inputs, *self._outputs)]
        arguments = [[*inputs, *self._outputs].index(source) for source in sources]
        self._tails[at] = _Tail(fx.GraphModule({}, tail), arguments, line_of(output))
        with self._graph.inserting_before(self._graph.output_node()):
            self._outputs[at] = self._graph.call_method("detach", (output,))
        self._outputs[at].meta = output.meta | {"example_value": fx_meta.value_of(output).detach()}

    def wrap(self, graph: Graph, on_gradient: Callable[[], None], must_drop_under: int | None) -> Graph:
        """With `must_drop_under`, a limit, backward raises unless the caller has freed these outputs."""
        if not self._tails and not must_drop_under:
            return graph

        def call(*args: Any) -> Sequence[Any]:
            results = list(graph(*args))
            available = [*args, *results]
            for at, tail in self._tails.items():
                given = [available[each] for each in tail.arguments]
                results[at] = _Reattach.apply(tail, on_gradient, [results[at]], *given)  # type: ignore[no-untyped-call]
            if must_drop_under:
                watched = [
                    (fx_meta.storage_of(results[at]), results[at].nbytes, line)
                    for at, line in self._lines.items()
                ]
                results[self._losses[0]].grad_fn.register_prehook(
                    functools.partial(_check_dropped, watched, must_drop_under)
                )
            return tuple(results[: self._count])

        return call


class _Reattach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tail: _Tail, on_gradient: Callable[[], None], boxed: list[Tensor], *given: Any
    ) -> Tensor:
        """The output comes in a list, or autograd would return a view of it that cannot be written to."""
        output = boxed.pop()
        device = output.device.type
        ctx.tail, ctx.on_gradient = tail, on_gradient
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.scalars = [None if isinstance(each, Tensor) else each for each in given]
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in given))
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        needed = ctx.needs_input_grad[3:]
        if gradient is None:
            return (None,) * (3 + len(needed))
        ctx.on_gradient()
        warnings.warn(
            f"The output{ctx.tail.line} got a gradient, which the memory plan had left out. The gradients "
            "are right, but this step may go over the limit. The next call plans again.",
            stacklevel=1,
        )
        given = [
            scalar if tensor is None else tensor.detach().requires_grad_(is_needed)
            for tensor, scalar, is_needed in zip(ctx.saved_tensors, ctx.scalars, needed, strict=True)
        ]
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            output = ctx.tail.module(*given)
        wanted = [each for each, is_needed in zip(given, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(output, wanted, gradient, allow_unused=True))
        return None, None, None, *(next(found) if is_needed else None for is_needed in needed)


def _is_source(node: fx.Node, output_size: int) -> bool:
    """A graph can return tensors and numbers, but not tuples such as a shape."""
    value = fx_meta.value_of(node)
    is_small = isinstance(value, Tensor) and _SMALLER * fx_meta.numel(value) <= output_size
    return node.op == "placeholder" or is_small or effects.is_scalar(node)


def _check_dropped(watched: list[tuple[Any, int, str]], limit: int, gradients: Any) -> None:
    if held := [(nbytes, line) for storage, nbytes, line in watched if not storage.expired()]:
        total = sum(nbytes for nbytes, _ in held)
        raise PeakError(
            f"This step fits under {byte_size(limit)} only if the output{held[0][1]} is freed before "
            f"backward, and it is still in use. Keep only the loss, as in `loss = model(...).loss`, or raise "
            f"peak= by {byte_size(total)}.",
            limit + total,
        )
