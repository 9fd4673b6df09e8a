"""Compares a step's outputs, gradients and state under one torch.compile backend with eager's."""

import math
import statistics
from collections.abc import Callable, Container
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from jointscope.checks.changes import Changes, changes_of, gap
from jointscope.checks.numerics import TOLERANCES, Sketch, norm, seed_everything
from jointscope.fx.objects import tensors_in
from jointscope.internals.patches import calls, isolation
from jointscope.measure import memory
from jointscope.record.step import Step, noise_like

Backend = str | Callable[..., Any]
# ("output", its position) or ("gradient", the id of its tensor)
Key = tuple[str, int]
Results = dict[Key, Sketch]
# In place of a backend: only what the user has compiled is compiled, with their own settings.
AS_GIVEN = "as compiled"

_NOISE_FACTOR = 4
_FEW_ELEMENTS = 16


class RandomnessDiffers(Exception):
    """The stage drew other random numbers than eager, so its results cannot be compared."""


class Reference:
    """Eager's results, and how much rounding and other random numbers move each of them."""

    def __init__(self, step: Step, precision: torch.dtype) -> None:
        self._step = step
        self.precision = precision
        self.overflows: list[Key] = []  # what the latest comparison had to leave out
        self.results, self._changes = _run(step, None)
        self._reseeded, self._reseeded_changes = _run(step, None, seed=1, only=self._changes)
        perturbed, noisy_changes = zip(
            *(_run(step, None, perturbation=(seed, precision), only=self._changes) for seed in (1, 2)),
            strict=True,
        )
        self._allowed_changes = {
            key: max(
                TOLERANCES[precision] * norm(change.sketch.values),
                _NOISE_FACTOR * max(gap(self._changes, each, key) for each in noisy_changes),
            )
            for key, change in self._changes.items()
        }
        self._sizes = {key: norm(each.values) for key, each in self.results.items()}
        self._allowed = {
            key: max(
                TOLERANCES[precision] * size,
                _NOISE_FACTOR * max(_distance(self.results, each, key) for each in perturbed),
            )
            + self._floor(key)
            for key, size in self._sizes.items()
        }
        self.is_random = any(
            _distance(self.results, self._reseeded, key) > allowed / 2
            for key, allowed in self._allowed.items()
        )

    def too_noisy(self) -> list[Key]:
        """Results that are not simply zero, whose comparison would miss an error of half their size."""
        return [
            key for key, size in self._sizes.items() if self._allowed[key] > size / 2 > 100 * self._floor(key)
        ]

    def blind_spot(self) -> float:
        """The relative error that would pass in the median gradient."""
        gradients = ((key, size) for key, size in self._sizes.items() if key[0] == "gradient")
        shares = [self._allowed[key] / size for key, size in gradients if size > 100 * self._floor(key)]
        return statistics.median(shares or [0.0])

    def not_finite(self) -> list[Key]:
        """Results with elements that cannot be compared. A few infinities are normal, as masked logits."""
        return [key for key, each in self.results.items() if each.has_nan_or_only_infinities()]

    def gradients_are_zero(self) -> bool:
        gradients = [each.values for (kind, _), each in self.results.items() if kind == "gradient"]
        return bool(gradients) and not any(each.any() for each in gradients)

    def compare(
        self, backend: Backend, is_fault: Callable[[Key], bool] = lambda key: False
    ) -> tuple[Key, float] | None:
        """The worst output that disagrees, or else the worst gradient, with its relative error."""
        results, self._latest_changes = _run(self._step, backend, match_eager_rng=self.is_random)
        self.latest = results
        # A sketch cannot leave out just the elements that only eager overflows in.
        self.overflows = [
            key for key, each in self.results.items() if results.get(key, each).infinities < each.infinities
        ]
        compared = (key for key in self.results | results if key not in self.overflows)
        distances = {key: _distance(self.results, results, key) for key in compared}
        errors = {
            key: distance / (self._sizes.get(key) or _distance({}, results, key) or 1.0)
            for key, distance in distances.items()
            if distance > self._allowed.get(key, 0.0)
        }
        worst = max(errors, key=lambda key: (key[0] == "output", errors[key]), default=None)
        # A large fault in forward looks like other random numbers too.
        if worst and self.is_random and not (self._used_same_random_numbers(results) or is_fault(worst)):
            raise RandomnessDiffers
        return (worst, errors[worst]) if worst else None

    def rerun(self, step: Step, backend: Backend | None, perturbation_seed: int | None = None) -> Results:
        """Runs a variant of the step as a comparison would."""
        perturbation = (perturbation_seed, self.precision) if perturbation_seed else None
        return _run(step, backend, perturbation=perturbation, match_eager_rng=self.is_random, only=())[0]

    def errors_from(self, exact: Results, compiled: Results, key: Key) -> tuple[float, float]:
        """The relative errors of eager's result and of the compiled one."""
        size = _distance({}, exact, key) or 1.0
        return _distance(exact, self.results, key) / size, _distance(exact, compiled, key) / size

    def compare_eager(self) -> tuple[Key, float] | None:
        """The worst result of one more eager run, with its error if the new one is taken to be right."""
        results = self.rerun(self._step, None)
        errors = {
            key: distance / (_distance({}, results, key) or 1.0)
            for key, allowed in self._allowed.items()
            if (distance := _distance(self.results, results, key)) > allowed
        }
        return max(errors.items(), key=lambda each: each[1], default=None)

    def different_changes(self) -> dict[int, Literal["eager", "compiled", "both"]]:
        """The tensors that the latest comparison's step changed in another way, and who changed each."""
        results, changes = self.latest, self._latest_changes
        # Wrong outputs would explain wrong statistics, and so would other random numbers.
        outputs = (key for key in self.results if key[0] == "output")
        is_right = all(_distance(self.results, results, key) <= self._allowed[key] for key in outputs)
        found: dict[int, Literal["eager", "compiled", "both"]] = {}
        for key in self._changes | changes:
            allowed = self._allowed_changes.get(key)
            if allowed is None:
                if is_right and gap({}, changes, key) > changes[key].rounding:
                    found[key] = "compiled"
            elif key not in changes:
                if key in self._reseeded_changes and gap(self._changes, {}, key) > allowed:
                    found[key] = "eager"
            elif is_right and gap(self._changes, changes, key) > allowed:
                is_random = gap(self._changes, self._reseeded_changes, key) > allowed / 2
                if not is_random or self._used_same_random_numbers(results):
                    found[key] = "both"
        return found

    def different_presence(self) -> dict[int, Literal["None", "zero", "NaN"]]:
        """The latest comparison's gradients that are None on one side, and zero or NaN on the other."""
        results = self.latest
        return {
            key[1]: "None" if key in self.results else "NaN" if each.values.isnan().any() else "zero"
            for key, each in (self.results | results).items()
            if key[0] == "gradient" and (key in results) != (key in self.results) and not norm(each.values)
        }

    def _floor(self, key: Key) -> float:
        """An absolute tolerance: a true zero comes out as rounding error at the other results' scale."""
        typical = max(
            size / math.sqrt(self.results[other].shape.numel() or 1)
            for other, size in self._sizes.items()
            if other[0] == key[0]
        )
        count = self.results[key].shape.numel()
        epsilon = torch.finfo(self.precision if count < _FEW_ELEMENTS else torch.float32).eps
        return _NOISE_FACTOR * epsilon * typical * math.sqrt(count)

    def _used_same_random_numbers(self, results: Results) -> bool:
        # One number can agree by luck, so it must agree far more closely.
        return any(
            _distance(self.results, results, key) + torch.finfo(self.precision).eps * self._sizes[key]
            < _distance(self.results, self._reseeded, key)
            / (10 if value.shape.numel() >= _FEW_ELEMENTS else 1000)
            for key, value in self.results.items()
            if key[0] == "output"
        )


