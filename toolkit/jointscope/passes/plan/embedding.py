"""Sums an embedding's gradient in a table with a row for each token, not one for each word of the vocabulary.

Inductor makes a float32 table of the weight's size when backward ends, and all other gradients exist.
"""

import operator
from typing import Any

import torch
from torch import fx

from jointscope.fx import editing
from jointscope.internals import effects, fx_meta

aten = torch.ops.aten
_MASKED = "_unsafe_masked_index_put_accumulate"  # what torch 2.16 has in the place of index_put


def compact_gradients(joint: fx.GraphModule) -> None:
    for node in list(joint.graph.nodes):
        if node.target is aten.index_put.default or effects.short_name(node) == _MASKED:
            given = effects.named_arguments(node)
            zeros, (tokens, *others) = given["self"], given["indices"]
            is_sum = given.get("accumulate") or "mask" in given
            from_zero = zeros.target is aten.full.default and zeros.args[1] == 0
            if is_sum and from_zero and tokens and not others and _is_worth_it(node, tokens):
                _compact(node, zeros, tokens)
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
    if effects.short_name(table) == _MASKED:  # its mask may hide tokens that are out of range
        tokens = emit("rows", aten.remainder.Scalar, tokens, words)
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
    rest = ([row_of_token] if isinstance(each, list) else each for each in table.args[1:])
    sums = emit("sums", table.target, sums, *rest, **table.kwargs)
    # Inductor fuses this lookup into the op that reads the table.
    table.replace_all_uses_with(emit("expanded", aten.index.Tensor, sums, [row_of_word]))
    table.graph.erase_node(table)
