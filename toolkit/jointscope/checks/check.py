"""Runs the checks of `js.check`: each autograd.Function on its own, then the compiled step against eager."""

import functools
import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch

from jointscope.checks import blame, hazards
from jointscope.checks.diagnosis import Diagnoser
from jointscope.checks.finite_differences import check_differences
from jointscope.checks.memory_access import check_layouts, check_saved, stride_reading_line
from jointscope.checks.numerics import coarsest
from jointscope.checks.sample import Sample, collect_samples
from jointscope.checks.stages import AS_GIVEN, Backend, Key, RandomnessDiffers, Reference
from jointscope.fx.sources import user_source
from jointscope.internals import errors
from jointscope.internals.listener import Listener, subscribe
from jointscope.internals.patches import calls, function_calls, interpreter, isolation
from jointscope.measure import memory
from jointscope.model.faults import Fault, LayoutFault, Mismatch
from jointscope.model.hazards import OpDeclaration, StageRaised, StaleModule
from jointscope.model.records import Function, Run, Source, fullest_graph
from jointscope.model.text import listed
from jointscope.record.capture import capture_step
from jointscope.record.state import HostCopies
from jointscope.record.step import Step

_COARSE = 0.15
# The findings that explain why compiled code raises.
_FAILURES = (
    *("compile-error", "backward-error", "op-declaration", "recompute-mismatch", "split-backward"),
    *("hook-layout", "cudagraph-overwritten", "recompile"),
)
_STAGES: dict[Any, str] = {"eager": "Dynamo alone", "aot_eager": "AOTAutograd", "inductor": "Inductor"}


