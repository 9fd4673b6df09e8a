"""Records what is alive when a step runs out of memory. It needs no history: often the first step fails."""

import gc
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from jointscope.fx.objects import tensors_in
from jointscope.fx.sources import is_users, user_source
from jointscope.internals import autograd
from jointscope.internals.listener import call_or_report
from jointscope.internals.patches import calls, out_of_memory
from jointscope.internals.patches.out_of_memory import Frames
from jointscope.model.memory import Holder, OutOfMemory
from jointscope.model.profile import StepPhase
from jointscope.model.text import tensor_type

_GENERATED_CODE = re.compile(r"<eval_with_key>|_inductor[/\\]output_code")
_DYNAMO_VARIABLE = re.compile(r"__|(graph_out|tmp)_\d+$")
_OPTIMIZER = re.compile(r"torch[/\\]optim[/\\]")


class OutOfMemoryLog:
    """`found` is the failure that ended the step, or else the first that the program caught."""

    def __init__(self, stack: ExitStack) -> None:
        self.found: OutOfMemory | None = None
        self._latest: OutOfMemory | None = None
        out_of_memory.observe(stack, self._on_failure, self._on_raise)

    @property
    def ended_the_step(self) -> bool:
        return bool(self.found and not self.found.was_caught)

    def add(self, error: BaseException) -> bool:
        """Records `error` if it is an out-of-memory error, and returns whether it is."""
        cause = out_of_memory.cause_of(error)
        if cause and not self.ended_the_step:
            callers = list(traceback.walk_stack(sys._getframe(1)))[::-1]
            frames = [*callers, *traceback.walk_tb(error.__traceback__)]
            self.found = call_or_report(_describe, frames, *out_of_memory.request_of(cause))
        return cause is not None

    @contextmanager
    def adding_errors(self, suppress: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (self.add(error) and suppress and self.found):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the step's tensors, often in a cycle

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a step that is not the user's."""
        found = self.found
        yield
        self.found = found

    def _on_failure(self, frames: Frames, device: torch.device, asked: int) -> None:
        self._latest = None if self.found else _describe(frames, device, asked)

    def _on_raise(self) -> None:
        if self._latest and not self.found:
            self.found = replace(self._latest, was_caught=True)


def _describe(frames: Frames, device: torch.device, asked: int | None) -> OutOfMemory:
    counted: set[int] = set()

    def count(tensors: Iterable[Any]) -> list[tuple[int, Tensor]]:
        """Those that are on `device` and have not been counted, each with the size of its storage."""
        found = []
        for tensor in autograd.plain_tensors(tensors):
            if tensor.device == device and (storage := tensor.untyped_storage()).data_ptr() not in counted:
                counted.add(storage.data_ptr())
                found.append((storage.nbytes(), tensor))
        return found

    def total(tensors: Iterable[Any]) -> int:
        return sum(nbytes for nbytes, _ in count(tensors))

    by_type = defaultdict(list)
    for each in gc.get_objects():
        if issubclass(type(each), Tensor | torch.optim.Optimizer):
            by_type[issubclass(type(each), Tensor)].append(each)
    tensors, optimizers = by_type[True], [vars(each) for each in by_type[False]]
    groups = (group["params"] for each in optimizers for group in each.get("param_groups", ()))
    parameters = [*(each for each in tensors if issubclass(type(each), nn.Parameter)), *tensors_in([*groups])]
    with autograd.without_torch_function():
        roles = (
            total(parameters),
            total(each.grad for each in (*parameters, *autograd.plain_tensors(tensors)) if each.is_leaf),
            total(tensors_in([each.get("state") for each in optimizers])),
        )
        held: list[tuple[str | None, list[tuple[int, Tensor]]]]
        held = [(name, count(values)) for name, values in _variables(frames)]
        held += [(None, [each]) for each in count(tensors)]
        holders = [_holder(name, found) for name, found in held if found]
    files = [frame.f_code.co_filename for frame, _ in frames]
    stack = [
        traceback.FrameSummary(each.f_code.co_filename, line, each.f_code.co_name) for each, line in frames
    ]
    phase: StepPhase = "optimizer" if any(map(_OPTIMIZER.search, files)) else "forward"
    phase = "backward" if any(each.name == "_engine_run_backward" for each in stack) else phase
    is_compiled = any(map(_GENERATED_CODE.search, files))
    largest_first = tuple(sorted(holders, key=lambda each: -each.nbytes))
    found = OutOfMemory(str(device), asked, phase, user_source(stack), is_compiled, *roles, largest_first)
    if device.type != "cuda":
        return found
    (free, capacity), reserved = torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
    return replace(
        found,
        allocated=torch.cuda.memory_allocated(device),
        reserved=reserved,
        used_by_others=0 if free > (asked or 0) else capacity - free - reserved,  # else they are no cause
        capacity=int(capacity * torch.cuda.get_per_process_memory_fraction(device)),
    )


def _variables(frames: Frames) -> Iterator[tuple[str, list[Any]]]:
    """The user's variables, innermost first, each with its value and what that directly contains."""
    for frame in dict.fromkeys(frame for frame, _ in reversed(frames) if is_users(frame.f_code.co_filename)):
        for name, value in [*calls.variables_of(frame).items(), *frame.f_globals.items()]:
            items = value.values() if issubclass(type(value), dict) else ()
            if name.isidentifier() and not _DYNAMO_VARIABLE.match(name):
                yield name, [value, *(value if type(value) in (list, tuple) else items)]


def _holder(name: str | None, found: list[tuple[int, Tensor]]) -> Holder:
    _, largest = max(found, key=lambda each: each[0])
    described = tensor_type(str(largest.dtype).removeprefix("torch."), largest.shape)
    histories = sum(not tensor.is_leaf for _, tensor in found)
    return Holder(name, sum(nbytes for nbytes, _ in found), described, len(found), histories)