def _distance(expected: Results, actual: Results, key: Key) -> float:
    """A gradient that is missing counts as zero."""
    if key in expected and key in actual:
        return expected[key].distance(actual[key])
    return sum(norm(results[key].values) for results in (expected, actual) if key in results)


def _run(
    step: Step,
    backend: Backend | None,
    seed: int = 0,
    perturbation: tuple[int, torch.dtype] | None = None,
    match_eager_rng: bool = False,
    only: Container[int] | None = None,
) -> tuple[Results, Changes]:
    """`only` limits the tensors whose changes are measured."""
    memory.release_free_pages()
    with ExitStack() as stack:
        if backend is None:
            stack.enter_context(isolation.eagerly())
        else:
            isolation.isolate(stack)
            if match_eager_rng:
                isolation.use_eager_rng(stack)
            if backend != AS_GIVEN and calls.is_compiled(step.fn):
                stack.enter_context(torch.compiler.set_stance(force_backend=backend))
            elif backend != AS_GIVEN:
                step = replace(step, fn=torch.compile(step.fn, backend=backend))
        state = step.keep_state(stack)
        state.forget_gradients()
        if perturbation:
            _perturb(state.tensors, *perturbation)
        seed_everything(seed)
        result = step.run(state)
        outputs = {
            ("output", at): each
            for at, each in enumerate(tensors_in(result.output))
            if each.is_floating_point()
        }
        gradients = {("gradient", identity): each for identity, each in result.gradients.items()}
        results = {key: Sketch.of(each) for key, each in (outputs | gradients).items()}
        return results, changes_of(state, result, only)


def _perturb(tensors: list[Tensor], seed: int, precision: torch.dtype) -> None:
    """Adds noise of about one rounding error to each tensor that requires grad."""
    size = max(torch.finfo(precision).eps / 2, 8 * torch.finfo(torch.float32).eps)
    for at, tensor in enumerate(tensors):
        if tensor.requires_grad and tensor.layout == torch.strided and 0 not in tensor.stride():
            tensor.data.mul_(noise_like(tensor, 1000 * seed + at, torch.float32).mul_(size).add_(1))
