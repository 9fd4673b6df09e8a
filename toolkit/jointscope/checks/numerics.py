"""Tolerances, norms, distances, sketches and seeding for the gradient checks."""

import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from jointscope.record.step import noise_like

# The relative error that rounding alone is allowed, by the coarsest dtype that took part.
TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 2e-2, torch.float32: 5e-3, torch.float64: 1e-3}
_SKETCH_SIZE = 2**14


@dataclass(frozen=True)
class Sketch:
    """Stands in for a result, so that comparing steps takes no copy of the gradients.

    A small tensor is kept whole. A large one is a count sketch: its elements, with random signs, are added
    into `_SKETCH_SIZE` sums. That preserves norms and distances to about 1%.
    """

    shape: torch.Size
    values: Tensor
    infinities: int = 0  # those that the sums leave out

    @classmethod
    def of(cls, tensor: Tensor) -> "Sketch":
        tensor = tensor.detach()
        tensor = tensor.values() if tensor.is_nested else tensor.to_dense()
        if tensor.numel() <= _SKETCH_SIZE:
            return cls(tensor.shape, tensor.to("cpu", copy=True))
        return cls(tensor.shape, *signed_sums(tensor, _SKETCH_SIZE))

    def has_nan_or_only_infinities(self) -> bool:
        infinities = self.infinities + int(self.values.isinf().sum())
        return bool(self.values.isnan().any()) or 0 < self.shape.numel() <= infinities

    def distance(self, actual: "Sketch") -> float:
        if self.shape != actual.shape or actual.infinities > self.infinities:
            return math.inf
        return distance(self.values, actual.values)


def signed_sums(tensor: Tensor, size: int) -> tuple[Tensor, int]:
    """A count sketch of `size` sums on the host, and the number of infinities, which it leaves out."""
    count, chunk = tensor.numel(), _chunk_size(tensor)
    length = min(count, chunk) * (2 if tensor.is_complex() else 1) + count // chunk
    # Each chunk starts one sign later, so that elements which share a sum do not share their signs.
    signs = noise_like(torch.empty(1, device=tensor.device).expand(length), 3000).sign_()
    sums = torch.zeros(size, dtype=torch.float64, device=tensor.device)
    infinities = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for at, wide in enumerate(_chunks(tensor)):
        infinities += wide.isinf().sum()
        signed = wide.nan_to_num(math.nan, 0, 0).mul_(signs[at : at + len(wide)])
        sums += torch.nn.functional.pad(signed, (0, -len(signed) % size)).view(-1, size).sum(0)
    return sums.cpu(), int(infinities)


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
    return math.hypot(*(float(each.nan_to_num(0, 0, 0).norm()) for each in _chunks(tensor)))


def distance(expected: Tensor, actual: Tensor) -> float:
    """Infinite if `actual` has another shape, or is not finite where `expected` is."""
    if expected.shape != actual.shape:
        return math.inf
    pairs = zip(_chunks(expected), _chunks(actual), strict=True)
    gap = math.hypot(
        *(float(torch.where(wanted.isfinite(), wanted - got, 0).norm()) for wanted, got in pairs)
    )
    return gap if math.isfinite(gap) else math.inf


def _chunk_size(tensor: Tensor) -> int:
    """On a GPU, small chunks would take longer to launch than to run."""
    return 2**17 if tensor.is_cpu else 2**21


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """The elements in float64, a few at a time: all at once would take several times the tensor's memory."""
    for chunk in tensor.detach().flatten().split(_chunk_size(tensor)):
        yield (torch.view_as_real(chunk.resolve_conj()).flatten() if chunk.is_complex() else chunk).double()
