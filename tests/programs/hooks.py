"""Steps whose gradients tell what a saved-tensor hook did."""

from contextlib import nullcontext

import torch

from programs.small import leaf

# With this pair the gradient tells how often it was applied.
HALVED = (lambda x: x / 2, lambda x: x)


def gradients(fn, *args):
    return torch.autograd.grad(fn(*args), [each for each in args if each.requires_grad])


def error(got, expected):
    got, expected = (torch.cat([each.flatten().float() for each in side]) for side in (got, expected))
    return ((got - expected).norm() / expected.norm()).item()


def chain(x, *weights):
    for w in weights:
        x = (x @ w).sin()
    return x.sum()


def chain_arguments(device="cpu"):
    return torch.randn(2048, 64, device=device), *(
        (leaf(64, 64, device=device) / 8).detach().requires_grad_() for _ in range(8)
    )


def squared(x, w):
    return (x @ w).square().sum() / 2


def factor(step, context=None):
    """By which the hooks scale the one saved activation."""
    x, w = leaf(3, 3), torch.randn(3, 3)
    with context or nullcontext():
        output = step(x, w)
    return round((torch.autograd.grad(output, x)[0] / (x @ w @ w.t())).median().item(), 3)
