"""Collectives on random streams. Under torchrun, each rank picks other streams, and saves its results."""

import contextlib
import random
import sys

import torch
from torch import distributed
from torch.distributed import _functional_collectives as collectives

from programs.streams import annotated, new_streams, results


def exchanges(seed, streams):
    """Six independent sums over the ranks. They have one shape, so only their order pairs them."""
    choose = random.Random(seed)
    stages = [[choose.choice([None, *streams]) for _ in range(3)] for _ in range(6)]

    def on(stream):
        return contextlib.nullcontext() if stream is None else stream

    def fn(x):
        pending, totals = [], []
        for at, (sender, _, _) in enumerate(stages):
            with on(sender):
                part = (x + at).sin()
                pending.append(torch.ops._c10d_functional.all_reduce(part, "sum", "0"))
        for sent, (_, waiter, reader) in zip(pending, stages, strict=True):
            with on(waiter):
                arrived = collectives.wait_tensor(sent)
            with on(reader):
                totals.append(arrived @ x)
        return tuple(totals)

    return fn


def main(folder, *backends):
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    torch.manual_seed(rank)
    args = (torch.randn(64, 64, dtype=torch.float64, requires_grad=True),)
    pairs = []
    for backend in backends:
        for seed in range(rank, 6, 2):
            torch.compiler.reset()
            compiled = annotated(exchanges(seed, new_streams("cpu", 3)), backend)
            pairs.append((results(compiled, args), results(exchanges(seed, []), args)))
    torch.save(pairs, f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
