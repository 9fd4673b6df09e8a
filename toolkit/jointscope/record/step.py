"""One training step: forward, the loss, and a backward that stops at the caller's tensors."""

import functools
import statistics
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jointscope.fx.objects import map_tensors, tensors_in
from jointscope.internals import autograd
from jointscope.measure import memory, timer
from jointscope.record.state import State

_TIMED_ROUNDS = 5


@dataclass(frozen=True)
class Result:
    """`gradients` are by the id of the caller's tensor. Drop it before the next step."""

    output: Any
    differentiated: bool
    gradients: dict[int, Tensor]


@dataclass(frozen=True)
class Step:
    """With `weighted`, the loss weighs outputs at random: a sum cancels in softmax and the norms."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Callable[[Any], Tensor] | None
    weighted: bool = False

    def keep_state(self, stack: ExitStack) -> State:
        return State(stack, [*self.args, *self.kwargs.values()], [self.fn, self.loss])

    def run(self, state: State) -> Result:
        state.reset_gradients()
        torch.clear_autocast_cache()  # its casts belong to an earlier graph
        first_number = autograd.next_sequence_number()
        originals: dict[int, int] = {}

        @functools.cache
        def without_history(tensor: Tensor) -> Tensor:
            if tensor.is_leaf or not torch.is_grad_enabled():
                return tensor
            leaf = tensor.detach().requires_grad_()
            originals[id(leaf)] = id(tensor)
            return _stand_in(leaf, tensor)

        args, kwargs = map_tensors((self.args, self.kwargs), without_history)
        output = self.fn(*args, **kwargs)
        loss = self._loss(output)
        if loss is None or not loss.requires_grad:
            return Result(output, False, state.gradients())
        found = self._backward(loss, first_number, state)
        known = {
            originals.get(id(leaf), id(leaf)): each
            for leaf, each in found
            if id(leaf) in originals or leaf in state
        }
        return Result(output, True, state.gradients() | known)

    def measure(self) -> tuple[int | None, float]:
        """Peak bytes and seconds after a warm-up. On a GPU, the time leaves out launch overhead."""
        with ExitStack() as stack:
            state = self.keep_state(stack)
            self.run(state)
            state.reset_gradients()
            with memory.peak_on(state.device) as peak:
                self.run(state)
            times = timer.seconds(lambda: self.run(state), state.device, _TIMED_ROUNDS)
        return peak.nbytes, statistics.median(times)

    def _backward(self, loss: Tensor, first_number: int, state: State) -> list[tuple[Tensor, Tensor]]:
        leaves, older = autograd.graph_ends(loss, first_number)
        # Not through `state`, which would hold on to those that the step itself made.
        set_aside = [(leaf, leaf.grad) for leaf in leaves if leaf not in state]
        for leaf, _ in set_aside:
            leaf.grad = None
        try:
            gradients: Any
            if older:  # running into the caller's graph would free it
                gradients = torch.autograd.grad(loss, [*leaves, *older], allow_unused=True)  # type: ignore[arg-type]
            else:
                loss.backward()
                gradients = [leaf.grad for leaf in leaves]
            return [(leaf, each) for leaf, each in zip(leaves, gradients, strict=False) if each is not None]
        except RuntimeError as error:
            # A whole training step returns a loss whose backward it has run itself.
            if self.loss or "backward through the graph a second time" not in str(error):
                raise
            return []
        finally:
            for leaf, gradient in set_aside:
                leaf.grad = gradient

    def _loss(self, output: Any) -> Tensor | None:
        if self.loss is None:
            return _default_loss(output, self.weighted)
        loss = self.loss(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"loss must return a tensor with one element, not {got}. End it with .sum().")
        return loss


def noise_like(tensor: Tensor, seed: int, dtype: torch.dtype | None = None) -> Tensor:
    """The same numbers whatever `tensor`'s layout, and no global generator is touched."""
    # Far from the seeds that people use, or the noise would repeat their own random inputs.
    generator = torch.Generator(tensor.device).manual_seed(0x5EED_0000 + seed)
    return torch.randn(tensor.shape, generator=generator, device=tensor.device).to(dtype or tensor.dtype)


def _default_loss(output: Any, weighted: bool) -> Tensor | None:
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = (
        [named]
        if isinstance(named, Tensor)
        else [*tensors_in(output)] or tensors_in(getattr(output, "__dict__", ()))
    )
    terms = [
        (tensor * noise_like(tensor, at) if weighted and tensor.dim() and not tensor.is_nested else tensor)
        .sum()
        .real
        for at, tensor in enumerate(tensors)
        if tensor.requires_grad
    ]
    return functools.reduce(torch.add, terms) if terms else None


def _stand_in(leaf: Tensor, tensor: Tensor) -> Tensor:
    """Stands for an argument that is part of the caller's autograd graph."""
    stand_in = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=leaf.device)
    # Not a leaf, so that the step may still change it in place.
    stand_in = leaf.view_as(leaf) if 0 in leaf.stride() else stand_in.copy_(leaf)
    vars(stand_in).update(vars(tensor))  # mark_dynamic leaves its marks here
    return stand_in
