"""Looks for what comparing outputs and gradients misses: shared gradients, state and false declarations."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils import checkpoint

from jointscope.checks.memory_access import check_incoming, is_same
from jointscope.checks.sample import Sample
from jointscope.checks.stages import Key, Reference
from jointscope.fx.objects import map_tensors, tensors_in
from jointscope.fx.sources import hook_source, user_source
from jointscope.internals import autograd, custom_ops, dispatch
from jointscope.internals.listener import report_limitation
from jointscope.internals.patches import function_calls, isolation
from jointscope.model import hazards
from jointscope.model.records import Graph, Run, Source, fullest_graph
from jointscope.record.session import Session
from jointscope.record.step import Step

_KINDS_OF_CALL = 4  # of each custom op, that are tested


def eager_hazards(
    step: Step, samples: list[Sample], reference: Reference, names: dict[int, str]
) -> list[object]:
    found: list[object] = []
    with _noting_failure("Custom ops, tensor hooks and the random numbers of checkpoints were"):
        with ExitStack() as stack:
            hooks = _log_overwriting_hooks(stack)
            found += _run_eagerly(step)
        found += [_hook_with_harm(source, reference, names) for source in hooks]
    overwriting: dict[object, tuple[hazards.GradientOverwritten, Sample]] = {}
    with ExitStack() as stack:
        if samples:
            step.keep_state(stack)
        for sample in samples:
            with _noting_failure(f"{sample.name}'s writes to its gradient were"):
                for fact in check_incoming(sample):
                    overwriting[sample.function] = fact, sample
    return found + [_with_harm(fact, sample, reference, names) for fact, sample in overwriting.values()]


@contextmanager
def _noting_failure(subject: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        report_limitation(f"{subject} not checked: that raised {error!r:.200}")


def _run_eagerly(step: Step) -> list[object]:
    """Runs the step eagerly, for its custom ops and for checkpoints that the compiler would have absorbed."""
    calls: dict[Any, dict[str, tuple[Any, Source | None]]] = {}

    def sample(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if custom_ops.is_custom(op):
            kinds = calls.setdefault(op, {})
            kind = str([(each.shape, each.stride(), each.dtype) for each in tensors_in([args, kwargs])])
            if kind not in kinds and len(kinds) < _KINDS_OF_CALL:
                kinds[kind] = custom_ops.copied((args, kwargs)), user_source(function_calls.current_stack())
        return op(*args, **kwargs)

    with ExitStack() as stack, isolation.eagerly():
        state = step.keep_state(stack)
        with ExitStack() as recording:
            log = Session(recording).recorder.autograd
            recording.enter_context(dispatch.OpInterceptor(sample))
            step.run(state)
        found: list[object] = [fact for fact in log.facts if isinstance(fact, hazards.Redrawn)]
        for op, kinds in calls.items():
            for (args, kwargs), call in kinds.values():
                with _noting_failure(f"The declarations of {op.name()} were"):
                    for declaration, detail in custom_ops.violations(op, args, kwargs):
                        source = user_source(custom_ops.declared_at(op, declaration)) or call
                        found.append(hazards.OpDeclaration(op.name(), declaration, detail, source))
    return found


def _with_harm(
    fact: hazards.GradientOverwritten, sample: Sample, reference: Reference, names: dict[int, str]
) -> hazards.GradientOverwritten:
    """Reruns the step with the gradient put back after each such backward, to see if anything changes."""

    def restoring(backward: Any, ctx: Any, *given: Any) -> Any:
        gradients = [each for each in tensors_in(given) if 0 not in each.stride()]
        kept = [each.clone() for each in gradients]
        returned = map_tensors(backward(ctx, *given), Tensor.clone)
        for gradient, values in zip(gradients, kept, strict=True):
            gradient.copy_(values)
        return returned

    with ExitStack() as stack:
        function_calls.wrap_backward(stack, sample.function, restoring)
        found = reference.compare_eager()
    parameters = inspect.signature(sample.function.forward).parameters
    fact = replace(fact, switch=next((name for name in ("in_place", "inplace") if name in parameters), None))
    return _harming(fact, found, names)


def _hook_line(hook: Any) -> Source | None:
    return hook_source(inspect.unwrap(hook)) or hook_source(type(hook).__call__)


def _log_overwriting_hooks(stack: ExitStack) -> dict[Source, None]:
    found: dict[Source, None] = {}

    def watching(hook: Any, gradient: Tensor) -> Any:
        if (
            not (source := _hook_line(hook))
            or type(gradient) is not Tensor
            or gradient.is_sparse
            or gradient.is_nested
        ):
            return hook(gradient)
        before = gradient.clone()
        returned = hook(gradient)
        if not is_same(before, gradient):
            found[source] = None
        return returned

    function_calls.wrap_tensor_hooks(stack, watching)
    return found


def _hook_with_harm(
    source: Source, reference: Reference, names: dict[int, str]
) -> hazards.GradientOverwritten:
    """Reruns the step with that hook writing to a copy, to see if anything changes."""

    def on_a_copy(hook: Any, gradient: Tensor) -> Any:
        if _hook_line(hook) != source:
            return hook(gradient)
        returned = hook(copy := gradient.clone())
        return copy if returned is None else returned

    with ExitStack() as stack:
        function_calls.wrap_tensor_hooks(stack, on_a_copy)
        found = reference.compare_eager()
    return _harming(hazards.GradientOverwritten(None, source, None, None), found, names)


def _harming(
    fact: hazards.GradientOverwritten, found: tuple[Key, float] | None, names: dict[int, str]
) -> hazards.GradientOverwritten:
    if found is None:
        return fact
    (kind, number), error = found
    what = f"output {number}" if kind == "output" else f"the gradient of {names.get(number, 'a tensor')}"
    return replace(fact, harms=what, error=error)


def state_hazards(
    step: Step, reference: Reference, stage: str, run: Run, names: dict[int, str]
) -> Iterator[object]:
    """What the reference's latest comparison shows, besides outputs and gradients."""
    if changed := reference.different_changes():
        with ExitStack() as stack, isolation.eagerly():
            state = step.keep_state(stack)
            first = next(iter(changed))
            writes = _log_writes(stack, [each for each in state.tensors if id(each) == first])
            step.run(state)
        tensors = tuple(names.get(key, "a tensor") for key in changed)
        source, op, _ = writes[0] if writes else (_line_that_reads(run, tensors[0]), None, False)
        is_repeated = any(is_recomputed for _, _, is_recomputed in writes)
        yield hazards.StateMismatch(stage, tensors, changed[first], source, op, is_repeated)
    groups: dict[tuple[Literal["None", "zero", "NaN"], Source | None, str | None], list[str]] = {}
    for key, compiled in reference.different_presence().items():
        name = names.get(key, "a tensor")
        unused = _unused_output(run, name) if compiled != "None" else None
        source, region = unused or (_line_that_reads(run, name), None)
        groups.setdefault((compiled, source, region), []).append(name)
    for (compiled, source, region), each in groups.items():
        yield hazards.GradientPresence(stage, tuple(each), compiled, source, region)


