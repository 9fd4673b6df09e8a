"""Small programs, and independent measurements, that several tests share."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 32)
        self.down = nn.Linear(32, 8)

    def forward(self, x):
        hidden = self.up(x).tanh()
        return x + self.down(hidden)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return 3 * x * x * gradient


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, errors):
        ctx.save_for_backward(errors.sign())
        return errors.abs().sum()

    @staticmethod
    def backward(ctx, scale):
        (signs,) = ctx.saved_tensors
        if scale == 1:
            return signs
        return signs * scale


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, device=device, requires_grad=True)


def codes(run):
    return [finding.code for finding in run.findings]


def finding(run, code):
    (found,) = [finding for finding in run.findings if finding.code == code]
    return found


def ops(graph):
    return [node for node in graph.nodes if node.computes]


def probe_saved_bytes(step, not_activations):
    """The bytes that autograd is handed in one call of `step`, each storage once."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = step()
    for tensor in not_activations:
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    del output
    return sum(storages.values())
