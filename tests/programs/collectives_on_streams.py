"""Collectives on random streams. Under torchrun, each rank picks other streams, and saves its results."""

import contextlib
import random
import sys
import time

import torch
from torch import distributed
from torch.distributed import _functional_collectives as collectives

from programs.streams import annotated, new_streams, results


def exchanges(seed, streams):
    """Six independent collectives whose waits come late. Only their order pairs them among the ranks."""
    choose = random.Random(seed)
    stages = [[choose.choice([None, *streams]) for _ in range(3)] for _ in range(6)]

    ranks, ops = distributed.get_world_size(), torch.ops._c10d_functional
    launches = [
        lambda part: ops.all_reduce(part, "sum", "0"),
        lambda part: ops.all_gather_into_tensor(part, ranks, "0"),
        lambda part: ops.all_to_all_single(part, *[[len(part) // ranks] * ranks] * 2, "0"),
    ]

    def on(stream):
        return contextlib.nullcontext() if stream is None else stream

    def fn(x):
        pending, totals = [], []
        for at, (sender, _, _) in enumerate(stages):
            with on(sender):
                pending.append(launches[at % 3]((x + at).sin()))
                # These are as large as what is being sent, so Inductor could give them its memory.
                totals.append((x + 2 * at) @ x @ x)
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
            expected = results(exchanges(seed, []), args)
            for is_late in (False, rank == 0, rank == 1):  # the other rank then runs ahead of its transfers
                time.sleep(0.2 * is_late)
                pairs.append((results(compiled, args), expected))
    torch.save(pairs, f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
