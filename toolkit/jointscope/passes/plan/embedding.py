"""Sums an embedding's gradient in a table with a row for each token, not one for each word of the vocabulary.

Inductor makes a float32 table of the weight's size when backward ends, and all other gradients exist.
"""

import operator
from typing import Any

import torch
from torch import fx

from jointscope.fx import editing
from jointscope.internals import fx_meta

aten = torch.ops.aten


def compact_gradients(joint: fx.GraphModule) -> None:
    for node in joint.graph.find_nodes(op="call_function", target=aten.index_put.default):
        arguments: Any = node.args
        zeros, indices, _, *accumulates = arguments
        is_sum = accumulates == [True] and zeros.target is aten.full.default and zeros.args[1] == 0
        if is_sum and len(indices) == 1 and indices[0] is not None and _is_worth_it(node, indices[0]):
            _compact(node, zeros, indices[0])
    joint.recompile()


def _is_worth_it(table: fx.Node, tokens: fx.Node) -> bool:
    """A table that is itself the gradient must exist whole."""
    value, index = fx_meta.tensors_of(table, tokens)
    is_temporary = all(user.op != "output" for user in table.users)
    is_sparse = value.dim() == 2 and 2 * fx_meta.numel(index) < fx_meta.size_hint(value.shape[0])
    return is_temporary and is_sparse and index.dtype in (torch.int32, torch.int64)


def _compact(table: fx.Node, zeros: fx.Node, tokens: fx.Node) -> None:
    def emit(role: str, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return editing.insert(table, table, f"{table.name}_{role}", op, *args, **kwargs)

    index = fx_meta.value_of(tokens)
    shape: Any = zeros.args[0]
    words, width = shape
    options = {"dtype": torch.int64, "device": index.device}
    # The words that occur are numbered from 1. Row 0 stays zero, for all others.
    none, one = (
        emit("rows", aten.full.default, [words], 0, **options),
        emit("rows", aten.full.default, [], 1, **options),
    )
    occurs = emit("rows", aten.index_put.default, none, [tokens], one)
    row_of_word = emit("rows", aten.mul.Tensor, emit("rows", aten.cumsum.default, occurs, 0), occurs)
    row_of_token = emit("rows", aten.index.Tensor, row_of_word, [tokens])
    height = index.numel() + 1
    if not isinstance(height, int):
        height = emit("size", operator.add, emit("size", aten.sym_numel.default, tokens), 1)
    sums = emit("sums", aten.full.default, [height, width], 0, **zeros.kwargs)
    sums = emit("sums", aten.index_put.default, sums, [row_of_token], table.args[2], True)
    # Inductor fuses this lookup into the op that reads the table.
    table.replace_all_uses_with(emit("expanded", aten.index.Tensor, sums, [row_of_word]))
    table.graph.erase_node(table)
