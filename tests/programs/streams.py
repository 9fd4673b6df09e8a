"""Steps with several streams, and ways to see where their kernels ran."""

import contextlib
import random

import torch
from torch import nn

import jointscope as js
from programs.small import leaf


def annotated(fn, backend="aot_eager", **options):
    return js.compile(fn, backend=backend, streams="annotated", fullgraph=True, **options)


def new_streams(device, number=2):
    return [torch.Stream(device=device) for _ in range(number)]


def twice(device):
    """The same sum on two streams, with no waits at all."""

    def fn(x, y):
        first = torch.Stream(device=device)
        second = torch.Stream(device=device)
        with first:
            y0 = 2 * x + y
        with second:
            z = 2 * x + y
        return y0, z

    return fn, (leaf(4, 4, device=device), leaf(4, 4, device=device))


def fan_out(delay=lambda tensor: tensor):
    """Forward is in order. In backward, two streams read the one gradient that a third makes."""
    north, south, junction = (torch.cuda.Stream() for _ in range(3))

    def fn(u, v):
        caller = torch.cuda.current_stream()
        north.wait_stream(caller)
        south.wait_stream(caller)
        with torch.cuda.stream(north):
            p = delay(u.tanh())
        with torch.cuda.stream(south):
            q = delay(v.sigmoid())
        junction.wait_stream(north)
        junction.wait_stream(south)
        with torch.cuda.stream(junction):
            joined = delay((p + q).sin())
        caller.wait_stream(junction)
        return joined

    return fn, (leaf(64, 64, device="cuda"), leaf(64, 64, device="cuda"))


def side_branch():
    aside = torch.cuda.Stream()

    def fn(x, gate_weight, value_weight):
        caller = torch.cuda.current_stream()
        aside.wait_stream(caller)
        with torch.cuda.stream(aside):
            gate = (x @ gate_weight).sigmoid()
        value = (x @ value_weight).tanh()
        caller.wait_stream(aside)
        return (gate * value).sum()

    return fn, tuple(leaf(64, 64, device="cuda") for _ in range(3))


def running_average():
    """An input is updated on a side stream, which is forked and joined as it should be."""
    aside = torch.cuda.Stream()

    def fn(x, average):
        loss = x.square().sum()
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):
            average.mul_(0.9).add_(1.0)
        torch.cuda.current_stream().wait_stream(aside)
        return loss

    return fn, (leaf(8, device="cuda"), torch.ones(1024, device="cuda"))


def random_program(seed, streams, length=8):
    """Ops on random streams, with no waits. With `None` for each stream, it is its own reference."""
    choose = random.Random(seed)
    ops = [
        lambda a, b: a * b,
        lambda a, b: a + b,
        lambda a, b: 2 * a,
        lambda a, b: a + 1,
        lambda a, b: a.sin(),
        lambda a, b: a.t() - b,
        lambda a, b: (a @ b).tanh(),
        lambda a, b: a.detach() * b,
        lambda a, b: torch.cat(a.chunk(2)[::-1]),
        lambda a, b: a.clone().mul_(b.sigmoid()),
    ]
    steps = [
        (
            choose.choice(ops),
            choose.randrange(2 + at),
            choose.randrange(2 + at),
            choose.choice([None, *streams]),
        )
        for at in range(length)
    ]

    def fn(x, y):
        values = [x, y]
        for op, first, second, stream in steps:
            with contextlib.nullcontext() if stream is None else stream:
                values.append(op(values[first], values[second]))
        return tuple(values[-3:])

    return fn


class Towers(nn.Module):
    def __init__(self, towers=8, layers=6, width=512, streams=None):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.ParameterList(torch.randn(width, width) * (2 / width) ** 0.5 for _ in range(layers))
            for _ in range(towers)
        )
        self.streams = streams

    def forward(self, x):
        if not self.streams:
            return sum(self.tower(weights, x) for weights in self.towers)
        caller, results = torch.cuda.current_stream(), []
        for weights, stream in zip(self.towers, self.streams, strict=True):
            stream.wait_stream(caller)
            with torch.cuda.stream(stream):
                results.append(self.tower(weights, x))
        for stream in self.streams:
            caller.wait_stream(stream)
        return sum(results)

    @staticmethod
    def tower(weights, x):
        for weight in weights:
            x = nn.functional.gelu(x @ weight)
        return x


def results(fn, args):
    """The outputs, the gradients and the inputs after one step on copies of `args`."""
    copies = [arg.detach().clone().requires_grad_(arg.requires_grad) for arg in args]
    outputs = fn(*copies)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if terms := [output.square().sum() for output in outputs if output.requires_grad]:
        sum(terms).backward()
    return outputs, [torch.zeros_like(copy) if copy.grad is None else copy.grad for copy in copies], copies


def streams_used(work):
    """What `work` returns, and on how many streams the profiler saw it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = work()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    return result, len({event.device_resource_id() for event in events if event.device_type().name == "CUDA"})
