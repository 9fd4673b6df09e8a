"""Makes a recording treat `.grad`s as the eager step would."""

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
    """An old gradient is at a new address after each zero_grad, so the graph works on a stand-in for it.

    A new one lies in the graph's pool. It is lent out as it is, for as long as it is never still needed by
    the next call. Once it is, it moves out of the pool, and from then on the step hands out clones.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._leaves = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        self._before: list[Any] = list(map(_GRAD, self._leaves))
        self._lacking = [gradient is None for gradient in self._before]
        present = {at: each for at, each in enumerate(self._before) if each is not None}
        # A stand-in would not do where the step also knows the gradient under another name.
        known = set(map(storage_of, tensors))
        self._fixed = {at: each for at, each in present.items() if storage_of(each) in known}
        self.stand_ins = {at: torch.empty_like(each) for at, each in present.items() if at not in self._fixed}
        self.replaced_storages = [storage_of(present[at]) for at in self.stand_ins]
        self.new: list[Tensor] = []
        self._lends = False

    def before_recording(self) -> None:
        for at, stand_in in self.stand_ins.items():
            self._leaves[at].grad = stand_in

    def after_recording(self, touched: Container[int]) -> None:
        """`touched` has the ids of the tensors that the step's ops took."""
        after = list(map(_GRAD, self._leaves))
        replaced = [
            at for at, each in enumerate(after) if each is not self.stand_ins.get(at, self._before[at])
        ]
        written = {at for at, each in self.stand_ins.items() if autograd.version_of(each)}
        self.stand_ins = {
            at: each for at, each in self.stand_ins.items() if id(each) in touched or at in written
        }
        self._updated = [at for at, each in self.stand_ins.items() if at in written or after[at] is each]
        self._cleared = [self._leaves[at] for at in replaced if after[at] is None]
        self._renewed = [self._leaves[at] for at in replaced if after[at] is not None]
        self.new = [after[at] for at in replaced if after[at] is not None]
        self._in_pool = list(map(cuda_capture.borrowed, self.new))
        storages = set(map(storage_of, self.new))
        self._lends = (
            len(storages) == len(self.new)
            and not self.stand_ins
            and all(map(cuda_capture.can_move, self.new))
        )
        for leaf, gradient in zip(self._leaves, self._before, strict=True):
            leaf.grad = gradient
        self._before = []

    def count_references(self) -> None:
        """While nobody but this object holds the new gradients."""
        self._unshared = self._references()

    def fit(self) -> bool:
        lacking = list(map(operator.is_, map(_GRAD, self._leaves), itertools.repeat(None)))
        return lacking == self._lacking and all(
            self._leaves[at].grad is each for at, each in self._fixed.items()
        )

    def copy_in(self) -> dict[int, Tensor]:
        old: Any = {at: self._leaves[at].grad for at in self.stand_ins}
        cuda_capture.copy_all(list(self.stand_ins.values()), list(old.values()))
        return old  # type: ignore[no-any-return]

    def hand_out(self, old: dict[int, Tensor]) -> None:
        cuda_capture.copy_all([old[at] for at in self._updated], [self.stand_ins[at] for at in self._updated])
        for leaf in self._cleared:
            leaf.grad = None
        for leaf, gradient in zip(
            self._renewed, self.new if self._lends else cuda_capture.clone_floats(self._in_pool), strict=True
        ):
            leaf.grad = gradient

    def take_back(self, replays_next: bool) -> None:
        """Before anything writes to the pool again."""
        if not self._lends:
            return
        if replays_next:  # which replaces them anyway
            for leaf in self._renewed:
                leaf.grad = None
        if self._references() != self._unshared:
            self._lends = False
            for gradient in self.new:
                cuda_capture.move_out_of_pool(gradient)
            self.new = self._in_pool

    def _references(self) -> list[list[int]]:
        return [*autograd.reference_counts(self.new), list(map(Tensor.data_ptr, self.new))]
