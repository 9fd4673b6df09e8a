"""The peak and the time of a step that is compiled already."""

import statistics
from contextlib import ExitStack

import torch

from jointscope.measure import memory, timer
from jointscope.record.step import Step

_ROUNDS = 5


def measure(step: Step) -> tuple[int | None, float]:
    """Bytes above what was there, and seconds. On a GPU those leave out its waits for the host."""
    with ExitStack() as stack:
        state = step.keep_state(stack)
        device = state.cuda_device
        step.run(state)
        state.reset_gradients()
        with memory.cuda_peak(device) if device else memory.cpu_peak() as peak:
            step.run(state)
        times = timer.seconds(lambda: step.run(state), device or torch.device("cpu"), _ROUNDS)
    return peak.nbytes, statistics.median(times)
