"""Implements js.capture: compiles a step from scratch, runs it, then restores the caller's state."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from jointscope.internals import errors, profiling
from jointscope.internals.patches import calls, interpreter, isolation
from jointscope.measure import memory, triton_launches
from jointscope.model import step_memory
from jointscope.model.plan import UNMEASURED
from jointscope.model.records import MeasuredKernel, Run
from jointscope.record import estimate, progress
from jointscope.record.profile import warm_steps
from jointscope.record.profile.profiler import Profiler
from jointscope.record.recorder import Recorder
from jointscope.record.session import Observed, Session, device_name
from jointscope.record.state import State
from jointscope.record.step import Step

# CUDA graphs need three steps: warm-up, record and replay. The limit is for steps that keep re-recording.
_MAX_STEPS = 5
_MAX_SETTLING_STEPS = 8
_TIMED_STEPS = 3


def capture_step(
    step: Step, options: dict[str, Any], steps: int | None, timed_steps: int = 0, as_given: bool = False
) -> Observed:
    """`options` are for `torch.compile`, and hold only what the caller set. `as_given` adds no compile."""
    is_compiled = as_given or calls.is_compiled(step.fn)
    compiled = step if is_compiled else replace(step, fn=torch.compile(step.fn, **options))
    with isolation.exclusive, ExitStack() as stack:
        session = Session(stack)
        recorder = session.recorder
        recorder.stale.includes_the_users_graphs = is_compiled
        stack.enter_context(session.out_of_memory.adding_errors(suppress=True))
        isolation.isolate(stack)
        stack.enter_context(progress.shown(recorder.activity))
        if is_compiled and options:
            recorder.note(f"fn is compiled already and kept its settings; {options} did not apply.")
        if estimate.is_on_meta(step):
            return estimate.estimate_step(compiled, session, steps or 1, is_profiled=bool(timed_steps))
        failure = None
        try:
            peak, device = _run(compiled, steps, session, timed_steps)
        except Exception as error:
            if session.out_of_memory.add(error) or not errors.involves_compiler(error):
                raise
            failure = error
        finally:
            interpreter.refuse_if_traced(log.frame.source.file for log in recorder.frame_logs)
        recorder.autograd.is_closed = True  # the extra steps below are not the user's
        if failure:
            # If the step also fails eagerly, raise that. Outside `except`, it is not chained to `failure`.
            with ExitStack() as eager, isolation.eagerly():
                state = step.keep_state(eager)
                for _ in range(steps or 1):
                    step.run(state)
            recorder.autograd.eager_passed()
            session.blame_compiler(failure)
            return session.observed()
        if peak.nbytes is None and not (session.profiler and session.profiler.reading):
            recorder.note("peak_bytes was not measured: on the CPU, a running profiler is in its way.")
        _time_kernels(step, recorder)
        observed = session.observed()
        run = _with_measurements(observed.run, compiled, recorder)
    if session.out_of_memory.ended_the_step:
        return session.observed()
    if not run.regions:
        run = replace(run, device=device_name(device))
    if run.peak_bytes is None and run.device.startswith(device):  # else the peak is that of another device
        run = replace(run, peak_bytes=peak.nbytes)
    return replace(observed, run=run)


def _time_kernels(step: Step, recorder: Recorder) -> None:
    """Benchmarks the user's Triton kernels in one eager step, where they launch with real arguments."""
    logs = [log for log in recorder.frame_logs if log.device.startswith("cuda") and log.kernel_names]
    if not logs:
        return
    with ExitStack() as stack, isolation.eagerly():
        state = step.keep_state(stack)
        timings = triton_launches.time_launches(stack, {name for log in logs for name in log.kernel_names})
        for log in logs:
            log.timings = timings
        try:
            step.run(state)
        except Exception as error:
            recorder.note(f"Not all Triton kernels were timed: the eager step raised {error!r:.200}")


