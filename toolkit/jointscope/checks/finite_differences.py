"""Tests a Function's gradients against finite differences along random directions (docs/functions.md)."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from jointscope.checks.numerics import TOLERANCES, coarsest, distance, norm
from jointscope.checks.sample import Call, Sample, upcast
from jointscope.checks.tracer import Tracer
from jointscope.model.faults import WrongGradient
from jointscope.record.step import noise_like

_DIRECTIONS = 6
# Relative to each element. The first suits most functions, and the rest are tried only if it does not.
_STEPS = tuple(2.0**-power for power in (8, 4, 6, 2, 10, 12, 14, 16))
_SIGNIFICANT = 5  # times the uncertainty
_WORST_RESOLUTION = 0.05


@dataclass(frozen=True)
class _Estimate:
    """One step size. Each number is a root mean square over the directions."""

    error: float
    scale: float
    numeric: float
    uncertainty: float
    ratio: float | None


def check_differences(sample: Sample) -> Iterator[WrongGradient | str]:
    """Yields faults, and sentences on what could not be checked."""
    tracer = Tracer(sample.backward_name)
    native = sample.forward(tracer=tracer)
    if not native.outputs:
        return
    inputs = (sample.args[at] for at in sample.differentiable)
    if any(each.is_complex() for each in (*native.outputs, *inputs)):
        yield f"{sample.name} has complex tensors, so it was not compared with finite differences."
        return
    outputs = [output.detach().clone() for output in native.outputs]
    has_nans = {
        at: each.isnan().any() for at, each in sample.backward(native, native.cotangents(0), tracer).items()
    }
    del native  # it holds a copy of each argument
    precision = coarsest([*tracer.dtypes, *(output.dtype for output in outputs)])
    if not _is_close(outputs, sample.forward(), TOLERANCES[precision]):
        yield f"{sample.name}'s gradient was not checked: forward varies, even when it is reseeded."
        return
    in_float32 = False
    if precision in (torch.float16, torch.bfloat16):
        with suppress(Exception):  # a kernel may insist on its dtype
            in_float32 = _is_close(outputs, sample.forward(in_float32=True), TOLERANCES[precision])

    probe = _Probe(sample, in_float32, TOLERANCES[precision])
    is_finite = all(each.isfinite().all() for each in (*outputs, *(sample.args[at] for at in has_nans)))
    for position, has_nan in has_nans.items():
        if is_finite and has_nan:
            yield WrongGradient(sample.name, sample.argument_name(position), math.nan, sample.return_line)
            continue
        verdict = probe.judge(position)
        if verdict and in_float32:
            verdict = _recheck_in_float32(sample, position, verdict, probe.tolerance)
        if isinstance(verdict, WrongGradient):
            ignored = _ignored_outputs(sample)
            if ignored and _Probe(sample, in_float32, probe.tolerance, ignored).judge(position) is None:
                verdict = replace(verdict, ignored_outputs=ignored)
        if verdict:
            yield verdict


def _recheck_in_float32(
    sample: Sample, position: int, first: WrongGradient | str, tolerance: float
) -> WrongGradient | str | None:
    """In half precision, cancellation can ruin a correct formula, and many inputs sit exactly on a kink."""
    second = _Probe(sample.in_float32(), False, tolerance).judge(position)
    if second is None and isinstance(first, WrongGradient):
        return (
            f"{sample.name}'s gradient for {first.argument} is right in float32, but off by "
            f"{first.error:.0%} in its own dtype. That may be rounding or a fault."
        )
    return second


def _ignored_outputs(sample: Sample) -> tuple[int, ...]:
    """The differentiable outputs whose incoming gradient backward does nothing with, if it uses any."""
    count = len(sample.forward().outputs)
    ignored = []
    for output in range(count):
        call = sample.forward()
        alone = [each * (at == output) for at, each in enumerate(call.cotangents(0))]
        if not any(each.any() for each in sample.backward(call, alone).values()):
            ignored.append(output)
    return tuple(ignored) if len(ignored) < count else ()


class _Probe:
    def __init__(
        self, sample: Sample, float32_forward: bool, tolerance: float, unused: tuple[int, ...] = ()
    ) -> None:
        self.tolerance = tolerance
        self._sample = sample
        self._float32_forward = float32_forward
        tracer = Tracer(sample.backward_name)
        self._base = self._outputs(sample.forward(float32_forward, tracer=tracer))
        self._epsilon = torch.finfo(coarsest([*tracer.dtypes, torch.float32])).eps
        if not float32_forward:
            dtypes = (each.dtype for each in sample.forward().outputs)
            self._epsilon = max(self._epsilon, *(torch.finfo(dtype).eps for dtype in dtypes))
        self._cotangents: list[list[Tensor]] = []
        call = sample.forward()
        for direction in range(_DIRECTIONS):
            pairs = enumerate(zip(call.cotangents(direction), self._base, strict=True))
            self._cotangents.append(
                [each * base.isfinite() * (at not in unused) for at, (each, base) in pairs]
            )

    def judge(self, position: int) -> WrongGradient | str | None:
        """A fault, a sentence on why the gradient could not be confirmed, or None if it is right."""
        sample = self._sample
        name = self._sample.argument_name(position)
        estimates = []
        for step in _STEPS:
            if not (estimate := self._estimate(position, step)):
                continue
            agrees = estimate.error <= self.tolerance * estimate.scale
            if not (agrees and (estimate.scale or step == _STEPS[1])):
                estimates.append(estimate)
            # Over a long step, a fine staircase looks like a slope.
            elif step <= _STEPS[0] or not self._passes_gradient_where_flat(position, _STEPS[0]):
                return None
        resolved = [each for each in estimates if each.numeric > _SIGNIFICANT * each.uncertainty]
        best = min(resolved, key=lambda each: each.uncertainty / each.numeric, default=None)
        if best and best.error > _SIGNIFICANT * best.uncertainty + self.tolerance * best.scale:
            return WrongGradient(sample.name, name, best.error / best.numeric, sample.return_line, best.ratio)
        if best and _SIGNIFICANT * best.uncertainty <= _WORST_RESOLUTION * best.scale:
            return None
        if any(self._passes_gradient_where_flat(position, step) for step in _STEPS[::-2]):
            return WrongGradient(sample.name, name, 1.0, sample.return_line, locally_constant=True)
        if best:
            bound = _SIGNIFICANT * best.uncertainty / best.scale + self.tolerance
            return f"{sample.name}'s gradient for {name} could be confirmed only to within {bound:.0%}."
        return (
            f"{sample.name}'s gradient for {name} was not checked: its forward is too flat, rough or coarse "
            "there for finite differences."
        )

    def _estimate(self, position: int, step: float) -> _Estimate | None:
        """None if the step leaves the function's domain."""
        analytic = []
        numeric = []
        sizes = []
        uncertainties = []
        for direction, cotangents in enumerate(self._cotangents):
            delta, above, below = self._perturb(position, step, direction)
            change = self._change(position, cotangents, delta)
            analytic.append(float(change.sum(dtype=torch.float64)))
            sizes.append(norm(change))
            central = [(up - down) / 2 for up, down in zip(above, below, strict=True)]
            numeric.append(self._project(cotangents, central))
            # The second difference is zero for a line, and shows curvature, kinks, jumps and noise.
            curvature = [
                (up + down) / 2 - base for up, down, base in zip(above, below, self._base, strict=True)
            ]
            moved = [
                base if (up != base).any() else 0 * base for up, base in zip(above, self._base, strict=True)
            ]
            rounding = self._rounding(cotangents, moved) or self._rounding(cotangents, self._base)
            uncertainties.append(math.hypot(self._project(cotangents, curvature), rounding))
        if not all(map(math.isfinite, numeric)):
            return None
        error = _rms([a - b for a, b in zip(analytic, numeric, strict=True)])
        return _Estimate(
            error=error if math.isfinite(error) else math.inf,
            scale=max(_rms(sizes), _rms(numeric)),
            numeric=_rms(numeric),
            uncertainty=_rms(uncertainties),
            ratio=_ratio(analytic, numeric),
        )

    def _passes_gradient_where_flat(self, position: int, step: float) -> bool:
        """Whether most of the gradient comes from outputs that did not move, and should visibly have."""
        delta, above, below = self._perturb(position, step, 0)
        flat = [
            cotangent * ((up == base) & (down == base))
            for cotangent, up, down, base in zip(self._cotangents[0], above, below, self._base, strict=True)
        ]
        analytic = norm(self._change(position, flat, delta))
        whole = norm(self._change(position, self._cotangents[0], delta))
        return analytic > max(whole / 2, 2 * _SIGNIFICANT * self._rounding(flat, self._base))

    def _change(self, position: int, cotangents: Sequence[Tensor], delta: Tensor) -> Tensor:
        """Each element's share in the predicted change. Gradients are not cached: a weight's is large."""
        gradient = self._sample.backward(self._sample.forward(), cotangents)[position]
        return gradient.to(delta.dtype).mul_(delta).masked_fill_(delta == 0, 0)

    def _perturb(
        self, position: int, step: float, direction: int
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The perturbation after rounding to the input's dtype, and the outputs at plus and at minus it."""
        centre = self._sample.args[position]
        centre = upcast(centre) if self._float32_forward else centre
        # In proportion to each element, so that none crosses zero, where domains end and kinks are.
        dtype = torch.promote_types(centre.dtype, torch.float32)
        move = noise_like(centre, 1000 + direction, dtype).clamp_(-2, 2).mul_(step)
        move *= centre.nan_to_num(0, 0, 0) if norm(centre) else 1.0
        ends = [centre.clone().add_(move, alpha=sign) for sign in (1, -1)]
        above, below = (
            self._outputs(self._sample.forward(self._float32_forward, {position: end})) for end in ends
        )
        return move.copy_(ends[0]).sub_(ends[1]).div_(2).nan_to_num_(0, 0, 0), above, below

    def _outputs(self, call: Call) -> list[Tensor]:
        return [output.detach().to(torch.float64, copy=True) for output in call.outputs]

    def _project(self, cotangents: Sequence[Tensor], changes: Sequence[Tensor]) -> float:
        pairs = zip(cotangents, changes, strict=True)
        return sum(float(torch.where(each != 0, each.double() * change, 0).sum()) for each, change in pairs)

    def _rounding(self, cotangents: Sequence[Tensor], outputs: Sequence[Tensor]) -> float:
        pairs = zip(cotangents, outputs, strict=True)
        return self._epsilon / 2 * math.hypot(*(norm(each.double() * output) for each, output in pairs))


def _is_close(expected: list[Tensor], call: Call, tolerance: float) -> bool:
    pairs = zip(expected, call.outputs, strict=True)
    return all(distance(wanted, got) <= tolerance * norm(wanted) for wanted, got in pairs)


def _rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))


def _ratio(analytic: list[float], numeric: list[float]) -> float | None:
    """The factor between the two, if one factor explains every direction."""
    pairs = list(zip(analytic, numeric, strict=True))
    factor = sum(a * b for a, b in pairs) / (sum(b * b for b in numeric) or 1.0)
    is_exact = _rms([a - factor * b for a, b in pairs]) <= 0.02 * _rms(analytic)
    return float(f"{factor:.3g}") if is_exact and math.isfinite(factor) and abs(factor - 1) > 0.03 else None