class Checker(Listener):
    """Collects `faults`, sentences on what stayed `unchecked`, and the Functions that the step `called`."""

    def __init__(self, step: Step, backend: Backend, run: Run, names: dict[int, str]) -> None:
        self.faults: list[Fault] = []
        self.unchecked: list[str] = []
        self.called: list[Function] = []
        self.hazards: list[object] = []
        copies: HostCopies = {}  # copying a large model to the host takes longer than a step
        self._step = step = replace(step, host_copies=copies)
        self._run = run
        self._names = _argument_names(step) | names
        self._functions = [function for region in run.regions for function in region.functions]
        if calls.is_compiled(step.fn):
            backend = run.regions[0].backend if run.regions else backend
        known = list(_STAGES)
        self._stages = known[: known.index(backend) + 1] if backend in known else [known[0], backend]
        with isolation.exclusive, ExitStack() as stack:
            stack.callback(copies.clear)
            subscribe(stack, self)
            interpreter.allow_cpu_kernels(stack)
            samples = self._sample_functions()
            with ExitStack() as probing:
                if samples:  # a Function may draw random numbers, and change what it closes over
                    step.keep_state(probing)
                for sample in samples:
                    self._check_function(sample)
            self._check_step(samples)

    def note(self, text: str) -> None:
        self.unchecked.append(text)

    def _sample_functions(self) -> list[Sample]:
        memory.release_free_pages()
        with ExitStack() as stack, isolation.eagerly():
            state = self._step.keep_state(stack)
            samples, repeats = collect_samples(stack, state)
            skipped = isolation.compiled_calls_skipped(stack)
            self._step.run(state)
        self._has_compiled_parts = bool(skipped) and not calls.is_compiled(self._step.fn)
        for name, count in Counter(repeats).items():
            self.note(
                f"{name} was probed once for each kind of arguments, which leaves out {count} of its calls."
            )
        self.called = [
            Function(sample.name, sample.source, False)
            for sample in samples
            if not function_calls.is_generated(sample.function)
        ]
        return samples

    def _check_step(self, samples: list[Sample]) -> None:
        reference = Reference(self._step, self._precision())
        self.hazards += hazards.eager_hazards(self._step, samples, reference, self._names)
        state: list[object] = []
        if not any(kind == "gradient" for kind, _ in reference.results):
            self.note("The step leaves no gradient behind, so only its outputs and state were compared.")
        if reference.gradients_are_zero():
            self.note("Every gradient is zero, as for an empty batch, so comparing them shows nothing.")
        if names := self._describe_all(reference.not_finite()):
            self.note(f"Eager gives NaN or infinity in {names}, and those elements were not compared.")
        if names := self._describe_all(reference.too_noisy()):
            self.note(f"Rounding alone moves these too much for a useful comparison with eager: {names}.")
        elif (share := reference.blind_spot()) > _COARSE:
            self.note(
                f"Rounding moves the gradients so much that an error below about {share:.0%} would pass. "
                "Check fewer layers, or in float32."
            )
        for stage, compiler, backend, run in self._comparisons():
            diagnoser = Diagnoser(self._step, reference, run, self._names, self.note)
            try:
                found = reference.compare(
                    compiler, functools.partial(diagnoser.parts_before_drawing, compiler)
                )
            except RandomnessDiffers:
                self.note(f"{stage} draws other random numbers than eager, so it was not compared.")
            except Exception as error:
                self.note(f"{stage} was not compared with eager: it raised {_brief(error)}")
                if not errors.is_the_machines(error) and not self._has_reported_a_failure():
                    failure, frames = errors.describe_failure(error)
                    self.hazards.append(StageRaised(stage, replace(failure, source=user_source(frames))))
            else:
                if not state:
                    state += hazards.state_hazards(self._step, reference, stage, run, self._names)
                    self.hazards += state
                if names := self._describe_all(reference.overflows):
                    self.note(f"Eager has more infinities than {stage} in {names}, which was not compared.")
                if found:
                    key, difference = found
                    mismatch = Mismatch(stage, self._describe(key), difference, self._line_of(key))
                    mismatch = self._blame(samples, backend, mismatch)
                    if not mismatch.cause:
                        mismatch = replace(mismatch, diagnosis=diagnoser.diagnose(compiler, backend, key))
                    self.faults.append(mismatch)
                    return

    def _comparisons(self) -> Iterator[tuple[str, Backend, Backend, Run]]:
        """Each stage's name, what to compile with, the backend that this stands for, and its graphs."""
        as_given = self._stages[-1] if calls.is_compiled(self._step.fn) else None
        for each in self._stages:
            yield _stage(each), AS_GIVEN if each == as_given else each, each, self._run
        if not self._has_compiled_parts:
            return
        # Compiled as a whole, the step absorbs those parts, and so moves the borders of their graphs.
        run = self._run
        try:
            observed = capture_step(self._step, {}, 1, as_given=True)
        except Exception as error:
            self.note(f"The step's own compiled code was not recorded: it raised {_brief(error)}")
        else:
            run = observed.run
            self._names |= observed.names  # as these graphs label them
            self.hazards += [fact for fact in observed.autograd if isinstance(fact, StaleModule)]
        backend = run.regions[0].backend if run.regions else self._stages[-1]
        yield "torch.compile inside the step", AS_GIVEN, backend, run

    def _has_reported_a_failure(self) -> bool:
        return (
            any(each.code in _FAILURES and each.severity == "error" for each in self._run.findings)
            or any(isinstance(each, StageRaised | OpDeclaration) for each in self.hazards)
            or any(isinstance(each, LayoutFault) and each.raised for each in self.faults)
        )

    def _blame(self, samples: list[Sample], backend: Backend, unexplained: Mismatch) -> Mismatch:
        with ExitStack() as probing:
            self._step.keep_state(probing)
            for sample in samples:
                with suppress(Exception):  # one that cannot be compiled alone is not shown to be at fault
                    if explained := blame.explain(unexplained, sample, backend, self._functions):
                        return explained
        for fault in self.faults:
            if isinstance(fault, LayoutFault) and not fault.raised:
                return replace(
                    unexplained, source=fault.source, function=fault.function, cause="assumes a layout"
                )
        return unexplained

    def _check_function(self, sample: Sample) -> None:
        probes = {
            "finite differences": check_differences,
            "gradient layouts": check_layouts,
            "writes to saved tensors": check_saved,
            "guessed strides": self._check_guessed_strides,
        }
        for title, probe in probes.items():
            memory.release_free_pages()
            try:
                for result in probe(sample):
                    (self.unchecked if isinstance(result, str) else self.faults).append(result)  # type: ignore[arg-type]
            except Exception as error:
                self.note(f"{sample.name} was not probed for {title}: rerunning it raised {_brief(error)}")

    def _check_guessed_strides(self, sample: Sample) -> Iterator[Mismatch]:
        """Dynamo traces backward with guessed gradient strides (pytorch/pytorch#130736), so try others."""
        is_captured = any(function.name == sample.name for function in self._functions)
        if not is_captured or not (line := stride_reading_line(sample)):
            return
        for layout in blame.LAYOUTS:
            reference = blame.isolated_reference(sample, layout)
            for backend in self._stages:
                if found := reference.compare(backend):
                    what = f"the gradient through {sample.name}"
                    yield Mismatch(
                        _stage(backend), what, found[1], line, sample.name, "reads strides", layout
                    )
                    return

    def _precision(self) -> torch.dtype:
        graphs = [fullest_graph(region) for region in self._run.regions]
        nodes = [node for graph in graphs for node in graph.nodes]
        dtypes = [getattr(torch, node.dtype) for node in nodes if node.dtype]
        if self._run.device != "cpu" and any(_may_use_tf32(node.op) for node in nodes):
            dtypes.append(torch.float16)  # TF32 has the mantissa of float16
        return coarsest(dtypes)

    def _describe(self, key: Key) -> str:
        kind, number = key
        if kind == "output":
            return f"output {number}"
        return f"the gradient of {self._names.get(number, 'a tensor')}"

    def _describe_all(self, keys: list[Key]) -> str:
        return listed([self._describe(key) for key in keys])

    def _line_of(self, key: Key) -> Source | None:
        """The line that computes this result."""
        label = self._describe(key).removeprefix("the ")
        for region in reversed(self._run.regions):
            graph = fullest_graph(region)
            made = {output.node for output in graph.outputs if output.label == label}
            if source := next((node.source for node in graph.nodes if node.name in made), None):
                return source
        return self._run.regions[0].source if self._run.regions else None


def _argument_names(step: Step) -> dict[int, str]:
    with suppress(TypeError, ValueError):  # a builtin has no signature
        bound = inspect.signature(getattr(step.fn, "forward", step.fn)).bind(*step.args, **step.kwargs)
        return {id(value): name for name, value in bound.arguments.items()}
    return {}


def _may_use_tf32(op: str) -> bool:
    backends: Any = torch.backends
    if "convolution" in op:
        return bool(backends.cudnn.conv.fp32_precision == "tf32")
    return "mm" in op and backends.cuda.matmul.fp32_precision == "tf32"


def _stage(backend: Backend) -> str:
    return _STAGES.get(backend) or f"The {getattr(backend, '__name__', backend)} backend"


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
