"""Tests how a Function's backward treats memory: odd gradient layouts, and what forward saved."""

from collections.abc import Iterator

import torch
from torch import Tensor

from jointscope.checks.buffers import LAYOUTS, in_layout, roomy_copy, values_for
from jointscope.checks.numbers import TOLERANCES, coarsest, distance, norm
from jointscope.checks.sample import Call, Sample
from jointscope.checks.witness import Touch, Witness
from jointscope.model.faults import Layout, LayoutFault, SavedOverwritten
from jointscope.model.records import Source


def check_layouts(sample: Sample) -> Iterator[LayoutFault]:
    wrong: dict[Layout, Touch | None] = {}
    raising: dict[Layout, str] = {}
    cotangents = sample.forward().cotangents(0)
    usual: dict[int, Tensor] = {}
    for layout in LAYOUTS:
        dense = [values_for(layout, each) for each in cotangents]
        odd = [in_layout(layout, each) for each in dense]
        if all(each.is_contiguous() for each in odd):
            continue
        expected, again = (
            sample.backward(sample.forward(), [roomy_copy(each) for each in dense]) for _ in range(2)
        )
        witness = Witness(sample.backward_name, make_room=True)
        call = sample.forward(witness=Witness(sample.backward_name, make_room=True))
        try:
            actual = sample.backward(call, odd, witness)
        except RuntimeError as error:
            raising[layout] = str(error).partition("\n")[0][:200]
            continue
        tolerance = TOLERANCES[coarsest([*witness.dtypes, *(each.dtype for each in odd)])]
        # A uniform gradient cancels in softmax and the norms, and what is left is rounding.
        usual = usual or sample.backward(sample.forward(), [roomy_copy(each) for each in cotangents])
        if any(
            distance(expected[at], actual[at])
            > tolerance * max(norm(expected[at]), norm(usual[at])) + 4 * distance(expected[at], again[at])
            for at in expected
        ):
            wrong[layout] = witness.first_touch(odd, "memory", "write", "strides")
    if wrong:
        touch = next(iter(wrong.values()))
        yield LayoutFault(sample.name, tuple(wrong), _line(touch, sample), touch.kernel if touch else None)
    elif raising:
        yield LayoutFault(sample.name, tuple(raising), sample.return_line, None, next(iter(raising.values())))


def stride_reading_line(sample: Sample) -> Source | None:
    """Where backward asks for the strides of a gradient that it has not made dense first."""
    call, witness = sample.forward(witness=Witness("", make_room=True)), Witness("", make_room=True)
    odd = [in_layout("sliced", each) for each in call.cotangents(0)]
    try:
        sample.backward(call, odd, witness)
    except RuntimeError:  # check_layouts reports it
        return None
    touch = witness.first_touch(odd, "strides")
    return touch.line if touch and not all(each.is_contiguous() for each in odd) else None


def check_saved(sample: Sample) -> Iterator[SavedOverwritten]:
    call, witness = sample.forward(), Witness(sample.backward_name)
    if not call.outputs:
        return
    saved = {
        _name(sample, call, each, f"saved tensor {at}"): each
        for at, each in enumerate(call.ctx.saved_tensors)
        if each is not None
    }
    saved |= {f"ctx.{name}": each for name, each in vars(call.ctx).items() if isinstance(each, Tensor)}
    before = {name: each.detach().clone() for name, each in saved.items()}
    sample.backward(call, [roomy_copy(each) for each in call.cotangents(0)], witness)
    changed = [name for name, each in saved.items() if not _is_same(before[name], each)]
    if changed:
        touch = witness.first_touch([saved[changed[0]]], "write", "memory")
        yield SavedOverwritten(
            sample.name, tuple(changed), _line(touch, sample), touch.kernel if touch else None
        )


def _name(sample: Sample, call: Call, saved: Tensor, otherwise: str) -> str:
    for position, argument in enumerate(call.args):
        if isinstance(argument, Tensor) and argument.data_ptr() == saved.data_ptr():
            return f"its input {sample.argument_name(position)}"
    return otherwise


def _is_same(before: Tensor, after: Tensor) -> bool:
    return before.shape == after.shape and bool(
        torch.all((before == after) | ((before != before) & (after != after)))
    )


def _line(touch: Touch | None, sample: Sample) -> Source | None:
    return (touch.line_in_backward or touch.line) if touch else sample.return_line
