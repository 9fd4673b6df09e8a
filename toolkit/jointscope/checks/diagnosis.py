"""Reruns a step that mismatches: to find the op, the setting that ends it, and which side is right."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor, fx

from jointscope.checks.divergence import Comparison
from jointscope.checks.numerics import TOLERANCES
from jointscope.checks.stages import Backend, Key, Reference
from jointscope.checks.trace import Trace
from jointscope.fx.objects import tensors_in
from jointscope.internals import dispatch, effects, settings
from jointscope.model.faults import Diagnosis, NanOrigin
from jointscope.model.records import Node, Run, Source, fullest_graph
from jointscope.record.state import State
from jointscope.record.step import Result, Step

_BUILT_IN = ("aten.", "prims.", "prim.", "inductor", "mkldnn.", "streams.", "_c10d", "c10d", "profiler.")
_RANDOM = ("rand", "dropout", "bernoulli", "normal", "uniform")


@dataclass(frozen=True)
class _TracedStep(Step):
    trace: Trace = field(default_factory=Trace)

    def run(self, state: State, *args: Any, **kwargs: Any) -> Result:
        with ExitStack() as stack:
            self.trace.record(stack)
            result = super().run(state, *args, **kwargs)
        for at, output in enumerate(tensors_in(result.output)):
            self.trace.add_result(("output", at), output)
        for identity, gradient in result.gradients.items():
            self.trace.add_result(("gradient", identity), gradient)
        return result


class _Float64Step(Step):
    """Widens each op's arguments. Converting the model would miss its casts, and drop hooks such as DDP's."""

    def run(self, state: State, *args: Any, **kwargs: Any) -> Result:
        with dispatch.OpInterceptor(_in_float64):
            return super().run(state, *args, **kwargs)


class Diagnoser:
    def __init__(
        self, step: Step, reference: Reference, run: Run, names: dict[int, str], note: Callable[[str], None]
    ) -> None:
        self._step, self._reference, self._run, self._names, self._note = step, reference, run, names, note
        self._nodes = [node for region in run.regions for node in fullest_graph(region).nodes]

    def diagnose(self, backend: Backend, stage: Backend, key: Key) -> Diagnosis:
        """`backend` is what to compile with, and `stage` is the backend that this stands for."""
        compiled = self._reference.latest
        found = Diagnosis(custom_ops=tuple(dict.fromkeys(filter(None, map(_custom_op, self._nodes)))))
        with self._attempt("The first op that differs was not found"):
            found = self._locate(found, backend, stage, key)
        with self._attempt("The results were not compared with float64"):
            exact = self._reference.rerun(self._as(_Float64Step), None)
            errors = self._reference.errors_from(exact, compiled, key)
            if self._reference.is_random and min(errors) > TOLERANCES[self._reference.precision]:
                self._note("The results were not compared with float64, which draws other random numbers.")
            else:
                found = replace(found, float64_errors=errors)
        step_has = set(self._features(found))
        for setting in settings.worth_trying(stage == "inductor", step_has) if stage != "eager" else ():
            with self._attempt(f"{setting} was not tried"), setting.applied():
                if not self._reference.compare(backend, lambda key: True):
                    return replace(found, setting=str(setting))
                found = replace(found, tried=(*found.tried, setting.name))
        return found

    def parts_before_drawing(self, backend: Backend, key: Key) -> bool:
        """Whether results that look like other random numbers part from eager's at a line that draws none."""
        with self._attempt("The first op that differs was not found"):
            eager, *perturbed = (self._traced(None, seed=seed) for seed in (None, 1, 2))
            compiled = self._traced(backend)
            first = Comparison(eager, perturbed, compiled, self._reference.precision, self._names).first(key)
            draws_alike = compiled.random_lines <= eager.random_lines  # not so for NumPy's, which get traced
            return bool(first and draws_alike and not first.doubt and first.source not in eager.random_lines)
        return False

    def _locate(self, found: Diagnosis, backend: Backend, stage: Backend, key: Key) -> Diagnosis:
        eager, *perturbed = (self._traced(None, seed=seed) for seed in (None, 1, 2))
        for fused_too in (True, False) if stage == "inductor" else (True,):
            compiled = self._traced(backend, fused_too=fused_too)
            comparison = Comparison(eager, perturbed, compiled, self._reference.precision, self._names)
            if first := comparison.first(key):
                nan = comparison.nan_origin(key)
                return replace(
                    found,
                    first=first if fused_too else replace(first, doubt="fused"),
                    nan=self._with_output_lines(nan) if nan and fused_too else None,
                    errors=comparison.errors(),
                )
        self._note("The first op that differs was not found: the mismatch goes when the ops are watched.")
        return found

    def _traced(self, backend: Backend | None, seed: int | None = None, fused_too: bool = True) -> Trace:
        self._reference.rerun(self._as(_TracedStep, trace=(trace := Trace(fused_too))), backend, seed)
        return trace

    def _as(self, kind: type[Step], **extra: Any) -> Step:
        return kind(**{each.name: getattr(self._step, each.name) for each in fields(Step)}, **extra)

    def _with_output_lines(self, nan: NanOrigin) -> NanOrigin:
        lines: dict[int, Source | None] = {}
        for graph in map(fullest_graph, self._run.regions):
            if not lines and any(node.source == nan.source for node in graph.nodes):
                sources = {node.name: node.source for node in graph.nodes}
                made = {output.label: sources.get(output.node) for output in graph.outputs}
                lines = {at: made.get(f"output {at}") for at in nan.outputs}
        return replace(nan, outputs=nan.outputs | lines)

    def _features(self, found: Diagnosis) -> Iterator[str]:
        if any(node.dtype in ("bfloat16", "float16") for node in self._nodes):
            yield "half precision"
        traced = (node.op for region in self._run.regions for node in region.dynamo.nodes)
        if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))) or any("autocast" in op for op in traced):
            yield "autocast"
        # With random results, every comparison has used eager's random numbers already.
        if not self._reference.is_random and any(each in node.op for node in self._nodes for each in _RANDOM):
            yield "random numbers"
        if any("convolution" in node.op for node in self._nodes):
            yield "convolutions"
        if found.custom_ops:
            yield "custom ops"

    @contextmanager
    def _attempt(self, loss: str) -> Iterator[None]:
        """The mismatch stands, whatever a further run raises."""
        try:
            yield
        except Exception as error:
            self._note(f"{loss}: the run raised {type(error).__name__}: {' '.join(str(error).split())[:200]}")


def _custom_op(node: Node) -> str | None:
    return node.op if "." in node.op and not node.op.startswith(_BUILT_IN) else None


def _in_float64(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # Autograd insists that a parameter's gradient has the parameter's dtype.
    is_backward = dispatch.running_backward() and not torch.is_grad_enabled()
    if getattr(op, "is_view", True) or (is_backward and op is torch.ops.aten._to_copy.default):
        return op(*args, **kwargs)
    written = set(map(id, tensors_in(list(effects.written_arguments(op, args, kwargs)))))

    def widen(each: Any) -> Any:
        if isinstance(each, Tensor) and each.is_floating_point() and id(each) not in written:
            return each.double()
        return torch.float64 if isinstance(each, torch.dtype) and each.is_floating_point else each

    args, kwargs = fx.node.map_aggregate((args, kwargs), widen)
    return op(*args, **kwargs)
