"""Finds the autograd.Function that makes compiled results differ from eager, by compiling each on its own.

A `Sample` is one recorded call of a Function. `Reference.compare` returns a disagreement with eager, or None.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jointscope.checks.memory_access import stride_reading_line
from jointscope.checks.numerics import coarsest
from jointscope.checks.sample import Sample
from jointscope.checks.stages import Backend, Reference
from jointscope.fx.objects import tensors_in
from jointscope.model.faults import Layout, Mismatch
from jointscope.model.records import Function, Source
from jointscope.record.step import Step

LAYOUTS: tuple[Layout, ...] = ("sliced", "transposed")
# Ops whose backward hands on a gradient in that layout. No such gradient spans fewer bytes than a dense one.
_LAYOUT_OPS: dict[Layout | None, Callable[[Tensor], Tensor]] = {
    None: lambda output: output,
    "sliced": lambda output: (
        torch.cat([output, output.detach()], -1)
        if output.dim() > 1
        else torch.stack([output, output.detach()], -1)
    ),
    "transposed": lambda output: output.transpose(0, -1).contiguous(),
}
_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "ipow")
_MAY_DO_NOTHING = ("to", "contiguous", "type_as", "type", "float", "half", "bfloat16", "double")


def isolated_reference(sample: Sample, layout: Layout | None = None, keep_repeats: bool = False) -> Reference:
    """Eager results for just this call. `layout` is made inside the graph, or AOTAutograd would undo it."""
    function = sample.function
    layout_op = _LAYOUT_OPS[layout]

    def step(*args: Any) -> Any:
        with autocast:
            outputs = function.apply(*args)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            return [layout_op(each) for each in outputs if isinstance(each, Tensor) and each.requires_grad]

    autocast = sample.autocast()
    with torch.enable_grad():
        args = sample.fresh_arguments()
    if keep_repeats:
        args = tuple(args[at] for at in sample.first_positions)
    precision = coarsest(each.dtype for each in tensors_in([args, sample.forward().outputs]))
    return Reference(Step(step, args, {}, None, weighted=True), precision)


def explain(
    mismatch: Mismatch, sample: Sample, backend: Backend, captured: Sequence[Function]
) -> Mismatch | None:
    """`mismatch` with this Function as its cause, if the Function disagrees on its own."""
    blamed = replace(mismatch, function=sample.name, source=sample.source)
    if isolated_reference(sample).compare(backend):
        line = _line_that_aliases_a_result(captured, sample.name)
        return replace(blamed, source=line, cause="aliases its result") if line else blamed
    has_repeats = len(set(sample.first_positions)) < len(sample.args)
    if has_repeats and isolated_reference(sample, keep_repeats=True).compare(backend):
        return replace(blamed, cause="repeats an argument")
    for layout in LAYOUTS:
        if isolated_reference(sample, layout).compare(backend):
            line = stride_reading_line(sample)
            return replace(blamed, source=line, cause="reads strides", layout=layout) if line else blamed
    return None


def _line_that_aliases_a_result(functions: Sequence[Function], name: str) -> Source | None:
    """The line of an in-place op or a no-op cast in forward, whose input and result are both outputs."""
    for function in functions:
        if function.name == name and function.forward:
            nodes = {node.name: node for node in function.forward.nodes}
            returned = {each.node for each in function.forward.outputs if each.label.startswith("output")}
            for node in nodes.values():
                if node.inputs and {node.name, node.inputs[0]} <= returned:
                    is_no_op = node.op in _MAY_DO_NOTHING and node.dtype == nodes[node.inputs[0]].dtype
                    if is_no_op or node.op.endswith("_") or node.op in _IN_PLACE_OPERATORS:
                        return node.source
    return None
