"""Explains a refusal: what is alive at the peak of the lowest plan, and what would lower that."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from jointscope.fx.kernels import Kernels
from jointscope.fx.sources import line_of
from jointscope.internals import effects, fx_meta
from jointscope.model.text import byte_size
from jointscope.passes.plan.drafts import LARGE, Draft
from jointscope.passes.plan.problem import Decision

_LISTED = 5
_GRADIENTS = "the gradients that backward returns"


class Floor(NamedTuple):
    tensors: str
    advice: list[str]

    def __str__(self) -> str:
        return "\n".join([self.tensors, "To go lower:", *(f"  - {each}" for each in self.advice)])


def explain(draft: Draft, decision: Decision, obstacles: list[str]) -> Floor:
    """Call it before the plan is applied. `obstacles` say why heads could not be chunked."""
    solution = decision.solution
    peak = solution.peak_bytes
    parts = Counter[str]()
    for (text, nbytes), count in Counter(_alive(draft, decision)).items():
        parts[text if count == 1 or text == _GRADIENTS else f"{count} × {text}"] += count * nbytes
    listed = [each for each in parts.most_common(_LISTED) if each[1] >= peak / 100]
    if (rest := peak - sum(nbytes for _, nbytes in listed)) >= peak / 100:
        listed.append(("smaller tensors, workspaces, and activations that later ops need", rest))
    phase = "backward" if peak in solution.backward_bytes else "forward"
    lines = [
        f"The lowest plan needs about {byte_size(peak)} in {phase}:",
        *(f"  {byte_size(nbytes):>10}  {text}" for text, nbytes in listed),
    ]
    return Floor("\n".join(lines), list(_advice(draft, peak, parts[_GRADIENTS], obstacles)))


def _alive(draft: Draft, decision: Decision) -> Iterator[tuple[str, int]]:
    builder, solution = draft.builder, decision.solution
    in_backward = solution.peak_bytes in solution.backward_bytes
    if in_backward:
        at = solution.backward_bytes.index(solution.peak_bytes)
        kernels = builder.backward
        in_stage = sorted({kernels.kernel_of[op] for op in builder.stages[at]})
        first, *later = (_live(kernels, kernels.last_read, each) for each in in_stage)
        values = zip(builder.ops, decision.problem.values, strict=True)
        first += [tensor for op, value in values if at in value.reads for tensor in builder.results[op]]
        tensors = max([first, *later], key=lambda found: sum(map(builder.forward.nbytes, found)))
        tensors += [each for each in builder.held if not (decision.drops_outputs and each in draft.droppable)]
    else:
        at = solution.forward_bytes.index(solution.peak_bytes)
        tensors = _live(builder.forward, builder.last_forward_use, at)
    gradients = set(map(effects.base_of, draft.graphs.backward.graph.output_node().all_input_nodes))
    outputs = _outputs(draft)
    for tensor in tensors:
        text = _GRADIENTS if tensor in gradients else _describe(tensor, outputs)
        yield text, builder.forward.nbytes(tensor)
    for op, loop, count in zip(builder.loops, decision.problem.loops, solution.chunks, strict=True):
        if (loop.in_backward, loop.at) == (in_backward, at):
            yield f"one of {count} chunks of the head{line_of(op)}, and its sums", loop.options[count][0]


def _live(kernels: Kernels, last_read: dict[fx.Node, int], at: int) -> list[fx.Node]:
    made = (
        (when, tensor) for when, ops in enumerate(kernels.nodes[: at + 1]) for tensor in kernels.made_by(ops)
    )
    return [tensor for when, tensor in made if last_read.get(tensor, when) >= at]


def _outputs(draft: Draft) -> list[fx.Node]:
    bases = (effects.base_of(each) for each in draft.graphs.outputs if isinstance(each, fx.Node))
    return sorted({base for base in bases if base.op == "call_function"})


def _describe(tensor: fx.Node, outputs: list[fx.Node]) -> str:
    if fx_meta.is_tangent(tensor):
        role = "an output's gradient"
    elif tensor in outputs:
        role = "an output"
    else:
        role = effects.short_name(effects.producer_of(tensor))
    shapes = (
        f"{str(each.dtype).removeprefix('torch.')}{list(map(fx_meta.size_hint, each.shape))}"
        for each in fx_meta.tensors_of(tensor)
    )
    return f"{role}, {', '.join(shapes)}{line_of(tensor)}"


def _advice(draft: Draft, peak: int, gradients: int, obstacles: list[str]) -> Iterator[str]:
    largest = max(_outputs(draft), key=draft.builder.forward.nbytes, default=None)
    if largest and (nbytes := draft.builder.forward.nbytes(largest)) >= LARGE * peak:
        yield (
            f"Compile a function that computes the loss and returns only that. The output{line_of(largest)} "
            f"takes {byte_size(nbytes)}."
        )
    for obstacle in obstacles:
        yield (
            f"The head was not chunked, since {obstacle}. Work on each row of the logits by itself, as "
            "F.cross_entropy does, and shift the labels rather than the logits."
        )
    if gradients >= peak / 2:
        yield "Train fewer parameters, as LoRA does, or shard them with FSDP."
    if gradients < 0.9 * peak:
        yield "Use a smaller batch."
