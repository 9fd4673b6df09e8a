"""One training step: forward, the loss, and a backward that stops at the caller's tensors."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jointscope.internals import autograd
from jointscope.record.nests import tensors_in, with_tensors
from jointscope.record.state import State


@dataclass(frozen=True)
class Step:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Callable[[Any], Tensor] | None

    def run(self, state: State) -> bool:
        """Returns whether there was anything to differentiate."""
        state.reset_gradients()
        first_number = autograd.next_node_number()
        args, kwargs = with_tensors((self.args, self.kwargs), functools.cache(_without_history))
        loss = self._loss(self.fn(*args, **kwargs))
        if loss is None or not loss.requires_grad:
            return False
        leaves, older = autograd.graph_ends(loss, first_number)
        # Not through `state`, which would hold on to those that the step itself made.
        gradients = [(leaf, leaf.grad) for leaf in leaves if leaf not in state]
        for leaf, _ in gradients:
            leaf.grad = None
        try:
            if older:  # running into the caller's graph would free it
                torch.autograd.grad(loss, [*leaves, *older], allow_unused=True)  # type: ignore[arg-type]
            else:
                loss.backward()
        except RuntimeError as error:
            # A whole training step returns a loss whose backward it has run itself.
            if self.loss or "backward through the graph a second time" not in str(error):
                raise
        finally:
            for leaf, gradient in gradients:
                leaf.grad = gradient
        return True

    def _loss(self, output: Any) -> Tensor | None:
        if self.loss is None:
            return _default_loss(output)
        loss = self.loss(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"loss must return a tensor with one element, not {got}. End it with .sum().")
        return loss


def _default_loss(output: Any) -> Tensor | None:
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = (
        [named]
        if isinstance(named, Tensor)
        else [*tensors_in(output)] or tensors_in(getattr(output, "__dict__", ()))
    )
    terms = [tensor.sum().real for tensor in tensors if tensor.requires_grad]
    return functools.reduce(torch.add, terms) if terms else None


def _without_history(tensor: Tensor) -> Tensor:
    """A stand-in for an argument that is part of the caller's autograd graph."""
    if tensor.is_leaf or not torch.is_grad_enabled():
        return tensor
    leaf = tensor.detach().requires_grad_()
    stand_in = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=leaf.device)
    # Not a leaf, so that the step may still change it in place.
    stand_in = leaf.view_as(leaf) if 0 in leaf.stride() else stand_in.copy_(leaf)
    vars(stand_in).update(vars(tensor))  # mark_dynamic leaves its marks here
    return stand_in
