"""Works out what torch's optimizers will allocate, by stepping a copy of each on meta tensors."""

import contextlib
import copy
import inspect
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jointscope.fx.objects import tensors_in
from jointscope.internals import autograd, dispatch


class Needs(NamedTuple):
    state: int = 0  # that is yet to be made
    temporaries: int = 0  # during a step


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [each for group in vars(optimizer).get("param_groups", ()) for each in group["params"]]


def needs(optimizers: Iterable[torch.optim.Optimizer], device: torch.device) -> Needs:
    """Another library's optimizer counts as nothing, since its step may have effects, such as collectives."""
    state = temporaries = 0
    counted: set[int] = set()  # a notebook may still hold an earlier optimizer for the same parameters
    torchs = (each for each in optimizers if type(each).__module__.startswith("torch.optim."))
    for optimizer in sorted(torchs, key=lambda each: -len(each.state)):
        if counted.isdisjoint(its := set(map(id, parameters_of(optimizer)))):
            counted |= its
            with contextlib.suppress(RuntimeError, TypeError):  # it needs values, or a closure
                found = _simulate(optimizer, device)
                state, temporaries = state + found.state, max(temporaries, found.temporaries)
    return Needs(state, temporaries)


def _simulate(optimizer: torch.optim.Optimizer, device: torch.device) -> Needs:
    twin = copy.copy(optimizer)  # without its hooks, or a scheduler's wrapper of its step
    twin.state, twin.param_groups = defaultdict(dict), []
    fresh = []
    for group in optimizer.param_groups:
        pairs = [
            (each, torch.empty_like(local, device="meta"))
            for each in group["params"]
            for local in autograd.plain_tensors([each])
            if each.grad is not None and local.device == device
        ]
        for original, stand_in in pairs:
            stand_in.grad = torch.empty_like(stand_in)
            fresh += [stand_in] * (not optimizer.state.get(original))
        is_foreach = device.type == "cuda" if group.get("foreach") is None else group["foreach"]
        changed = {"lr": 1e-3, "fused": False, "capturable": False, "foreach": is_foreach}
        twin.param_groups.append(group | changed | {"params": [stand_in for _, stand_in in pairs]})
    step = inspect.unwrap(type(optimizer).step)
    meter = _Meter()
    with torch.no_grad():
        step(twin)
        meter.ignore([twin.state, *((each, each.grad) for each in parameters_of(twin))])
        with dispatch.ResultObserver(meter.add):
            step(twin)
    state = sum(each.nbytes for each in tensors_in([twin.state[each] for each in fresh]) if each.is_meta)
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return Needs(state, 0 if is_fused else meter.peak)


class _Meter:
    def __init__(self) -> None:
        self.peak = 0
        self._alive: dict[int, int] = {}

    def ignore(self, values: Any) -> None:
        self._alive |= {id(each.untyped_storage()): 0 for each in tensors_in(values)}

    def add(self, result: Any) -> None:
        for storage in (each.untyped_storage() for each in tensors_in(result) if each.is_meta):
            if id(storage) not in self._alive:
                self._alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, id(storage))
        self.peak = max(self.peak, sum(self._alive.values()))
