"""Expands a `chunked` op into its body, once for each chunk of rows."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.internals import chunk_ops, effects, fx_meta, transfers
from jointscope.passes.chunking import rows
from jointscope.passes.chunking.heads import Stretch, is_wide, stretch_of
from jointscope.passes.partition.graphs import PartitionedGraphs

aten = torch.ops.aten


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Rounding each partial sum to 16 bits would add an error that grows with the number of chunks."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def widens_operands(product: Tensor) -> bool:
    """Only cuBLAS multiplies 16-bit matrices into a float32 one."""
    return not product.is_cuda and product.dtype != sum_dtype(product.dtype)


def unroll(graphs: PartitionedGraphs, op: fx.Node, count: int) -> None:
    stretch = stretch_of(op)
    assert stretch
    returned: Any = stretch.body.output_node().args[0]
    readers = {returned[user.args[1]]: user for user in sorted(op.users)}
    loop = _Loop(graphs, op, stretch, list(readers), count)
    for at in range(count):
        loop.add_chunk(at)
    for result, reader in readers.items():
        # The getitem's node stays, since the saved tensors and the plan's choices refer to it.
        whole = loop.whole(result)
        reader.target, reader.args, reader.kwargs = whole.target, whole.args, whole.kwargs
        reader.meta["val"] = fx_meta.value_of(whole)
        op.graph.erase_node(whole)
    op.graph.erase_node(op)


class _Loop:
    """A chunk of a [batch, tokens, classes] tensor is [1, rows, classes], so that ops keep their `dim`."""

    def __init__(
        self, graphs: PartitionedGraphs, op: fx.Node, stretch: Stretch, results: list[fx.Node], count: int
    ) -> None:
        self._graphs = graphs
        self._op = op
        self._stretch = stretch
        self._count = count
        self._like = op  # the node whose name and source line new ones get
        self._inputs: dict[fx.Node, Any] = dict(
            zip(stretch.body.find_nodes(op="placeholder"), op.args, strict=True)
        )
        self._ops = sorted(fx_meta.with_ancestors(results, stretch.rules.__contains__))
        self._parts: dict[fx.Node, list[fx.Node]] = {result: [] for result in results}
        self._flattened: dict[fx.Node, fx.Node] = {}
        self._row_count = self._count_rows()
        self._chunk: dict[fx.Node, fx.Node] = {}
        self._start: Any = 0
        self._size: Any = 0
        # The plan counts on these copies having freed their memory, and Inductor may start the loop sooner.
        moves = op.graph.find_nodes(op="call_function", target=transfers.finish_move)
        self._earlier = [each for each in moves if each < op and fx_meta.value_of(each).is_cpu]

    def add_chunk(self, at: int) -> None:
        size = self._compute(operator.floordiv, self._row_count, self._count)
        self._start = self._compute(operator.mul, size, at) if at else 0
        self._size = (
            size if at < self._count - 1 else self._compute(operator.sub, self._row_count, self._start)
        )
        self._chunk = {}
        for node in self._ops:
            self._like = node
            self._chunk[node] = self._run(node)
            if node in self._parts:
                self._parts[node].append(self._chunk[node])
        self._earlier = [parts[-1] for parts in self._parts.values() if parts]

    def whole(self, result: fx.Node) -> fx.Node:
        self._like = result
        value, parts = fx_meta.value_of(result), self._parts[result]
        if self._stretch.rules[result].result != "sum":
            dim = self._stretch.rows.dims(result) - 1 if self._stretch.rules[result].result == "rows" else 1
            joined = self._emit(aten.cat.default, parts, dim)
            return self._emit(aten.view.default, joined, [self._as_argument(size) for size in value.shape])
        total = parts[-1]
        if effects.short_name(result) == "mean":
            (source,) = result.all_input_nodes
            columns = (dim for dim in rows.dims_of(result) if dim >= self._stretch.rows.dims(source))
            others = math.prod(fx_meta.value_of(source).shape[dim] for dim in columns)
            total = self._emit(aten.div.Tensor, total, self._compute(operator.mul, self._row_count, others))
        if fx_meta.value_of(total).dtype == value.dtype:
            return self._emit(aten.alias.default, total)
        return self._convert(total, value.dtype)

    def _run(self, node: fx.Node) -> fx.Node:
        name, value = effects.short_name(node), fx_meta.value_of(node)
        if name in rows.CONSTANTS:
            fill = self._inputs.get(node.args[1], node.args[1]) if name == "full" else 0  # type: ignore[arg-type]
            return self._emit(
                aten.full.default, self._shape(node), fill, dtype=value.dtype, device=value.device
            )
        call: Any = fx.node.map_arg((node.args, node.kwargs), lambda source: self._operand(node, source))
        args, kwargs = call
        if self._stretch.rules[node].result == "sum":
            return self._add_matmul(node, *args) if name == "mm" else self._add_sum(node, args[0])
        if name in rows.RESHAPES:
            return self._reshape(args[0], self._shape(node))
        if name in ("expand", "slice_backward"):
            args = args[0], self._shape(node), *args[2:]
        return self._emit(node.target, *args, **kwargs)

    def _add_sum(self, node: fx.Node, source: fx.Node) -> fx.Node:
        keeps_dims = effects.named_arguments(node).get("keepdim", False)
        dtype = sum_dtype(fx_meta.value_of(node).dtype)
        part = self._emit(aten.sum.dim_IntList, source, rows.dims_of(node), keeps_dims, dtype=dtype)
        return self._emit(aten.add.Tensor, self._parts[node][-1], part) if self._parts[node] else part

    def _add_matmul(self, node: fx.Node, left: fx.Node, right: fx.Node) -> fx.Node:
        value, parts = fx_meta.value_of(node), self._parts[node]
        dtype = sum_dtype(value.dtype)
        if widens_operands(value):
            left, right = self._convert(left, dtype), self._convert(right, dtype)
        layout = list(value.shape), [value.shape[1], 1]
        total = (
            parts[-1]
            if parts
            else self._emit(aten.empty_strided.default, *layout, dtype=dtype, device=value.device)
        )
        self._emit(chunk_ops.add_matmul_, total, left, right, int(bool(parts)))
        return total

    def _operand(self, node: fx.Node, source: fx.Node) -> Any:
        if source in self._chunk:
            return self._chunk[source]
        split = self._stretch.rules[node].operands.get(source)
        if split is None:
            return self._inputs[source]
        whole, dim = self._flat(source, split)
        is_head = effects.is_compute_intensive(node) and self._stretch.rules[node].result == "rows"
        if self._earlier and (is_head or is_wide(source, self._stretch.head)):
            whole = self._emit(chunk_ops.after, whole, self._earlier)
        stop = self._compute(operator.add, self._start, self._size)
        return self._emit(aten.slice.Tensor, whole, dim, self._start, stop)

    def _flat(self, source: fx.Node, split: rows.Split) -> tuple[fx.Node, int]:
        """An input with all its rows in one dimension, and which that is."""
        if split == "columns":
            return self._inputs[source], 1
        dims = self._stretch.rows.dims(source)
        if source not in self._flattened:
            shape = [*[1] * (dims - 1), -1, *fx_meta.value_of(source).shape[dims:]]
            given = self._inputs[source]
            self._flattened[source] = self._reshape(given, shape) if dims > 1 else given
        return self._flattened[source], dims - 1

    def _shape(self, node: fx.Node) -> list[Any]:
        dims = self._stretch.rows.dims(node)
        return [*[1] * (dims - 1), self._size, *fx_meta.value_of(node).shape[dims:]]

    def _reshape(self, node: fx.Node, shape: list[Any]) -> fx.Node:
        if not fx_meta.is_known_contiguous(fx_meta.value_of(node)):
            node = self._emit(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self._emit(aten.view.default, node, shape)

    def _count_rows(self) -> Any:
        if isinstance(self._stretch.rows.count, int):
            return self._stretch.rows.count
        operands = (each for node in self._ops for each in self._stretch.rules[node].operands.items())
        return self._emit(
            aten.sym_size.int, *self._flat(*next(each for each in operands if each[0] in self._inputs))
        )

    def _as_argument(self, size: Any) -> Any:
        """The body's views were given every dynamic size as an input, except one that they infer."""
        scalars = filter(effects.is_scalar, self._op.all_input_nodes)
        equal = (each for each in scalars if fx_meta.is_known(fx_meta.value_of(each) == size))
        return size if isinstance(size, int) else next(equal, -1)

    def _compute(self, op: Any, *numbers: Any) -> Any:
        return op(*numbers) if all(isinstance(each, int) for each in numbers) else self._emit(op, *numbers)

    def _convert(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return self._emit(torch.ops.prims.convert_element_type.default, node, dtype)

    def _emit(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self._graphs.emit(self._op, self._like, "chunk", op, *args, **kwargs)
