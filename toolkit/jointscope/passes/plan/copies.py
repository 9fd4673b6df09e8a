"""Schedules the copies of offloaded values, overlapping them with compute as far as the limit allows."""

import itertools
from collections import deque

from jointscope.passes.plan.problem import Problem, Solution

_MARGIN = 1.25  # a safety factor on a copy's estimated time


def offload_ends(problem: Problem, solution: Solution, limit: int) -> dict[int, int]:
    """For each offloaded value, the forward kernel that waits for its copy, which frees its GPU memory."""
    values = problem.values
    last = len(problem.forward_seconds) - 1
    waiting = deque(sorted(solution.offloaded, key=lambda at: values[at].last_forward))
    in_flight: deque[tuple[int, float]] = deque()
    ends = dict.fromkeys(waiting, last)
    link_free_at = 0.0
    held = 0
    for kernel, now in enumerate(itertools.accumulate(problem.forward_seconds[:last], initial=0.0)):
        while waiting and values[waiting[0]].last_forward < kernel:
            value = values[waiting[0]]
            link_free_at = max(link_free_at, now) + _MARGIN * (value.copy_seconds or 0.0)
            in_flight.append((waiting.popleft(), link_free_at))
            held += value.nbytes
        while in_flight and (in_flight[0][1] <= now or solution.forward_bytes[kernel] + held > limit):
            ends[at := in_flight.popleft()[0]] = kernel
            held -= values[at].nbytes
    return ends


def reload_starts(problem: Problem, solution: Solution, limit: int) -> dict[int, int]:
    """For each offloaded value, the backward stage at which its copy back to the GPU starts."""
    times = list(itertools.accumulate((stage.seconds for stage in problem.stages), initial=0.0))
    in_order = sorted(solution.offloaded, key=solution.offloaded.__getitem__)
    ideal_starts = {}
    deadline = times[-1]
    for at in reversed(in_order):
        copy = _MARGIN * (problem.values[at].copy_seconds or 0.0)
        ideal_starts[at] = deadline = min(deadline, times[solution.offloaded[at]]) - copy
    used = list(solution.backward_bytes)
    starts = {}
    earliest = 0
    for at in in_order:
        stage = solution.offloaded[at]
        nbytes = problem.values[at].nbytes
        while stage > earliest and times[stage] > ideal_starts[at] and used[stage - 1] + nbytes <= limit:
            stage -= 1
            used[stage] += nbytes
        starts[at] = earliest = stage
    return starts
