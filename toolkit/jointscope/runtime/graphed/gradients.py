"""Makes replaying a CUDA graph update each `.grad` as the eager step would."""

import itertools
import operator
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from jointscope.internals import autograd, cuda_capture
from jointscope.internals.fx_meta import storage_of

_GRAD = operator.attrgetter("grad")


class Gradients:
    """An existing `.grad` may move between calls, so it is copied into a static buffer and back.

    A `.grad` that the step creates lives in the graph's memory pool, and the user gets it without a copy.
    If the user still holds one at the next call, it is moved out of the pool, and later ones are clones.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._leaves = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        self._before: list[Any] = list(map(_GRAD, self._leaves))
        self._was_none = [gradient is None for gradient in self._before]
        present = {at: each for at, each in enumerate(self._before) if each is not None}
        # A buffer cannot replace a gradient that the step also reaches through an alias.
        known = set(map(storage_of, tensors))
        self._aliased = {at: each for at, each in present.items() if storage_of(each) in known}
        self.buffers = {at: torch.empty_like(each) for at, each in present.items() if at not in self._aliased}
        self.replaced_storages = [storage_of(present[at]) for at in self.buffers]
        self.new: list[Tensor] = []
        self._shares_pool = False

    def before_recording(self) -> None:
        for at, buffer in self.buffers.items():
            self._leaves[at].grad = buffer

    def after_recording(self, touched: Container[int]) -> None:
        """`touched` has the ids of the tensors that the step's ops took."""
        after = list(map(_GRAD, self._leaves))
        replaced = [at for at, each in enumerate(after) if each is not self.buffers.get(at, self._before[at])]
        written = {at for at, each in self.buffers.items() if autograd.version_of(each)}
        self.buffers = {at: each for at, each in self.buffers.items() if id(each) in touched or at in written}
        self._updated = [at for at, each in self.buffers.items() if at in written or after[at] is each]
        self._cleared = [self._leaves[at] for at in replaced if after[at] is None]
        self._assigned = [self._leaves[at] for at in replaced if after[at] is not None]
        self.new = [after[at] for at in replaced if after[at] is not None]
        self._in_pool = list(map(cuda_capture.unowned_alias, self.new))
        storages = set(map(storage_of, self.new))
        is_sole_owner = len(storages) == len(self.new) and all(map(cuda_capture.is_sole_owner, self.new))
        self._shares_pool = is_sole_owner and not self.buffers
        for leaf, gradient in zip(self._leaves, self._before, strict=True):
            leaf.grad = gradient
        self._before = []

    def count_references(self) -> None:
        """Takes the baseline for `reclaim`. Call it while only this object holds the new gradients."""
        self._own_references = self._references()

    def match(self) -> bool:
        is_none = list(map(operator.is_, map(_GRAD, self._leaves), itertools.repeat(None)))
        return is_none == self._was_none and all(
            self._leaves[at].grad is each for at, each in self._aliased.items()
        )

    def copy_in(self) -> dict[int, Tensor]:
        old: Any = {at: self._leaves[at].grad for at in self.buffers}
        cuda_capture.copy_all(list(self.buffers.values()), list(old.values()))
        return old  # type: ignore[no-any-return]

    def copy_out(self, old: dict[int, Tensor]) -> None:
        cuda_capture.copy_all([old[at] for at in self._updated], [self.buffers[at] for at in self._updated])
        for leaf in self._cleared:
            leaf.grad = None
        gradients = self.new if self._shares_pool else cuda_capture.clone_floats(self._in_pool)
        for leaf, gradient in zip(self._assigned, gradients, strict=True):
            leaf.grad = gradient

    def reclaim(self, replays_next: bool) -> None:
        """Moves gradients that the user still holds out of the pool. Call it before the pool is written."""
        if not self._shares_pool:
            return
        if replays_next:  # the replay assigns these again, so the references in `.grad` do not count
            for leaf in self._assigned:
                leaf.grad = None
        if self._references() != self._own_references:
            self._shares_pool = False
            for gradient in self.new:
                cuda_capture.move_out_of_pool(gradient)
            self.new = self._in_pool

    def _references(self) -> list[list[int]]:
        return [*autograd.reference_counts(self.new), list(map(Tensor.data_ptr, self.new))]
