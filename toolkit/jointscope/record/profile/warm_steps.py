"""Runs the warm steps that js.capture measures, compiled and eagerly."""

from contextlib import ExitStack

import torch

from jointscope.internals.patches import isolation
from jointscope.record.profile.profiler import Profiler
from jointscope.record.recorder import Recorder
from jointscope.record.state import State
from jointscope.record.step import Step

_MAX_COLD_STEPS = 8


def measure(step: Step, state: State, profiler: Profiler) -> None:
    for _ in range(profiler.timed_steps + _MAX_COLD_STEPS):
        state.reset_gradients()
        profiler.next_step()
        if profiler.is_done or profiler.met_profiler:
            break
        step.run(state)
    profiler.patches.close()


def measure_eager(step: Step, state: State, recorder: Recorder, timed_steps: int) -> Profiler | None:
    with ExitStack() as stack, isolation.eagerly():
        try:
            step.run(state)
            measure(step, state, profiler := Profiler(stack, recorder, timed_steps, is_brief=True))
        except Exception as error:
            failure = (
                "ran out of memory" if isinstance(error, torch.OutOfMemoryError) else f"raised {error!r:.200}"
            )
            recorder.note(f"The step was not compared with eager, which {failure}.")
            return None
    return profiler
