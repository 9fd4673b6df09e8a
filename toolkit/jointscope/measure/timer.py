"""Times work on a device."""

import time
from collections.abc import Callable

import torch

_CYCLES_A_SECOND = 2e9  # about


def seconds(work: Callable[[], object], device: torch.device, rounds: int) -> list[float]:
    """On a GPU without the host's share: the GPU sleeps until all of `work` is launched."""
    found, launching = [], 0.0
    for _ in range(rounds + 1):
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            stream = torch.cuda.current_stream(device)
            torch.cuda._sleep(int(min(1.5 * launching + 1e-4, 0.2) * _CYCLES_A_SECOND))
            start = stream.record_event(torch.cuda.Event(enable_timing=True))
        began = time.perf_counter()
        work()
        launching = time.perf_counter() - began
        if device.type == "cuda":
            (end := stream.record_event(torch.cuda.Event(enable_timing=True))).synchronize()
        found.append(start.elapsed_time(end) / 1e3 if device.type == "cuda" else launching)
    return found[1:]
