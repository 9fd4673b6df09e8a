"""A deep residual MLP to plan memory for, and the measures of a step."""

import torch
import torch.nn.functional as F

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
