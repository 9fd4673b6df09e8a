"""Records real calls of autograd.Functions as `Sample`s, which can be rerun on copies of their inputs.

The copies lie in oversized buffers (`padded_copy`), so a kernel that assumes wrong strides stays in bounds.
"""

import copy
import functools
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jointscope.checks.layouts import padded_copy
from jointscope.checks.numerics import seed_everything
from jointscope.checks.tracer import Tracer
from jointscope.fx.objects import map_tensors, tensors_in
from jointscope.fx.sources import argument_name, last_return, user_source
from jointscope.internals import autograd
from jointscope.internals.patches import function_calls
from jointscope.internals.patches.function_calls import FunctionClass
from jointscope.record.state import State
from jointscope.record.step import noise_like


@dataclass(frozen=True)
class Call:
    """A forward that has run, and awaits its backward."""

    args: tuple[Any, ...]
    returned: tuple[Any, ...]
    ctx: Any

    @property
    def outputs(self) -> list[Tensor]:
        """Those that take a gradient."""
        return [each for each in self.returned if isinstance(each, Tensor) and each.grad_fn is self.ctx]

    def cotangents(self, seed: int) -> list[Tensor]:
        return [noise_like(output, 100 * seed + at) for at, output in enumerate(self.outputs)]


class Sample:
    def __init__(self, function: FunctionClass, args: tuple[Any, ...], state: State) -> None:
        self.function = function
        self.name = function_calls.function_name(function)
        self.source = user_source(function_calls.current_stack())
        backward = function_calls.user_backward(function)
        self.return_line = last_return(backward) or self.source
        self.backward_name = getattr(inspect.unwrap(backward), "__name__", "backward")
        self.args = map_tensors(args, functools.partial(_snapshot, state))
        self.differentiable = [
            at for at, each in enumerate(args) if isinstance(each, Tensor) and each.requires_grad
        ]
        firsts = {id(each): at for at, each in reversed(list(enumerate(args))) if isinstance(each, Tensor)}
        # For a tensor that is passed twice, where it first appears.
        self.first_positions = [firsts.get(id(each), at) for at, each in enumerate(args)]
        self._device = next(tensors_in(args)).device.type
        self._autocast = (
            torch.get_autocast_dtype(self._device) if torch.is_autocast_enabled(self._device) else None
        )

    def in_float32(self) -> "Sample":
        """The same call in float32 without autocast. Noise moves its inputs off kinks and ties."""
        wide = copy.copy(self)
        wide._autocast = None
        wide.args = tuple(
            each * (1 + 2**-10 * noise_like(each, 2000 + at)) if at in self.differentiable else each
            for at, each in enumerate(map_tensors(self.args, upcast))
        )
        return wide

    def argument_name(self, position: int) -> str:
        forward = self.function.forward
        takes_ctx = self.function.setup_context is torch.autograd.Function.setup_context
        return argument_name(functools.partial(forward, None) if takes_ctx else forward, position)

    def fresh_arguments(
        self, in_float32: bool = False, replaced: dict[int, Tensor] | None = None
    ) -> tuple[Any, ...]:
        """Those that need a gradient are not leaves, so forward may change them in place."""
        args = []
        for at, value in enumerate(self.args):
            value = map_tensors((replaced or {}).get(at, value), upcast if in_float32 else lambda each: each)
            if at in self.differentiable:
                value = value.detach().requires_grad_()
            args.append(map_tensors(value, padded_copy))
        return tuple(args)

    def autocast(self, enabled: bool = True) -> torch.autocast:
        return torch.autocast(self._device, self._autocast, enabled and self._autocast is not None)

    def forward(
        self,
        in_float32: bool = False,
        replaced: dict[int, Tensor] | None = None,
        tracer: Tracer | None = None,
    ) -> Call:
        with ExitStack() as stack, torch.enable_grad(), self.autocast(not in_float32):
            args = self.fresh_arguments(in_float32, replaced)
            seed_everything(0)
            if tracer:
                tracer.watch(stack)
            returned = self.function.apply(*args)
        returned = returned if isinstance(returned, tuple) else (returned,)
        # Without a ctx, `object()` matches no grad_fn in `Call.outputs`, as None would.
        return Call(args, returned, function_calls.ctx_of(returned) or object())

    def backward(
        self,
        call: Call,
        cotangents: Sequence[Tensor],
        tracer: Tracer | None = None,
        keep_layout: bool = False,
    ) -> dict[int, Tensor]:
        """The gradient of each differentiable argument, as autograd would pass it on."""
        copies = cotangents if keep_layout else map(padded_copy, cotangents)
        given = dict(zip(map(id, call.outputs), copies, strict=True))
        given |= {
            id(each): torch.zeros_like(each)
            for each in call.returned
            if isinstance(each, Tensor) and id(each) not in given
        }
        incoming = [given.get(id(each)) for each in call.returned]
        with ExitStack() as stack, torch.no_grad(), self.autocast(False):
            if tracer:
                tracer.watch(stack)
            returned = call.ctx.apply(*incoming)
        returned = returned if isinstance(returned, tuple) else (returned,)
        return {
            at: torch.zeros_like(call.args[at])
            if returned[at] is None
            else returned[at].sum_to_size(call.args[at].shape).detach().clone()
            for at in self.differentiable
        }


def _snapshot(state: State, tensor: Tensor) -> Tensor:
    """A parameter that `state` will restore is not copied. One that FSDP has just gathered is."""
    base = autograd.base_of(tensor)
    is_restored = type(base) is torch.nn.Parameter and state.has_values_of(base)
    return tensor.detach() if is_restored else padded_copy(tensor.detach())


def upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def collect_samples(stack: ExitStack, state: State) -> tuple[list[Sample], list[str]]:
    """Samples the first call of each Function for each input signature. The second list names the rest."""
    samples: list[Sample] = []
    repeats: list[str] = []
    seen: set[object] = set()

    def describe(value: Any) -> object:
        if isinstance(value, Tensor):
            return value.shape, value.dtype, value.requires_grad, value.is_contiguous()
        return value if isinstance(value, bool | int | float | str) else type(value)

    def report(function: FunctionClass, args: tuple[Any, ...]) -> None:
        if any(isinstance(each, Tensor) and each.requires_grad for each in args):
            kind = function, *map(describe, args)
            if kind not in seen:
                seen.add(kind)
                samples.append(Sample(function, args, state))
            elif not function_calls.is_in_backward():  # where a checkpoint repeats the same call
                repeats.append(function_calls.function_name(function))

    function_calls.on_each_call(stack, report)
    return samples, repeats
