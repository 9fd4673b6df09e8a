"""A deep residual MLP to plan memory for, the measures of a step, and a chain for the solver."""

import itertools
import random

import torch
import torch.nn.functional as F

from jointscope.passes.plan.problem import Problem, Stage, Value

MIB = 2**20


def residual(x, *weights):
    for up, down in zip(weights[::2], weights[1::2], strict=True):
        x = x + F.gelu(x @ up) @ down
    return x.square().mean()


def arguments(device="cpu", layers=8, rows=4096):
    shapes = [(32, 128), (128, 32)] * layers
    weights = ((torch.randn(shape, device=device) / 16).requires_grad_() for shape in shapes)
    return torch.randn(rows, 32, device=device), *weights


def allocators_peak(step, device):
    step()
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        step()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


def gradients(fn, given):
    return torch.autograd.grad(fn(*given), given[1:])


def chain(seed, length, copy_seconds=None, period=None):
    """Each value is made from the one before, and backward reads them last to first."""
    chance = random.Random(seed)
    kinds = [(1000 * chance.randint(1, 6), chance.uniform(1, 9) / 1000) for _ in range(period or length)]
    values = [
        Value(
            size,
            min(at + 1, length - 1),
            0.0,
            cost,
            copy_seconds,
            sources=(at - 1,) * bool(at),
            reads=[length - 1 - at],
        )
        for at, (size, cost) in enumerate(itertools.islice(itertools.cycle(kinds), length))
    ]
    for at, value in enumerate(values):
        value.signature = at % (period or length)
    return Problem(
        values, [Stage(0.005, 0, 0, 0) for _ in values], [0] * (length + 1), [0.005] * length + [0.0]
    )
