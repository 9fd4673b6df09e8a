"""Finds the saved tensors that lossy compression would ruin a gradient for."""

import itertools
import math
from collections.abc import Iterable

from torch import fx

from jointscope.internals import effects, fx_meta

_NEARBY = 16  # ops; a residual stream is a chain of sums back to the first layer
_SHIFTS = {"add", "sub", "where", "masked_fill", "convert_element_type", "_to_copy", "clone"}
_SHARP = {
    *("_softmax", "_safe_softmax", "logsumexp", "eq"),
    *("log", "reciprocal", "rsqrt", "binary_cross_entropy_backward"),
}


def must_be_exact(base: fx.Node, in_backward: Iterable[fx.Node | None]) -> bool:
    return (
        _is_statistic(base) or _may_be_masked(base) or any(map(_is_read_sharply, filter(None, in_backward)))
    )


def elements(node: fx.Node) -> int:
    tensors = fx_meta.tensors_of(node)
    return max((math.prod(map(fx_meta.size_hint, tensor.shape)) for tensor in tensors), default=0)


def _is_statistic(node: fx.Node) -> bool:
    """A mean, a variance or attention's log-sum-exp, or what is made from one element by element."""
    while node.op == "call_function":
        maker = effects.producer_of(node)
        largest = max(maker.all_input_nodes, key=elements, default=None)
        if largest is None:
            return False
        if elements(largest) != elements(node):
            is_by_product = maker is not node and bool(node.args[1]) and not effects.is_view(node)
            return elements(largest) > elements(node) and (is_by_product or effects.is_reduction(maker))
        if effects.is_compute_intensive(maker):
            return False
        node = largest
    return False


def _may_be_masked(node: fx.Node) -> bool:
    """Whether minus infinity is written into it, or into what it is a shifted copy of."""
    reached = [node]
    for each in itertools.islice(reached, _NEARBY):
        if any(isinstance(argument, float) and math.isinf(argument) for argument in each.args):
            return True
        if effects.short_name(each) in _SHIFTS or effects.is_view(each):
            reached += (source for source in each.all_input_nodes if source not in reached)
    return False


def _is_read_sharply(placeholder: fx.Node) -> bool:
    """Whether it, or a shift, a multiple or a power of it, goes into an op that magnifies an error."""
    reached = [placeholder]
    for node in reached:
        for user in node.users:
            if _magnifies(user, node):
                return True
            passes_it_on = effects.short_name(user) in (*_SHIFTS, "neg", "abs", "pow") or _scales(user, node)
            if (passes_it_on or effects.is_view(user)) and user not in reached:
                reached.append(user)
    return False


def _magnifies(user: fx.Node, node: fx.Node) -> bool:
    """An error in a logit or a mask multiplies a probability, a divisor may round to zero, and ties break."""
    name, given = effects.short_name(user), effects.named_arguments(user)
    if name == "exp":
        return effects.short_name(node) != "neg"  # as in a sigmoid, which is bounded
    if name == "div":
        return user.args[1] is node
    if name == "pow":
        return isinstance(given.get("exponent"), int | float) and given["exponent"] < 0
    return name in _SHARP or "log_softmax" in name or node in (given.get("attn_bias"), given.get("attn_mask"))


def _scales(user: fx.Node, node: fx.Node) -> bool:
    """By a number or a smaller tensor, as a temperature does."""
    others = [each for each in user.args if isinstance(each, fx.Node)]
    if effects.short_name(user) not in ("mul", "div") or node not in others:
        return False
    others.remove(node)
    return all(elements(each) < elements(node) for each in others)
