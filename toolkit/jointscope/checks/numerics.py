"""Tolerances, norms, distances and seeding for the gradient checks."""

import math
import random
from collections.abc import Iterable

import numpy
import torch
from torch import Tensor

# The relative error that rounding alone is allowed, by the coarsest dtype that took part.
TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 2e-2, torch.float32: 5e-3, torch.float64: 1e-3}


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(set(dtypes) & TOLERANCES.keys(), key=TOLERANCES.__getitem__, default=torch.float32)


def seed_everything(seed: int) -> None:
    """Changes the global generators, so call it only where `Step.keep_state` will restore them."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    numpy.random.seed(seed)


def norm(tensor: Tensor) -> float:
    """The L2 norm of the finite elements."""
    return float(_wide(tensor).nan_to_num(0, 0, 0).norm())


def distance(expected: Tensor, actual: Tensor) -> float:
    """Infinite if `actual` has another shape, or is not finite where `expected` is."""
    if expected.shape != actual.shape:
        return math.inf
    wanted = _wide(expected)
    gap = float(torch.where(wanted.isfinite(), wanted - _wide(actual), 0).norm())
    return gap if math.isfinite(gap) else math.inf


def _wide(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return torch.view_as_real(tensor.resolve_conj()).double() if tensor.is_complex() else tensor.double()