def _log_writes(stack: ExitStack, watched: list[Tensor]) -> list[tuple[Source | None, str | None, bool]]:
    """Each op that changes the tensor: its line, its name if it hides that, and if it was recomputed."""
    writes: list[tuple[Source | None, str | None, bool]] = []
    addresses = {each.untyped_storage().data_ptr() for each in watched}

    def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = autograd.plain_tensors(tensors_in([args, kwargs]))
        before = [(each, each.clone()) for each in given if each.untyped_storage().data_ptr() in addresses]
        result = op(*args, **kwargs)
        if not all(torch.equal(*pair) for pair in before):
            hides = custom_ops.is_custom(op) and not custom_ops.declares_a_write(op)
            frames = function_calls.current_stack()
            in_checkpoint = any(frame.filename == checkpoint.__file__ for frame in frames)
            is_recomputed = in_checkpoint and function_calls.is_in_backward()
            writes.append((user_source(frames), op.name() if hides else None, is_recomputed))
        return result

    stack.enter_context(dispatch.OpInterceptor(run))
    return writes


def _line_that_reads(run: Run, name: str) -> Source | None:
    for region in run.regions:
        inputs = {node.name for node in region.dynamo.nodes if node.label == name}
        if reader := next((node for node in region.dynamo.nodes if inputs & set(node.inputs)), None):
            return reader.source
    return run.regions[0].source if run.regions else None


def _unused_output(run: Run, name: str) -> tuple[Source | None, str] | None:
    """Eager gave `name` no gradient. So if a graph computes one from a tangent, that tangent was zeros."""
    for region in run.regions:
        graph = fullest_graph(region)
        needed = _ancestors(
            graph, {each.node for each in graph.outputs if each.label == f"gradient of {name}"}
        )
        if tangents := {node.name for node in graph.nodes if node.kind == "tangent" and node.name in needed}:
            readers = (node for node in graph.nodes if node.name in needed and tangents & set(node.inputs))
            return next((node.source for node in readers if node.source), region.source), region.name
    return None


def _ancestors(graph: Graph, names: set[str]) -> set[str]:
    for node in reversed(graph.nodes):
        if node.name in names:
            names.update(node.inputs)
    return names
