"""Runs one training step: forward, the loss, and a backward that stays out of the caller's own graph."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jointscope.fx.objects import map_tensors, tensors_in
from jointscope.internals import autograd
from jointscope.record.state import HostCopies, State


@dataclass(frozen=True)
class Result:
    """`gradients` is keyed by the id of the caller's tensor. It holds memory, so drop it between steps."""

    output: Any
    differentiated: bool
    gradients: dict[int, Tensor]
    copies: dict[int, Tensor]  # what the step got in place of the arguments that have a history


@dataclass(frozen=True)
class Step:
    """With `weighted`, outputs get random weights: a plain sum has no gradient through softmax or a norm."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Callable[[Any], Tensor] | None
    weighted: bool = False
    host_copies: HostCopies | None = None

    def keep_state(self, stack: ExitStack) -> State:
        return State(stack, [*self.args, *self.kwargs.values()], [self.fn, self.loss], self.host_copies)

    def run(self, state: State, resets_gradients: bool = True) -> Result:
        if resets_gradients:
            state.reset_gradients()
        torch.clear_autocast_cache()  # cached weight casts belong to the previous step's autograd graph
        first_seq_nr = autograd.next_sequence_number()
        originals: dict[int, int] = {}
        copies: dict[int, Tensor] = {}

        @functools.cache
        def without_history(tensor: Tensor) -> Tensor:
            if tensor.is_leaf or not torch.is_grad_enabled():
                return tensor
            leaf = tensor.detach().requires_grad_()
            originals[id(leaf)] = id(tensor)
            return copies.setdefault(id(tensor), _non_leaf_copy(leaf, tensor))

        args, kwargs = map_tensors((self.args, self.kwargs), without_history)
        output = self.fn(*args, **kwargs)
        loss = self._loss(output)
        if loss is None or not loss.requires_grad:
            return Result(output, False, state.gradients(), copies)
        with ExitStack() as stack:  # a training loop has left autocast by now
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            torch.clear_autocast_cache()
            found = self._backward(loss, first_seq_nr, state)
        known = {
            originals.get(id(leaf), id(leaf)): each
            for leaf, each in found
            if id(leaf) in originals or leaf in state
        }
        return Result(output, True, state.gradients() | known, copies)

    def _backward(self, loss: Tensor, first_seq_nr: int, state: State) -> list[tuple[Tensor, Tensor]]:
        leaves, older = autograd.graph_boundary(loss, first_seq_nr)
        # `state.keep` would do this too, but would keep alive the leaves that the step itself created.
        earlier_gradients = [(leaf, leaf.grad) for leaf in leaves if leaf not in state]
        for leaf, _ in earlier_gradients:
            leaf.grad = None
        try:
            gradients: Any
            if older:  # backward() would go on into the caller's own autograd graph, and free it
                gradients = torch.autograd.grad(loss, [*leaves, *older], allow_unused=True)  # type: ignore[arg-type]
            else:
                loss.backward()
                gradients = [leaf.grad for leaf in leaves]
            return [(leaf, each) for leaf, each in zip(leaves, gradients, strict=False) if each is not None]
        except RuntimeError as error:
            # If `fn` is a whole training step, it has called backward() on the loss that it returns.
            if self.loss or "backward through the graph a second time" not in str(error):
                raise
            return []
        finally:
            for leaf, gradient in earlier_gradients:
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
    """Like `randn_like`, but independent of `tensor`'s strides and of the global RNG."""
    # Far from the seeds that people use, or the noise would repeat their own random inputs.
    generator = torch.Generator(tensor.device).manual_seed(0x5EED_0000 + seed)
    return torch.randn(tensor.shape, generator=generator, device=tensor.device).to(dtype or tensor.dtype)


def _default_loss(output: Any, weighted: bool) -> Tensor | None:
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(named, Tensor):
        output = named
    tensors = list(tensors_in(output)) or tensors_in(getattr(output, "__dict__", ()))
    terms = []
    for at, tensor in enumerate(tensors):
        if tensor.requires_grad:
            is_weighted = weighted and tensor.dim() and not tensor.is_nested
            terms.append((tensor * noise_like(tensor, at) if is_weighted else tensor).sum().real)
    return functools.reduce(torch.add, terms) if terms else None


def _non_leaf_copy(leaf: Tensor, tensor: Tensor) -> Tensor:
    """A replacement for the non-leaf argument `tensor`, whose gradient flows to `leaf` and no further."""
    copy = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=leaf.device)
    # Not a leaf, so that the step may still change it in place.
    copy = leaf.view_as(leaf) if 0 in leaf.stride() else copy.copy_(leaf)
    vars(copy).update(vars(tensor))  # mark_dynamic leaves its marks here
    return copy
