"""js.graphed beside its peers, and what watching a replay costs: python tests/bench/graphed.py"""

import argparse
import copy
import itertools
import math
import operator
import statistics
import sys
import time
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import jointscope as js
from programs.streams import Towers
from workloads import as_cuda_graph, gpt2, interleaved


def stepper(model, loss):
    parameters = list(model.parameters())

    def step(x):
        for parameter in parameters:
            parameter.grad = None
        value = loss(model(x))
        value.backward()
        return value

    return step


def compare(model, x, loss, by_hand):
    trees = stepper(torch.compile(copy.deepcopy(model), mode="reduce-overhead"), loss)
    ours = js.graphed(stepper(js.compile(copy.deepcopy(model), streams="auto"), loss))
    plain = stepper(torch.compile(copy.deepcopy(model)), loss)
    steps = {"reduce-overhead": lambda: trees(x), "Inductor": lambda: plain(x), "js.graphed": lambda: ours(x)}
    for step in [*steps.values()] * 4:
        step()
    # Last, since the others free the cuBLAS workspaces that this graph points to when they record.
    graph = as_cuda_graph(by_hand, lambda model: loss(model(x)))
    times = interleaved(steps | {"captured by hand": graph.replay})
    for name, each in times.items():
        median = statistics.median(each)
        ratio = median / statistics.median(times["js.graphed"])
        print(
            f"  {name:18} {median:8.1f} µs ({min(each):.1f} to {max(each):.1f}), ratio {ratio:.2f}",
            flush=True,
        )


def towers():
    model = Towers().to("cuda", torch.bfloat16)
    by_hand = copy.deepcopy(model)
    by_hand.streams = [torch.cuda.Stream() for _ in model.towers]
    compare(model, torch.randn(128, 512, device="cuda", dtype=torch.bfloat16), torch.sum, by_hand)


def gpt2_at(batch):
    model, tokens, loss = gpt2(batch)
    compare(model, tokens, loss, torch.compile(copy.deepcopy(model)))


def watching():
    def trees(fn):
        return torch.compile(fn, mode="reduce-overhead")

    x = torch.ones(8, device="cuda")
    first, *others = (torch.nn.Parameter(x.clone()) for _ in range(6))
    infer, loss = trees(lambda x: x.sin()), trees(lambda p: p.sin().sum())
    branches = itertools.cycle(others)

    def marked():
        torch.compiler.cudagraph_mark_step_begin()
        infer(x)

    def train(parameter):
        parameter.grad = None
        loss(parameter).backward()

    def microseconds(step, calls):
        start = time.perf_counter()
        for _ in range(calls):
            step()
        return 1e6 * (time.perf_counter() - start) / calls

    def in_yardsticks(step):
        """A shared host's speed drifts by more than is measured here, so steps take turns with eager ops."""
        times = [(microseconds(step, 1), microseconds(lambda: x.cos().sum().neg(), 1)) for _ in range(32)]
        own, yardsticks = zip(*times, strict=True)
        return statistics.mean(own) / statistics.median(yardsticks), statistics.median(yardsticks)

    def block(step, replays):
        """The mean over 1,024 replays, which takes in all that `watch` does only now and then."""
        parts = [in_yardsticks(step) for _ in range(32 // replays)]
        return tuple(map(statistics.mean, zip(*parts, strict=True)))

    loops = {
        "inference": (lambda: infer(x), 1),
        "training": (lambda: train(first), 2),
        "training with accumulation": (lambda: loss(first).backward(), 2),
        "training in a tree of six branches": (lambda: train(next(branches)), 2),
        # Last, since torch begins no step of its own accord once one has been marked.
        "marked steps": (marked, 1),
    }
    for name, (step, replays) in loops.items():
        first.grad, blocks = torch.zeros_like(x), {js.watch: [], nullcontext: []}
        for context in [js.watch, nullcontext, nullcontext, js.watch] * 16:
            # Handing backward to another thread varies by more than what is measured here.
            with context(), torch.autograd.set_multithreading_enabled(False):
                microseconds(step, 20)
                blocks[context].append(block(step, replays))
        unit = statistics.median(yardstick for _, yardstick in blocks[nullcontext]) / replays
        watched, plain = ([ratio * unit for ratio, _ in each] for each in blocks.values())
        added = sorted(map(operator.sub, watched, plain))
        low, high = (added[len(added) // 2 + sign * math.isqrt(len(added))] for sign in (-1, 1))
        print(
            f"  {name}: a replay takes {statistics.median(plain):.1f} µs, and "
            f"{statistics.median(added):.1f} µs more under watch (95% interval {low:.1f} to {high:.1f})",
            flush=True,
        )
    with js.watch() as run:
        microseconds(marked, 90_000)
        tracemalloc.start()
        microseconds(marked, 10_000)
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    print(
        f"  {run.cudagraphs.steps:,} steps, {len(run.cudagraphs.events)} events; "
        f"the last 10,000 left {grown:,} bytes"
    )


if __name__ == "__main__":
    workloads = {
        "towers": towers,
        "gpt2-1": lambda: gpt2_at(1),
        "gpt2-16": lambda: gpt2_at(16),
        "watch": watching,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=workloads, nargs="+", default=workloads)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for workload in parser.parse_args().only:
        print(workload, flush=True)
        torch.compiler.reset()
        workloads[workload]()
