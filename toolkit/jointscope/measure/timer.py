"""Times anything from one kernel to a whole step: with CUDA events on a GPU, else by the wall clock."""

import time
from collections.abc import Callable

import torch

from jointscope.internals import profiling


def seconds(
    work: Callable[[], object], device: torch.device, rounds: int, prepare: Callable[[], object] = tuple
) -> list[float]:
    """Times `work` after one warm-up. `prepare` runs before each round, and is not timed.

    Launch overhead is left out on a GPU: it is kept busy until the host has queued all of `work`.
    """
    times = []
    launch_seconds = 0.0
    for _ in range(rounds + 1):
        prepare()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            stream = torch.cuda.current_stream(device)
            profiling.stall_gpu(min(1.5 * launch_seconds + 1e-4, 0.2))
            start = stream.record_event(torch.cuda.Event(enable_timing=True))
        began = time.perf_counter()
        work()
        launch_seconds = time.perf_counter() - began
        if device.type == "cuda":
            (end := stream.record_event(torch.cuda.Event(enable_timing=True))).synchronize()
        times.append(start.elapsed_time(end) / 1e3 if device.type == "cuda" else launch_seconds)
    return times[1:]
