"""Works out what torch's optimizers will allocate, by stepping a copy of each on meta tensors."""

import copy
import inspect
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jointscope.fx.objects import map_tensors, tensors_in
from jointscope.internals import autograd, dispatch
from jointscope.internals.listener import report_limitation


class Needs(NamedTuple):
    state: int = 0  # that is yet to be made
    temporaries: int = 0  # during a step


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [each for group in vars(optimizer).get("param_groups", ()) for each in group["params"]]


def needs(optimizers: Iterable[torch.optim.Optimizer], device: torch.device) -> Needs:
    state = temporaries = 0
    counted: set[int] = set()  # a notebook may still hold an earlier optimizer for the same parameters
    for optimizer in sorted(optimizers, key=lambda each: -len(vars(each).get("state", ()))):
        if not counted.isdisjoint(its := set(map(id, parameters_of(optimizer)))):
            continue
        counted |= its
        try:
            found = _simulate(optimizer, device)
        except Exception:  # a step can fail on stand-ins in any way
            report_limitation(
                f"memory= cannot work out what {type(optimizer).__name__}.step() allocates. Its state counts "
                "once it exists, and only a profile checks its temporaries."
            )
        else:
            state, temporaries = state + found.state, max(temporaries, found.temporaries)
    return Needs(state, temporaries)


def _simulate(optimizer: torch.optim.Optimizer, device: torch.device) -> Needs:
    step = inspect.unwrap(type(optimizer).step)
    if not step.__module__.startswith("torch.optim."):
        raise TypeError("Another library's step may have effects, such as collectives.")
    twin = _on_meta(optimizer, device)
    existing = _state_bytes(twin)
    meter = _Meter()
    with torch.no_grad(), dispatch.OpInterceptor(meter.run):
        step(twin)
        meter.start([twin.state, *((each, each.grad) for each in parameters_of(twin))])
        step(twin)
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return Needs(_state_bytes(twin) - existing, 0 if is_fused else meter.peak)


def _on_meta(optimizer: torch.optim.Optimizer, device: torch.device) -> torch.optim.Optimizer:
    """A copy without its hooks or a scheduler's wrapper, for this rank's parameters that have a gradient."""

    def stand_in(tensor: Tensor) -> Tensor:
        if not tensor.dim():  # a count of steps
            return torch.ones((), dtype=tensor.dtype, device="cpu")
        return torch.empty_like(next(autograd.plain_tensors([tensor]), tensor), device="meta")

    twin = copy.copy(optimizer)
    twin.state, twin.param_groups = defaultdict(dict), []
    for group in optimizer.param_groups:
        parameters = []
        for original in (each for each in group["params"] if each.grad is not None and each.device == device):
            parameters.append(parameter := stand_in(original))
            parameter.grad = torch.empty_like(parameter)
            twin.state[parameter] = map_tensors(dict(optimizer.state.get(original, {})), stand_in)
        is_foreach = device.type == "cuda" if group.get("foreach") is None else group["foreach"]
        changed = {"lr": 1e-3, "fused": False, "capturable": False, "foreach": is_foreach}
        twin.param_groups.append(group | changed | {"params": parameters})
    return twin


def _state_bytes(twin: torch.optim.Optimizer) -> int:
    return sum(each.nbytes for each in tensors_in([*twin.state.values()]) if each.is_meta)


class _Meter:
    """Runs ops, and follows the meta tensors that they make."""

    def __init__(self) -> None:
        self.peak = 0
        self._alive: dict[int, int] = {}

    def start(self, older: Any) -> None:
        self.peak = 0
        self._alive = {id(each.untyped_storage()): 0 for each in tensors_in(older)}

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0  # Adafactor reads norms
        result = op(*args, **kwargs)
        for storage in (each.untyped_storage() for each in tensors_in(result) if each.is_meta):
            if id(storage) not in self._alive:
                self._alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, id(storage))
        self.peak = max(self.peak, sum(self._alive.values()))
        return result
