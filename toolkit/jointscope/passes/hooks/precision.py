"""Finds the saved tensors that must not be compressed lossily, because the gradient would be ruined."""

import itertools
import math
from collections.abc import Iterable

from torch import fx

from jointscope.internals import effects, fx_meta

_SEARCH_LIMIT = 16  # ops. Without a limit, the search would follow residual adds back to the first layer
_SHIFTS = {"add", "sub", "where", "masked_fill", "convert_element_type", "_to_copy", "clone"}
_AMPLIFYING_OPS = {
    *("_softmax", "_safe_softmax", "logsumexp", "eq"),
    *("log", "reciprocal", "rsqrt", "binary_cross_entropy_backward"),
}


def must_be_exact(base: fx.Node, in_backward: Iterable[fx.Node | None]) -> bool:
    return (
        _is_statistic(base)
        or _may_be_masked(base)
        or any(map(_feeds_amplifying_op, filter(None, in_backward)))
    )


def elements(node: fx.Node) -> int:
    return max(map(fx_meta.numel, fx_meta.tensors_of(node)), default=0)


def _is_statistic(node: fx.Node) -> bool:
    """Whether it is a mean, a variance or attention's log-sum-exp, or a pointwise function of one."""
    while node.op == "call_function":
        producer = effects.producer_of(node)
        largest = max(producer.all_input_nodes, key=elements, default=None)
        if largest is None:
            return False
        if elements(largest) != elements(node):
            is_extra_output = producer is not node and bool(node.args[1]) and not effects.is_view(node)
            return elements(largest) > elements(node) and (is_extra_output or effects.is_reduction(producer))
        if effects.is_compute_intensive(producer):
            return False
        node = largest
    return False


def _may_be_masked(node: fx.Node) -> bool:
    """Whether it may contain -inf, as masked attention scores do."""
    reached = [node]
    for each in itertools.islice(reached, _SEARCH_LIMIT):
        if any(isinstance(argument, float) and math.isinf(argument) for argument in each.args):
            return True
        if effects.short_name(each) in _SHIFTS or effects.is_view(each):
            reached += (source for source in each.all_input_nodes if source not in reached)
    return False


def _feeds_amplifying_op(placeholder: fx.Node) -> bool:
    """Whether it, or a shift, a multiple or a power of it, goes into an op that magnifies an error."""
    reached = [placeholder]
    for node in reached:
        for user in node.users:
            if _amplifies_error(user, node):
                return True
            propagates_error = effects.short_name(user) in (*_SHIFTS, "neg", "abs", "pow") or _scales(
                user, node
            )
            if (propagates_error or effects.is_view(user)) and user not in reached:
                reached.append(user)
    return False


def _amplifies_error(user: fx.Node, node: fx.Node) -> bool:
    """exp turns absolute error into relative error, a divisor may round to zero, and eq loses its ties."""
    name = effects.short_name(user)
    given = effects.named_arguments(user)
    if name == "exp":
        return effects.short_name(node) != "neg"  # as in a sigmoid, which is bounded
    if name == "div":
        return user.args[1] is node
    if name == "pow":
        return isinstance(given.get("exponent"), int | float) and given["exponent"] < 0
    return (
        name in _AMPLIFYING_OPS
        or "log_softmax" in name
        or node in (given.get("attn_bias"), given.get("attn_mask"))
    )


def _scales(user: fx.Node, node: fx.Node) -> bool:
    """Whether `user` multiplies or divides `node` by a scalar or a smaller tensor, such as a temperature."""
    others = [each for each in user.args if isinstance(each, fx.Node)]
    if effects.short_name(user) not in ("mul", "div") or node not in others:
        return False
    others.remove(node)
    return all(elements(each) < elements(node) for each in others)
