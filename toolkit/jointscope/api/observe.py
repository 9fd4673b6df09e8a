"""`capture`, `check` and `watch`. They import torch only when called, so a saved run loads without it."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jointscope.analysis.findings import frames
from jointscope.analysis.findings.autograd import autograd_findings
from jointscope.analysis.findings.cudagraphs import cudagraph_findings
from jointscope.analysis.findings.gradients import gradient_findings
from jointscope.analysis.findings.hazards import hazard_findings, with_causes
from jointscope.analysis.findings.limits import limit_findings
from jointscope.analysis.findings.mismatch import with_errors
from jointscope.analysis.findings.out_of_memory import out_of_memory_findings
from jointscope.analysis.findings.profile import profile_findings
from jointscope.analysis.findings.saved import with_saved_findings
from jointscope.analysis.findings.streams import with_stream_findings
from jointscope.api.compile import check_dynamic
from jointscope.api.run import Run
from jointscope.model import records

if TYPE_CHECKING:
    from torch import Tensor

    from jointscope.record.session import Observed

_TIMED_STEPS = 3


def capture(
    fn: Callable[..., Any],
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | Callable[..., Any] = "inductor",
    mode: str | None = None,
    dynamic: bool | None = None,
    steps: int | None = None,
    loss: "Callable[[Any], Tensor] | None" = None,
    profile: bool | int = False,
) -> Run:
    """Compiles `fn` from scratch, runs forward and backward, and returns what the compiler did.

    Parameters, buffers, gradients, inputs and random state are left as they were. If the compiler
    fails, the run has the stages that it reached and a `compile-error` finding. If the step runs out of
    memory, it has an `out-of-memory` finding.

    >>> import torch, jointscope as js
    >>> run = js.capture(torch.nn.Linear(4, 2), (torch.ones(3, 4),), backend="aot_eager")
    >>> [(saved.kind, saved.shape) for saved in run.regions[0].saved]
    [('input', (3, 4))]

    Args:
        fn: a function or an `nn.Module`. One that is compiled already keeps its own settings.
        args, kwargs: what to call it with.
        backend, mode, dynamic: as for `torch.compile`.
        steps: how often to run the step. By default once, or until CUDA graphs replay.
        loss: maps the output to a scalar. By default its `.loss`, or else the sum of the outputs
            that need a gradient.
        profile: whether to measure warm steps for `run.profile`, or how many to time. True is 3.
    """
    check_arguments("capture", fn, args, kwargs, steps, loss)
    check_dynamic(dynamic)
    timed_steps = _timed_steps(profile)
    from jointscope.record.capture import capture_step
    from jointscope.record.step import Step

    requested = {"backend": None if backend == "inductor" else backend, "mode": mode, "dynamic": dynamic}
    options = {name: value for name, value in requested.items() if value is not None}
    observed = capture_step(Step(fn, tuple(args), dict(kwargs or {}), loss), options, steps, timed_steps)
    record = _with_findings(observed, _caller())
    return Run(lambda: record)


def check(
    fn: Callable[..., Any],
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | Callable[..., Any] = "inductor",
) -> Run:
    """`capture`, plus gradient checks that go beyond `torch.autograd.gradcheck`.

    Compares each stage of the compiler with eager. Tests each `autograd.Function` on its real
    inputs against finite differences, with non-contiguous gradients, and for writes to saved tensors.
    The step runs several times, and its state is restored. `run.unchecked` lists what was skipped.

    >>> import torch, jointscope as js
    >>> run = js.check(torch.nn.Linear(4, 2), (torch.randn(3, 4),), backend="aot_eager")
    >>> run.findings
    ()
    """
    check_arguments("check", fn, args, kwargs, None, None)
    from jointscope.checks.check import Checker
    from jointscope.record import progress
    from jointscope.record.capture import capture_step
    from jointscope.record.out_of_memory import OutOfMemoryLog
    from jointscope.record.step import Step

    step = Step(fn, tuple(args), dict(kwargs or {}), None, weighted=True)
    observed = capture_step(step, {} if backend == "inductor" else {"backend": backend}, None)
    captured = _with_findings(observed, _caller())
    checker = None
    with ExitStack() as stack, progress.shown(lambda: "checking the gradients"):
        memory = OutOfMemoryLog(stack)  # eager may need more memory than the compiled step
        with memory.adding_errors(suppress=True):
            if not observed.out_of_memory or observed.out_of_memory.was_caught:
                checker = Checker(step, backend, captured, observed.names)
    if checker is None:
        stopped = replace(
            captured,
            findings=(*out_of_memory_findings(memory.found, ()), *captured.findings),
            unchecked=(*captured.unchecked, "The gradients were not checked: the step ran out of memory."),
        )
        return Run(lambda: stopped)
    known_functions = {function.name for region in captured.regions for function in region.functions}
    known_functions |= {function.name for function in captured.uncaptured}
    eager_functions = (each for each in checker.called if each.name not in known_functions)
    others = (each for each in captured.findings if each not in hazard_findings(observed.autograd))
    causes = hazard_findings((*observed.autograd, *checker.hazards))
    record = replace(
        with_errors(captured, checker.faults),
        findings=(*with_causes(causes, gradient_findings(checker.faults)), *others),
        uncaptured=(*captured.uncaptured, *eager_functions),
        unchecked=tuple(dict.fromkeys((*captured.unchecked, *checker.unchecked))),
    )
    return Run(lambda: record)


@contextmanager
def watch(*, profile: bool | int = False) -> Iterator[Run]:
    """Records what `torch.compile` does inside a `with` block, and changes nothing about it.

    An exception propagates, and the run still holds everything recorded before it. With `profile`,
    it finds the steps of a training loop, traces one warm step for `run.profile`, and times that many
    others. True is 3.

    >>> import torch, jointscope as js
    >>> with js.watch() as run:
    ...     y = torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(4))
    >>> [region.calls for region in run.regions]
    [1]
    """
    timed_steps = _timed_steps(profile)
    from jointscope.record.profile.loop import Loop
    from jointscope.record.profile.profiler import Profiler
    from jointscope.record.session import Session

    caller = _caller()
    with ExitStack() as stack:
        session = Session(stack)
        if timed_steps:
            session.profiler = Profiler(stack, session.recorder, timed_steps)
            Loop(stack, session.profiler)
        run = Run(lambda: _with_findings(session.observed(), caller))
        try:
            yield run
        except Exception as error:
            session.blame_compiler(error)
            raise
        finally:
            stack.close()
            record = _with_findings(session.observed(), caller)
            run._current = lambda: record


def _with_findings(observed: "Observed", caller: records.Source | None) -> records.Run:
    findings = out_of_memory_findings(observed.out_of_memory, observed.run.regions)
    has_failed = findings or any(frame.failure for frame in observed.frames)
    findings += frames.frame_findings(observed.frames)
    findings += frames.bypasses(observed.other_methods, observed.ran_compiled_code)
    if not (observed.ran_compiled_code or has_failed or (observed.other_methods and not observed.entry)):
        findings = (frames.nothing_compiled(observed.frames, observed.entry, caller), *findings)
    run = replace(observed.run, findings=findings, uncaptured=frames.uncaptured_functions(observed.frames))
    findings += cudagraph_findings(run) + autograd_findings(run, observed.autograd)
    findings += (*hazard_findings(observed.autograd), *limit_findings(run, observed.autograd))
    findings += profile_findings(run, observed.waste, observed.frames)
    run = replace(run, findings=findings)
    run = with_saved_findings(run)
    is_whole = not any(frame.breaks for frame in observed.frames)
    return with_stream_findings(run, is_whole, observed.region_chains)


def _caller() -> records.Source | None:
    from jointscope.fx.sources import user_source

    # Skip IPython's frames, so that under %%jointscope the caller is the user's cell.
    stack = traceback.extract_stack()
    return user_source([each for each in stack if "IPython" not in Path(each.filename).parts])


def _timed_steps(profile: bool | int) -> int:
    if not isinstance(profile, int) or profile < 0:
        raise ValueError(f"profile must be True, False or how many steps to time, not {profile!r:.60}.")
    return _TIMED_STEPS if profile is True else int(profile)


def check_arguments(caller: str, fn: Any, args: Any, kwargs: Any, steps: Any, loss: Any) -> None:
    if isinstance(fn, type):
        raise TypeError(f"fn is the class {fn.__name__}. Pass an instance, or for a Function its .apply.")
    if not callable(fn):
        raise TypeError(
            f"fn must be a function or an nn.Module, not {type(fn).__name__}. Pass model, not model(x)."
        )
    if type(fn).__module__ == "jointscope.runtime.graphed.step":
        raise TypeError(
            "fn is from js.graphed, and keeps its recordings. Pass the step itself, or use js.watch."
        )
    if not isinstance(args, tuple | list):
        fix = "(fn, (), kwargs)" if isinstance(args, Mapping) else "(fn, (x,)), with the comma"
        raise TypeError(f"args must be a tuple of arguments, not {type(args).__name__}. Write {caller}{fix}.")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(
            f"kwargs must be a dict, not {type(kwargs).__name__}. Put positional arguments in args."
        )
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise ValueError(
            f"steps must be a whole number from 1 up, not {steps!r}. Leave it out for the default."
        )
    if loss is not None and not callable(loss):
        raise TypeError(
            f"loss must be a function, not {type(loss).__name__}. Write loss=lambda output: output.sum()."
        )
