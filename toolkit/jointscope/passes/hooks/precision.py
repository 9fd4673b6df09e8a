"""Decides which saved tensors a lossy hook may compress: those whose rounding backward is known to tolerate.

Pointwise ops and reductions are tried out on random numbers, with and without the hook. Any other op that
reads the tensor must be on a list of those that pass an error on without magnifying it.

A probe is the small random tensor that stands for a node's value. It holds several trials, at different
scales, and each trial has its own error.
"""

import contextlib
import heapq
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.fx.sources import line_of
from jointscope.internals import effects, fx_meta, saved_hooks
from jointscope.internals.saved_hooks import Pair
from jointscope.passes.hooks import probes
from jointscope.passes.partition.graphs import PartitionedGraphs

# Limits on the ops that are tried for one tensor, since residual connections lead through the whole model.
_MAX_GRADIENT_OPS = 48  # downstream of it
_MAX_DEPTH = 24  # upstream, to compute a probe
_LINEAR_OPS = {
    *("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "_grouped_mm"),
    *("convolution", "convolution_backward", "sum", "mean"),
    *("cat", "stack", "constant_pad_nd", "repeat", "roll", "index", "index_select", "gather"),
}
# By a part of the op's name, the arguments that it tolerates. A mean, a log-sum-exp or a mask is not one.
_TOLERATED_ARGUMENTS = {
    "_norm": ("input",),
    "_attention": ("query", "key", "value", "out"),
    "_pool": ("self",),
}
# For each lossy pack hook, the relative error that it may cause in a gradient.
_allowed_errors: dict[Any, float] = {}


def lossy(pair: Pair, allowed_error: float) -> Pair:
    """Marks `pair`, a (pack, unpack), as one that `Tolerance` must approve for each tensor."""
    _allowed_errors[pair[0]] = allowed_error
    return pair


class Tolerance:
    """Judges the saved tensors of `graphs`. Ask it about all of them before any hook is inlined."""

    def __init__(self, graphs: PartitionedGraphs) -> None:
        self._placeholders = graphs.saved_to_placeholder
        self._origins = {placeholder: node for node, placeholder in self._placeholders.items()}
        self._gradients: set[fx.Node] = set()  # the nodes that are linear in an incoming gradient
        for node in graphs.backward.graph.nodes:
            reads_gradient = self._gradients.intersection(effects.read_inputs(node))
            if fx_meta.is_tangent(node) or (reads_gradient and not _is_nonlinear(node)):
                self._gradients.add(node)

    def allowed(self, pairs: Sequence[Pair], views: Sequence[fx.Node]) -> list[Pair]:
        """Leaves out the pairs that would harm the saved `views` of one storage, and marks those with why."""
        kept = []
        for pair in pairs:
            if pair[0] in _allowed_errors and (objection := self._objection(pair, views)):
                saved_hooks.mark_spared(views, objection)
            else:
                kept.append(pair)
        return kept

    def _objection(self, pair: Pair, views: Sequence[fx.Node]) -> str | None:
        is_float = {fx_meta.value_of(view).is_floating_point() for view in views}
        if is_float != {True}:  # a hook leaves other dtypes as they are
            return "backward also reads its memory as another dtype" if True in is_float else None
        saved = [self._placeholders[view] for view in views]
        try:
            with saved_hooks.real_tensors():
                return _Rounding(pair, _ExactProbes(self._origins, self._gradients)).objection(saved)
        except Exception:  # what cannot be judged is spared, and must not fail the compile
            return "the ops that read it could not be tried out"


class _Rounding:
    """Follows the error that `pair` puts into one storage through backward."""

    def __init__(self, pair: Pair, exact: "_ExactProbes") -> None:
        self._pair = pair
        self._exact = exact
        self._rounded: dict[fx.Node, Any] = {}  # the probes of the nodes that the error has reached
        # A sum of gradients can be zero in theory, as a bias's is before a norm. Only its terms are judged.
        self._sums: set[fx.Node] = set()

    def objection(self, saved: list[fx.Node]) -> str | None:
        for node in saved:
            if (probe := self._exact.of(node)).shape[-1:] in ((), (1,)):
                return "it is a statistic, such as a mean, on which many elements depend"
            if probe.isneginf().any():
                return "it may hold -inf, as masked attention scores do"
            self._rounded[node] = _round_trip(self._pair, probe)
        readers = sorted({user for node in saved for user in node.users})  # a heap, in graph order
        while readers:
            node = heapq.heappop(readers)
            sources = [each for each in effects.read_inputs(node) if each in self._rounded]
            if sources and node not in self._rounded and not effects.short_name(node).startswith("sym_"):
                if objection := self._follow(node, sources):
                    return objection
                for user in node.users if node in self._rounded else ():
                    heapq.heappush(readers, user)
        return None

    def _follow(self, node: fx.Node, sources: list[fx.Node]) -> str | None:
        """Takes the error from `sources` to `node`, unless it ends there or there is an objection."""
        exact, gradients = self._exact, self._exact.gradients
        is_past_limit = node in gradients and len(gradients.intersection(self._rounded)) > _MAX_GRADIENT_OPS
        runs = exact.has_run(node) and not is_past_limit
        is_sum = (
            node in gradients and effects.is_reduction(node) and "softmax" not in effects.short_name(node)
        )
        # Backward is linear in the gradients, so an op passes on the error of one as it is. A scan does
        # not: its results differ widely in size, and cumprod's backward goes on to divide the small ones.
        passed_on = () if effects.short_name(node).startswith("cum") else gradients
        if not runs and not all(each in passed_on or _tolerates(node, each) for each in sources):
            return f"backward reads it in {_described(node)}, which is not known to tolerate rounding"
        if is_sum or not runs:
            errors = torch.stack([self._errors(each, node) for each in sources])
            if errors.isnan().all(1).any():
                return f"what it gives to {_described(node)} could not be tried out"
            worst = errors.nan_to_num(0, torch.inf).amax(0)
            if worst.max() > (allowed := _allowed_errors[self._pair[0]]):
                tensors = (each for each, probe in self._rounded.items() if isinstance(probe, Tensor))
                first = next((each for each in tensors if (self._errors(each, each) > allowed).any()), node)
                return f"{_described(first)} can magnify its rounding error to over {allowed:.0%}"
        if runs:
            self._rounded[node] = probes.run(node, lambda each: self._rounded.get(each, exact.of(each)))
            if is_sum or self._sums.issuperset(sources):
                self._sums.add(node)
        elif node not in gradients and node.op != "output":
            self._rounded[node] = probes.with_error(exact.of(node), worst, node.name)
        return None

    def _errors(self, node: fx.Node, reader: fx.Node) -> Tensor:
        exact = self._exact.of(node)
        if node in self._sums:
            return torch.zeros(len(exact), device="cpu")
        subtracts_mean = re.search("(layer|batch|group)_norm", effects.short_name(reader))
        mean = exact.float().mean(-1, keepdim=True) if subtracts_mean else 0
        return probes.relative_errors(self._rounded[node].float() - mean, exact.float() - mean)


class _ExactProbes:
    """The probe of each node of either graph, without any rounding."""

    def __init__(self, origins: dict[fx.Node, fx.Node], gradients: set[fx.Node]) -> None:
        self._origins = origins
        self.gradients = gradients
        self._probes: dict[fx.Node, Any] = {}
        self._random: set[fx.Node] = set()

    def of(self, node: fx.Node, depth: int = _MAX_DEPTH) -> Any:
        node = self._origins.get(node, node)
        if node not in self._probes and depth and probes.can_run(node):
            # An op may refuse the probe's shape, and then counts as unknown.
            with contextlib.suppress(RuntimeError, TypeError, IndexError, ValueError):
                self._probes[node] = probes.run(node, lambda source: self.of(source, depth - 1))
        if node not in self._probes:
            self._probes[node] = probes.random(node, node in self.gradients)
            self._random.add(node)
        return self._probes[node]

    def has_run(self, node: fx.Node) -> bool:
        self.of(node)
        return node not in self._random


def _is_nonlinear(node: fx.Node) -> bool:
    """Whether it is a function such as log, which logcumsumexp's backward takes of the gradient."""
    is_unary = effects.is_pointwise(node) and len(node.all_input_nodes) == 1
    return is_unary and effects.short_name(node) not in ("mul", "div", "neg", "add", "sub", *probes.COPIES)


def _round_trip(pair: Pair, probe: Tensor) -> Tensor:
    pack, unpack = pair
    padded = probe.nan_to_num(0, 0, 0)
    # A scaled format keeps the largest element of a row exact, which would hide what exp does to it.
    padded[..., 0] = 1.1 * padded.abs().amax(-1)
    rounded: Tensor = unpack(pack(padded))
    rounded[..., 0] = probe[..., 0]
    return rounded.where(probe.isfinite(), probe)


def _tolerates(node: fx.Node, source: fx.Node) -> bool:
    if node.op == "output":
        return True
    name = effects.short_name(node)
    if effects.is_getitem(node) or (name in _LINEAR_OPS and effects.is_builtin(node)):
        return True
    tolerated = next((names for part, names in _TOLERATED_ARGUMENTS.items() if part in name), ())
    given_as = [key for key, value in effects.named_arguments(node).items() if value is source]
    return effects.is_builtin(node) and bool(given_as) and set(given_as) <= set(tolerated)


def _described(node: fx.Node) -> str:
    return f"{effects.short_name(node)}{line_of(node)}"
