"""When each offloaded value's two copies run. They get the time that they need, as far as memory allows."""

import itertools
from collections import deque

from jointscope.passes.plan.problem import Problem, Solution

_MARGIN = 1.25  # on the time of a copy


def ends_of_copies_out(problem: Problem, solution: Solution, limit: int) -> dict[int, int]:
    """The kernel of forward that waits for each, and so lets go of its memory."""
    values, last = problem.values, len(problem.forward_seconds) - 1
    waiting = deque(sorted(solution.offloaded, key=lambda at: values[at].last_forward))
    under_way: deque[tuple[int, float]] = deque()
    ends, link_is_free, held = dict.fromkeys(waiting, last), 0.0, 0
    for kernel, now in enumerate(itertools.accumulate(problem.forward_seconds[:last], initial=0.0)):
        while waiting and values[waiting[0]].last_forward < kernel:
            value = values[waiting[0]]
            link_is_free = max(link_is_free, now) + _MARGIN * (value.copy_seconds or 0.0)
            under_way.append((waiting.popleft(), link_is_free))
            held += value.nbytes
        while under_way and (under_way[0][1] <= now or solution.forward_bytes[kernel] + held > limit):
            ends[at := under_way.popleft()[0]] = kernel
            held -= values[at].nbytes
    return ends


def starts_of_fetches(problem: Problem, solution: Solution, limit: int) -> dict[int, int]:
    """The stage of backward at which each sets out, in the order of their copies."""
    times = list(itertools.accumulate((stage.seconds for stage in problem.stages), initial=0.0))
    in_order = sorted(solution.offloaded, key=solution.offloaded.__getitem__)
    wishes, deadline = {}, times[-1]
    for at in reversed(in_order):
        copy = _MARGIN * (problem.values[at].copy_seconds or 0.0)
        wishes[at] = deadline = min(deadline, times[solution.offloaded[at]]) - copy
    used, starts, earliest = list(solution.backward_bytes), {}, 0
    for at in in_order:
        stage, nbytes = solution.offloaded[at], problem.values[at].nbytes
        while stage > earliest and times[stage] > wishes[at] and used[stage - 1] + nbytes <= limit:
            stage -= 1
            used[stage] += nbytes
        starts[at] = earliest = stage
    return starts
