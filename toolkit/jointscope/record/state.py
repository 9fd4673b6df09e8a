"""Snapshots the caller's training state, and restores it after jointscope has run their step.

That is tensors' values, gradients and version counters, RNG states, and objects' attributes and containers.
"""

import dataclasses
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from jointscope.fx.objects import Names, Reference, reachable, references, tensors_in, walk
from jointscope.internals import autograd

_TRAINING_STATE = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_CONTAINERS = (dict, list, deque)
HostCopies = dict[torch.UntypedStorage, torch.UntypedStorage]


class State:
    """To `keep` something is to snapshot it now, and restore it when `stack` closes.

    States that start from the same values can share their `copies`, so that each storage is copied once.
    """

    def __init__(
        self,
        stack: ExitStack,
        arguments: Iterable[Any],
        callables: Iterable[Any],
        copies: HostCopies | None = None,
    ) -> None:
        self._stack = stack
        self._copies = {} if copies is None else copies
        self._tensors: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._storages: dict[tuple[torch.device, int], torch.UntypedStorage] = {}
        self._views: dict[int, Tensor] = {}
        modules: list[nn.Module] = []
        for roots, is_argument in ((callables, False), (arguments, True)):
            for value in reachable(roots):
                self.keep(value)
                _keep_attributes(stack, value, is_argument)
                modules += [value] if isinstance(value, nn.Module) else []
        tables = (table for module in modules for table in autograd.attribute_dicts(module))
        self._attributes = [
            (table, name, id(each))
            for table in tables
            for name, each in table.items()
            if isinstance(each, Tensor)
        ]
        stack.callback(torch.clear_autocast_cache)
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())

    @property
    def device(self) -> torch.device:
        """The first GPU that holds one of the tensors, or else the CPU."""
        return next((tensor.device for tensor in self.tensors if tensor.is_cuda), torch.device("cpu"))

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._tensors.values()]

    def gradients(self) -> dict[int, Tensor]:
        return {
            id(tensor): tensor.grad for tensor in self.tensors if tensor.is_leaf and tensor.grad is not None
        }

    def forget_gradients(self) -> None:
        """Makes each step start with `.grad` as None, and not with the caller's gradients."""
        self._tensors = {identity: (tensor, None) for identity, (tensor, _) in self._tensors.items()}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors

    def has_values_of(self, tensor: Tensor) -> bool:
        is_plain = tensor.layout == torch.strided and not tensor.is_nested
        return is_plain and (tensor.device, tensor.untyped_storage().data_ptr()) in self._storages

    def earlier_value(self, tensor: Tensor) -> Tensor | None:
        """On the host. None for a tensor whose storage is not kept as such, like a sparse one."""
        view = self._views.get(id(tensor))
        if (
            view is None
            or (kept := self._storages.get((view.device, view.untyped_storage().data_ptr()))) is None
        ):
            return None
        empty = torch.empty(0, dtype=view.dtype, device="cpu")
        return empty.set_(kept, int(view.storage_offset()), view.shape, view.stride())

    def replacements(self) -> dict[int, Tensor]:
        """For each of the modules' tensors, by its id, the one that has its name now."""
        now = ((identity, table.get(name)) for table, name, identity in self._attributes)
        return {identity: each for identity, each in now if isinstance(each, Tensor) and id(each) != identity}

    def keep(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._keep_tensor(value)
        elif isinstance(value, torch.Generator):
            self._stack.callback(value.set_state, value.get_state())

    def reset_gradients(self) -> None:
        """Drops the gradients that a step created, as `zero_grad` would before the next."""
        for tensor, gradient in self._tensors.values():
            if tensor.is_leaf or tensor.retains_grad:
                tensor.grad = gradient

    def _keep_tensor(self, tensor: Tensor) -> None:
        if tensor in self or autograd.is_overwritten(tensor):
            return
        has_gradient = tensor.is_leaf or tensor.retains_grad
        gradient = tensor.grad if has_gradient else None
        self._tensors[id(tensor)] = tensor, gradient
        if has_gradient:
            self._stack.callback(setattr, tensor, "grad", gradient)
        if nn.parameter.is_lazy(tensor):
            return
        if tensor.is_leaf and not tensor.is_inference():
            self._stack.callback(_restore_requires_grad, tensor, tensor.requires_grad)
        if gradient is not None:
            self._keep_tensor(gradient)
        # The values get restored, so restore the version too: a pending backward of the caller checks it.
        if (version := autograd.version_of(tensor)) is not None:
            self._stack.callback(autograd.set_version, tensor, version)
        if tensor.is_meta:
            return
        if (inner := autograd.wrapped_tensors(tensor)) is not None:
            for part in inner:
                self.keep(part)
        elif tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized):
            self._views[id(tensor)] = tensor.detach()
            self._stack.callback(_restore_view, tensor, self._views[id(tensor)])
            self._keep_storage(tensor.untyped_storage())
        else:
            self._stack.callback(setattr, tensor, "data", tensor.detach().clone())

    def _keep_storage(self, storage: torch.UntypedStorage) -> None:
        key = storage.device, storage.data_ptr()
        if storage.nbytes() and key not in self._storages:
            # On the host, so that a step that barely fits on the GPU still does.
            # As a storage, so that it is not listed among the tensors of a step that runs out of memory.
            if storage not in self._copies:
                self._copies[storage] = _as_bytes(storage).to("cpu", copy=True).untyped_storage()
            kept = self._storages[key] = self._copies[storage]
            self._stack.callback(_restore_bytes, storage, kept)


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _restore_bytes(storage: torch.UntypedStorage, copy: torch.UntypedStorage) -> None:
    kept = _as_bytes(copy)
    current = _as_bytes(storage)[: len(kept)]
    # Write to host memory only if it changed, since it may be a read-only mmap.
    if not current.is_cpu or not torch.equal(current, kept):
        current.copy_(kept)


