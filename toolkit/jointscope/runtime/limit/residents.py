"""Finds the tensors that stay between steps: parameters, buffers, gradients and optimizer state."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from jointscope.fx.objects import live_objects, tensors_in
from jointscope.measure.memory import blocks_on
from jointscope.runtime.limit import optimizer_state

Blocks = dict[int, int]  # bytes, by address


class Residents:
    """It holds everything weakly."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._leaves = WeakIdKeyDictionary()  # those that get a gradient

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Adds the leaves among these, with the modules and optimizers that they are in."""
        leaves = [
            each
            for each in tensors
            if isinstance(each, nn.Parameter) or (each.is_leaf and each.requires_grad)
        ]
        known = set(map(id, leaves))
        found = live_objects(nn.Module, torch.optim.Optimizer)
        modules = [each for each in found if isinstance(each, nn.Module) and "_modules" in vars(each)]
        inner = {id(child) for each in modules for child in each.children()}
        roots = (each for each in modules if id(each) not in inner)
        self._modules.update(each for each in roots if not known.isdisjoint(map(id, each.parameters())))
        leaves += (parameter for each in self._modules for parameter in each.parameters())
        known.update(map(id, leaves))
        for optimizer in (each for each in found if isinstance(each, torch.optim.Optimizer)):
            if not known.isdisjoint(map(id, its := optimizer_state.parameters_of(optimizer))):
                self._optimizers.add(optimizer)
                leaves += its
        # A new batch that needs a gradient would otherwise count, for as long as it happens to live.
        self._leaves.update((each, None) for each in leaves if each.requires_grad)

    def count_gradients(self) -> int:
        return sum(each.grad is not None for each in self._leaves)

    def by_role(self) -> dict[str, Blocks]:
        states = [vars(each).get("state") for each in self._optimizers]
        held = (tensor for each in self._modules for tensor in (*each.parameters(), *each.buffers()))
        return {
            "parameters and buffers": self.blocks([*held, *self._leaves]),
            "gradients": self.blocks(each.grad for each in self._leaves),
            "optimizer state": self.blocks(tensors_in(states)),
        }

    def nbytes(self) -> Counter[str]:
        found = Counter({role: sum(blocks.values()) for role, blocks in self.by_role().items()})
        wrappers = (
            each
            for root in self._modules
            for each in root.modules()
            if isinstance(each, nn.parallel.DistributedDataParallel)
        )
        trained = (
            parameter for each in wrappers for parameter in each.parameters() if parameter.requires_grad
        )
        found["DDP's buckets"] = sum(self.blocks(trained).values())
        return found

    def optimizer_needs(self) -> optimizer_state.Needs:
        return optimizer_state.needs(self._optimizers, self._device)

    def blocks(self, values: Iterable[Any]) -> Blocks:
        return blocks_on(self._device, values)
