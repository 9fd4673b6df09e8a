"""Models and loops for the tests of profile=."""

import torch
from torch import nn
from torch.nn import functional

import jointscope as js


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        hidden = self.up(x).relu()
        squared = hidden * hidden
        return x + self.down(squared)


class Stack(nn.Module):
    """Its layers are alike, so they share kernels. The layer at `heavy` gets `factor` times the rows."""

    def __init__(self, width=32, heavy=None, factor=8, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers = nn.ModuleList(Block(width) for _ in range(3))
        self.heavy, self.factor, self.call = heavy, factor, call

    def forward(self, x):
        for at, layer in enumerate(self.layers):
            rows = len(x)
            x = self.call(layer, x.repeat(self.factor, 1) if at == self.heavy else x)[:rows]
        return x.square().mean()


class Classifier(nn.Module):
    def __init__(self, returns=lambda loss, logits: (loss, logits)):
        super().__init__()
        self.head, self.returns = nn.Linear(16, 4096), returns

    def forward(self, x, labels):
        logits = self.head(x)
        return self.returns(functional.cross_entropy(logits, labels), logits)


def train(model, x, steps=6, accumulate=1, optimizer=None, profile=True):
    """The run, and each step's loss."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    losses = []
    with js.watch(profile=profile) as run:
        for _ in range(steps):
            for _ in range(accumulate):
                loss = model(x)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach().clone())
    return run, losses


def flops_by(profile, key):
    totals = {}
    for span in profile.spans:
        if span.flops:
            totals[key(span)] = totals.get(key(span), 0) + span.flops
    return totals
