"""A stack of blocks to train under memory=, and an account of what is allocated that does not use ours."""

import weakref
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn

from jointscope.internals import dispatch

MIB = 2**20
ROWS = 2048


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Stack(nn.Module):
    def __init__(self, layers=6, width=64, has_break=False):
        super().__init__()
        self.stem = nn.Linear(8, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(layers))
        self.has_break = has_break

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers[:2]:
            x = layer(x)
        if self.has_break:
            torch._dynamo.graph_break()
        for layer in self.layers[2:]:
            x = layer(x)
        return x.square().mean()


def build(how, compile_fn, device="cpu", **sizes):
    """The model, and what to call. `how` is "whole", "blocks" or "break"."""
    torch.manual_seed(0)
    model = Stack(has_break=how == "break", **sizes).to(device)
    if how != "blocks":
        return model, compile_fn(model)
    for at, layer in enumerate(model.layers):
        model.layers[at] = compile_fn(layer)
    return model, model


def train(model, step, steps=6, accumulation=1, rows=ROWS, optimizer=None, after_step=lambda: None):
    """Returns the losses."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    device = next(model.parameters()).device
    losses = []
    for number in range(steps):
        for _ in range(accumulation):
            loss = step(torch.randn(rows[number] if isinstance(rows, list) else rows, 8).to(device))
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        after_step()
    return losses


class Account:
    """The peak of each step. On the CPU it follows each op's results, so it sees nothing of Inductor's."""

    def __init__(self, device):
        self.peaks = []
        self._is_gpu = device == "cuda"
        self._alive = {}
        self._peak = 0

    def add(self, result):
        for each in result if isinstance(result, tuple | list) else [result]:
            if (
                type(each) is torch.Tensor
                and each.is_cpu
                and id(its := each.untyped_storage()) not in self._alive
            ):
                self._alive[id(its)] = its.nbytes()
                weakref.finalize(its, self._alive.pop, id(its))
        self._peak = max(self._peak, sum(self._alive.values()))

    def end_step(self):
        self.peaks.append(torch.cuda.max_memory_allocated() if self._is_gpu else self._peak)
        self.restart()

    def restart(self):
        self._peak = 0
        if self._is_gpu:
            torch.cuda.reset_peak_memory_stats()


@contextmanager
def account(device="cpu"):
    """Make the model inside it."""
    (found := Account(device)).restart()
    with dispatch.ResultObserver(found.add if device == "cpu" else lambda result: None):
        yield found