def _with_measurements(run: Run, step: Step, recorder: Recorder) -> Run:
    """Adds what a warm step shows of streams and memory plans. Those need no `profile=`."""
    has_streams = run.device.startswith("cuda") and any(region.schedule for region in run.regions)
    profile = run.profile
    if profile is None and (has_streams or any(region.plan for region in run.regions)):
        with ExitStack() as stack:
            if has_streams:
                stack.enter_context(profiling.queued_ahead())
            step.run(state := step.keep_state(stack))
            profiler = Profiler(stack, recorder, _TIMED_STEPS, is_brief=True, stalls=has_streams)
            warm_steps.measure(step, state, profiler)
        if (profile := profiler.profile()) is None:
            missed = (
                f"Streams and memory plans were not measured. {each}" for each in profiler.limitations()
            )
            return replace(run, unchecked=(*run.unchecked, *missed))
    if profile is None:
        return run
    nbytes = step_memory.peak_above_start(profile.allocations)
    # On a GPU, a plan's time leaves out launch overhead, as its prediction does.
    seconds = profile.seconds - profile.idle_seconds * run.device.startswith("cuda")
    regions = (
        replace(each, plan=each.plan and replace(each.plan, measured_bytes=nbytes, measured_seconds=seconds))
        for each in run.regions
    )
    kernels = (
        MeasuredKernel(
            span.name, span.stream, 1e6 * (span.start - profile.spans[0].start), 1e6 * span.seconds
        )
        for span in (profile.spans if has_streams else ())
    )
    return replace(run, regions=tuple(regions), peak_bytes=nbytes, measured_kernels=tuple(kernels))


def _settle(step: Step, state: State, recorder: Recorder) -> None:
    """Runs steps until memory= has its plans, and forgets the graphs that these replace."""
    recorder.notes = {text: None for text in recorder.notes if not text.startswith(UNMEASURED)}
    for _ in range(_MAX_SETTLING_STEPS):
        if recorder.is_settling:
            step.run(state)
    recorder.frame_logs[:] = [log for log in recorder.frame_logs if not log.is_replanned]


def _run(step: Step, steps: int | None, session: Session, timed_steps: int) -> tuple[memory.Peak, str]:
    """Runs `steps` times, or else until CUDA graphs only replay. Returns the peak and its device."""
    recorder = session.recorder
    with ExitStack() as stack:
        state = step.keep_state(stack)
        stack.callback(setattr, recorder, "on_graph_input", recorder.on_graph_input)
        recorder.on_graph_input = state.keep
        device = state.device
        # From the start, since a CUDA graph's kernels can be told apart only while it is captured.
        session.profiler = Profiler(stack, recorder, timed_steps) if timed_steps else None
        is_profiled = timed_steps and not profiling.is_running()
        measuring = stack.enter_context(ExitStack())
        peak = memory.Peak() if is_profiled else measuring.enter_context(memory.peak_on(device))
        for _ in range(steps or _MAX_STEPS):
            before = recorder.tree.warmups_and_recordings
            with session.out_of_memory.adding_errors():  # before the gradients and the state are restored
                differentiated = step.run(state).differentiated
            if steps is None and recorder.tree.warmups_and_recordings == before:
                break
        if recorder.is_settling:
            measuring.close()  # memory= needs the profiler
            with session.out_of_memory.adding_errors():
                _settle(step, state, recorder)
        if session.profiler:
            with session.out_of_memory.adding_errors():
                warm_steps.measure(step, state, session.profiler)
        if session.profiler and session.profiler.reading:
            recorder.autograd.is_closed = True
            with session.out_of_memory.paused():
                session.eager = warm_steps.measure_eager(step, state, recorder, timed_steps)
    has_joint = any(log.lowerings and log.lowerings[0].joint for log in recorder.frame_logs)
    if not differentiated and not has_joint:
        recorder.note("No output needs a gradient, so the step was captured as inference, without backward.")
    return peak, str(device)