def _restore_requires_grad(tensor: Tensor, requires_grad: bool) -> None:
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad)
    elif autograd.base_of(tensor) is tensor:  # the step wrote a value that needs a gradient into it
        tensor.detach_().requires_grad_(requires_grad)


def _restore_view(tensor: Tensor, kept: Tensor) -> None:
    if tensor.dtype != kept.dtype or tensor.device != kept.device or not tensor.is_set_to(kept):
        tensor.data = kept


def _keep_attributes(stack: ExitStack, value: Any, is_argument: bool) -> None:
    """Keeps all of an argument, a module's state or an optimizer, but only the tensors of other objects."""
    # A lazy module changes its class when it first runs, and cannot go back.
    if isinstance(value, Tensor | type | nn.modules.lazy.LazyModuleMixin):
        return
    attributes = getattr(value, "__dict__", {})
    tables: list[Any] = []
    if isinstance(value, nn.Module):
        tables = autograd.attribute_dicts(value)
        for cache in attributes.values():
            if isinstance(cache, _CONTAINERS):
                stack.callback(_restore_if_it_holds_tensors, cache, _copy(cache))
    elif isinstance(value, _TRAINING_STATE):
        tables = list(_nested_containers(attributes))
    elif is_argument and not callable(value):
        tables = [value if isinstance(value, _CONTAINERS) else attributes]
        for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) and not attributes else ():
            stack.callback(object.__setattr__, value, field.name, getattr(value, field.name, None))
    elif tensors := {name: each for name, each in attributes.items() if issubclass(type(each), Tensor)}:
        stack.callback(attributes.update, tensors)
    for table in tables:
        stack.callback(_restore, table, _copy(table))


def _nested_containers(root: Any) -> Iterator[Any]:
    """`root` and the containers inside it, at any depth: LBFGS has its history in lists inside its state."""

    def expand(reference: Reference) -> Iterator[Reference]:
        items = references(reference.value, Names())
        return (each for each in items if isinstance(each.value, (*_CONTAINERS, tuple)))

    found = walk([Reference("part", None, root)], expand)
    return (each.value for each, first in found if each is first and not isinstance(each.value, tuple))


def _copy(table: Any) -> Any:
    return dict(table) if isinstance(table, dict) else list(table)


def _restore_if_it_holds_tensors(table: Any, kept: Any) -> None:
    if next(tensors_in([_copy(table), kept]), None) is not None:
        _restore(table, kept)


def _restore(table: Any, kept: Any) -> None:
    if not isinstance(table, dict):
        table.clear()
        table.extend(kept)
    elif list(table) != list(kept) or any(table[key] is not value for key, value in kept.items()):
        table.clear()
        for key, value in kept.items():
            table[key] = value
