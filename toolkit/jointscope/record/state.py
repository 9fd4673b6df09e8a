"""Keeps the caller's state, and puts it back after a step."""

import random
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from jointscope.internals import autograd
from jointscope.record.reach import reachable


class State:
    """Everything that it keeps is restored when `stack` closes."""

    def __init__(self, stack: ExitStack, arguments: Iterable[Any], callables: Iterable[Any]) -> None:
        self._stack = stack
        self._tensors: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._storages: set[tuple[torch.device, int]] = set()
        for value in reachable(callables):
            self.keep(value)
        for value in reachable(arguments):
            self.keep(value)
            if isinstance(value, dict | list):
                self._keep_table(value)
            elif hasattr(value, "__dict__") and not isinstance(value, Tensor | type) and not callable(value):
                self._keep_table(vars(value))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())

    @property
    def cuda_device(self) -> torch.device | None:
        return next((tensor.device for tensor, _ in self._tensors.values() if tensor.is_cuda), None)

    def keep(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._keep_tensor(value)
        elif isinstance(value, torch.Generator):
            self._stack.callback(value.set_state, value.get_state())
        elif isinstance(value, torch.optim.Optimizer):
            for table in (value.state, *value.state.values(), *value.param_groups):
                self._keep_table(table)
        # A lazy module changes its class when it first runs, and cannot go back.
        elif isinstance(value, nn.Module) and not isinstance(value, nn.modules.lazy.LazyModuleMixin):
            for table in autograd.state_tables(value):
                self._keep_table(table)

    def reset_gradients(self) -> None:
        """Drops the gradients that a step created, as `zero_grad` would before the next."""
        for tensor, gradient in self._tensors.values():
            if tensor.is_leaf or tensor.retains_grad:
                tensor.grad = gradient

    def _keep_table(self, table: Any) -> None:
        self._stack.callback(_restore_table, table, list(table) if isinstance(table, list) else dict(table))

    def _keep_tensor(self, tensor: Tensor) -> None:
        if id(tensor) in self._tensors or tensor.is_meta:
            return
        has_gradient = tensor.is_leaf or tensor.retains_grad
        gradient = tensor.grad if has_gradient else None
        self._tensors[id(tensor)] = tensor, gradient
        if has_gradient:
            self._stack.callback(setattr, tensor, "grad", gradient)
        if nn.parameter.is_lazy(tensor):
            return
        if gradient is not None:
            self._keep_tensor(gradient)
        # The values will be the old ones, so graphs that the caller has yet to run stay valid.
        if (version := autograd.version_of(tensor)) is not None:
            self._stack.callback(autograd.set_version, tensor, version)
        if (inner := autograd.wrapped_tensors(tensor)) is not None:
            for part in inner:
                self.keep(part)
        elif tensor.layout == torch.strided and not tensor.is_nested:
            self._stack.callback(_restore_view, tensor, tensor.detach())
            self._keep_storage(tensor.untyped_storage())
        else:
            self._stack.callback(setattr, tensor, "data", tensor.detach().clone())

    def _keep_storage(self, storage: torch.UntypedStorage) -> None:
        key = storage.device, storage.data_ptr()
        if storage.nbytes() and key not in self._storages:
            self._storages.add(key)
            # On the host, so that a step that barely fits on the GPU still does.
            self._stack.callback(_restore_bytes, storage, _as_bytes(storage).to("cpu", copy=True))


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _restore_bytes(storage: torch.UntypedStorage, kept: Tensor) -> None:
    current = _as_bytes(storage)[: len(kept)]
    # Host memory may be a read-only map of a file.
    if not current.is_cpu or not torch.equal(current, kept):
        current.copy_(kept)


def _restore_view(tensor: Tensor, kept: Tensor) -> None:
    if tensor.dtype != kept.dtype or tensor.device != kept.device or not tensor.is_set_to(kept):
        tensor.data = kept


def _restore_table(table: Any, kept: Any) -> None:
    if isinstance(table, list):
        table[:] = kept
    elif list(table) != list(kept) or any(table[key] is not value for key, value in kept.items()):
        table.clear()
        for key, value in kept.items():
            table[key] = value
