"""Makes a head's gradients independent of the loss's own, so that forward can compute them.

Backward is linear in the gradient of the loss. So it can run on a 1, and its results be scaled later.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from jointscope.fx import editing
from jointscope.internals import effects, fx_meta
from jointscope.passes.chunking.rows import RESHAPES

aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default
_LINEAR_IN_FIRST = {
    *RESHAPES,
    *("expand", "clone", "alias", "detach", "t", "permute", "slice", "select", "neg", "sum", "mean", "div"),
    *("convert_element_type", "_to_copy", "new_zeros", "slice_backward", "tanh_backward", "sigmoid_backward"),
    *("_softmax_backward_data", "_log_softmax_backward_data"),
}
# These are linear if each of the arguments named depends on the gradient, or is zero.
_LINEAR_IN_ALL = {
    "add": ("self", "other"),
    "sub": ("self", "other"),
    "where": ("self", "other"),
    "masked_fill": ("self", "value"),
    "masked_fill_": ("self", "value"),
    "scatter_add": ("self", "src"),
    "slice_scatter": ("self", "src"),
    "constant_pad_nd": ("self", "value"),
    "cat": ("tensors",),
}


def are_linear(dependents: Collection[fx.Node]) -> bool:
    """Whether these nodes, a tangent and what is made from it, are multiples of one scalar tangent."""
    tangents = list(filter(fx_meta.is_tangent, dependents))
    values = fx_meta.tensors_of(*dependents)
    return (
        [fx_meta.value_of(each).dim() for each in tangents] == [0]
        # Without a GradScaler's factor, which comes as the tangent, float16 gradients would underflow.
        and all(each.is_floating_point() and each.dtype != torch.float16 for each in values)
        and all(_is_linear(node, dependents) for node in dependents if node not in tangents)
    )


def _is_linear(node: fx.Node, dependents: Collection[fx.Node]) -> bool:
    name = effects.short_name(node)
    given = [each for each in fx_meta.leaves((node.args, node.kwargs)) if _is_in(each, dependents)]
    if not effects.is_builtin(node) or node.kwargs.get("rounding_mode"):
        return False
    if name in _LINEAR_IN_FIRST:
        return given == [node.args[0]]
    if name in _LINEAR_IN_ALL:
        terms = fx_meta.leaves([effects.named_arguments(node).get(each, 0) for each in _LINEAR_IN_ALL[name]])
        return all(_is_in(term, dependents) or _is_zero(term) for term in terms)
    return name in ("mul", "mm") and len(given) == 1


def _is_in(argument: Any, nodes: Collection[fx.Node]) -> bool:
    return isinstance(argument, fx.Node) and argument in nodes


def _is_zero(argument: Any) -> bool:
    if not isinstance(argument, fx.Node):
        return bool(argument == 0)
    base = effects.base_of(argument)
    fill = {"full": base.args[1:2], "scalar_tensor": base.args[:1]}.get(effects.short_name(base))
    return fill == (0,) or effects.short_name(base) in ("zeros", "new_zeros", "zeros_like")


def run_on_one(dependents: Collection[fx.Node], chunked: Collection[fx.Node]) -> None:
    """Afterwards, the `chunked` ones among `dependents` have their values for a tangent of 1."""
    tangent, *ops = sorted(dependents)
    like, first = fx_meta.value_of(tangent), ops[0]
    options = {"dtype": like.dtype, "device": like.device}
    for_one = {tangent: editing.insert(first, first, "unit_tangent", aten.full.default, [], 1, **options)}
    for node in ops:
        call: Any = fx.node.map_arg((node.args, node.kwargs), lambda source: for_one.get(source, source))
        if node not in chunked:  # others may read it too
            name, value = f"{node.name}_unit", fx_meta.value_of(node)
            for_one[node] = editing.insert(node, node, name, node.target, *call[0], value=value, **call[1])
            continue
        node.args, node.kwargs = call
        users = sorted(each for each in node.users if each not in chunked)
        dtype = fx_meta.value_of(node).dtype
        if len(users) == len(node.users) and effects.short_name(node) == "sum" and dtype.itemsize < 4:
            # A bias's gradient is small, so it need not be rounded twice.
            node.update_kwarg("dtype", torch.float32)
            node.meta["val"] = fx_meta.value_of(node).float()
        for user in users:
            user.replace_input_with(node, _scaled(node, tangent, dtype, user))


def _scaled(node: fx.Node, tangent: fx.Node, dtype: torch.dtype, before: fx.Node) -> fx.Node:
    """It multiplies in float32, or eager would first round the tangent to the gradient's dtype."""

    def converted(source: fx.Node, to: torch.dtype) -> fx.Node:
        is_needed = fx_meta.value_of(source).dtype != to
        return editing.insert(before, node, name, _CONVERT, source, to) if is_needed else source

    name = f"{node.name}_scaled"
    wide = converted(node, torch.promote_types(dtype, torch.float32))
    return converted(editing.insert(before, node, name, aten.mul.Tensor, wide, tangent), dtype)
