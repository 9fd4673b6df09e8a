"""Compiles a step from scratch, runs it, and leaves no trace of either."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from jointscope.internals import errors, profiling, streams
from jointscope.internals.patches import calls, isolation
from jointscope.measure import memory, profiler, triton_launches
from jointscope.model.records import CALLER, Run
from jointscope.record import progress
from jointscope.record.recorder import Recorder
from jointscope.record.session import Observed, Session, stream_labels
from jointscope.record.step import Step

# Warm-up, recording and replay take three. A tree that has not settled by this many never does.
_MAX_STEPS = 5


def capture_step(step: Step, options: dict[str, Any], steps: int | None) -> Observed:
    """`options` are for `torch.compile`, and hold only what the caller set."""
    is_compiled = calls.is_compiled(step.fn)
    compiled = step if is_compiled else replace(step, fn=torch.compile(step.fn, **options))
    with ExitStack() as stack:
        session = Session(stack)
        recorder = session.recorder
        isolation.isolate(stack)
        stack.enter_context(progress.shown(recorder.activity))
        if is_compiled and options:
            recorder.note(f"fn is compiled already and kept its settings; {options} did not apply.")
        failure = None
        try:
            peak, device = _run(compiled, steps, recorder)
        except Exception as error:
            if not errors.involves_compiler(error):
                raise
            failure = error
        recorder.autograd.is_closed = True  # the steps from here on may be eager ones of our own
        if failure:
            # Outside the handler, so that the user's own error comes without the compiler's in tow.
            with ExitStack() as eager, isolation.eagerly():
                step.run(step.keep_state(eager))
            session.blame_compiler(failure)
            return session.observed()
        if peak.nbytes is None:
            recorder.note("peak_bytes was not measured: on the CPU, a running profiler is in its way.")
        _time_kernels(step, recorder)
        observed = session.observed()
        run = _with_measured_streams(observed.run, compiled, recorder)
        run = _with_measured_plans(run, compiled)
    if not run.regions or run.device.startswith(device):  # else the peak is that of another device
        run = replace(run, peak_bytes=peak.nbytes)
    return replace(observed, run=run)


def _time_kernels(step: Step, recorder: Recorder) -> None:
    """In one more step, an eager one, where each launch passes through Triton with its real arguments."""
    drafts = [draft for draft in recorder.drafts if draft.device.startswith("cuda") and draft.kernel_names]
    if not drafts:
        return
    with ExitStack() as stack, isolation.eagerly():
        state = step.keep_state(stack)
        timings = triton_launches.time_launches(
            stack, {name for draft in drafts for name in draft.kernel_names}
        )
        for draft in drafts:
            draft.timings = timings
        try:
            step.run(state)
        except Exception as error:
            recorder.note(f"Not all Triton kernels were timed: the eager step raised {error!r:.200}")


def _with_measured_streams(run: Run, step: Step, recorder: Recorder) -> Run:
    """In two more steps, the second under the profiler."""
    if not run.device.startswith("cuda") or not any(region.schedule for region in run.regions):
        return run
    if profiling.is_running():
        gap = "The kernels on each stream were not measured, because a profiler was running already."
        return replace(run, unchecked=(*run.unchecked, gap))
    labels = stream_labels(recorder.drafts)
    named = {label: streams.from_key(key) for key, label in labels.items() if key.startswith("cuda")}
    named[CALLER] = torch.accelerator.current_stream()
    with ExitStack() as stack:
        state = step.keep_state(stack)
        return replace(run, measured_kernels=profiler.kernels_of(lambda: step.run(state), named))


def _with_measured_plans(run: Run, step: Step) -> Run:
    """In warm steps, which no longer allocate the libraries' workspaces."""
    if not any(region.plan for region in run.regions):
        return run
    nbytes, seconds = step.measure()
    regions = (
        replace(
            region, plan=region.plan and replace(region.plan, measured_bytes=nbytes, measured_seconds=seconds)
        )
        for region in run.regions
    )
    return replace(run, regions=tuple(regions))


def _run(step: Step, steps: int | None, recorder: Recorder) -> tuple[memory.Peak, str]:
    with ExitStack() as stack:
        state = step.keep_state(stack)
        stack.callback(setattr, recorder, "on_graph_input", recorder.on_graph_input)
        recorder.on_graph_input = state.keep
        device = state.device
        peak = stack.enter_context(memory.peak_on(device))
        for _ in range(steps or _MAX_STEPS):
            before = recorder.tree.preparations
            differentiated = step.run(state).differentiated
            if steps is None and recorder.tree.preparations == before:
                break
    if not differentiated and not any(
        draft.lowerings and draft.lowerings[0].joint for draft in recorder.drafts
    ):
        recorder.note("No output needs a gradient, so the step was captured as inference, without backward.")
    return peak, str(device)
