"""Tests whether a Function's backward handles non-contiguous gradients, and leaves what it reads intact."""

from collections.abc import Iterator

import torch
from torch import Tensor

from jointscope.checks.layouts import LAYOUTS, in_layout, padded_copy
from jointscope.checks.numerics import TOLERANCES, coarsest, distance, norm
from jointscope.checks.sample import Call, Sample
from jointscope.checks.tracer import Access, Tracer
from jointscope.model.faults import Layout, LayoutFault, SavedOverwritten
from jointscope.model.hazards import GradientOverwritten
from jointscope.model.records import Source


def check_layouts(sample: Sample) -> Iterator[LayoutFault]:
    wrong: dict[Layout, Access | None] = {}
    raising: dict[Layout, str] = {}
    cotangents = sample.forward().cotangents(0)
    typical: dict[int, Tensor] = {}
    for layout in LAYOUTS:
        # A stride-0 tensor can hold only one value.
        dense = [torch.full_like(each, 1.5) if layout == "stride-0" else each for each in cotangents]
        strided = [in_layout(layout, each) for each in dense]
        if all(each.is_contiguous() for each in strided):
            continue
        expected = sample.backward(sample.forward(), dense)
        again = sample.backward(sample.forward(), dense)
        tracer = Tracer(sample.backward_name, pad=True)
        call = sample.forward(tracer=Tracer(sample.backward_name, pad=True))
        try:
            actual = sample.backward(call, strided, tracer, keep_layout=True)
        except RuntimeError as error:
            raising[layout] = str(error).partition("\n")[0][:200]
            continue
        tolerance = TOLERANCES[coarsest([*tracer.dtypes, *(each.dtype for each in strided)])]
        # A uniform gradient cancels to rounding error in softmax and norms, so it cannot set the scale.
        typical = typical or sample.backward(sample.forward(), cotangents)
        if any(
            distance(expected[at], actual[at])
            > tolerance * max(norm(expected[at]), norm(typical[at])) + 4 * distance(expected[at], again[at])
            for at in expected
        ):
            wrong[layout] = tracer.first_access(strided, "memory", "write", "strides")
    if wrong:
        access = next(iter(wrong.values()))
        yield LayoutFault(sample.name, tuple(wrong), *_line_and_kernel(access, sample))
    elif raising:
        yield LayoutFault(sample.name, tuple(raising), sample.return_line, None, next(iter(raising.values())))


def stride_reading_line(sample: Sample) -> Source | None:
    """The line where backward reads the strides of a gradient that it has not made contiguous, if any."""
    call = sample.forward(tracer=Tracer("", pad=True))
    tracer = Tracer("", pad=True)
    strided = [in_layout("sliced", each) for each in call.cotangents(0)]
    try:
        sample.backward(call, strided, tracer, keep_layout=True)
    except RuntimeError:  # check_layouts reports it
        return None
    access = tracer.first_access(strided, "strides")
    return access.line if access and not all(each.is_contiguous() for each in strided) else None


def check_saved(sample: Sample) -> Iterator[SavedOverwritten]:
    call = sample.forward()
    tracer = Tracer(sample.backward_name)
    if not call.outputs:
        return
    saved = {
        _name(sample, call, each, f"saved tensor {at}"): each
        for at, each in enumerate(call.ctx.saved_tensors)
        if each is not None
    }
    saved |= {f"ctx.{name}": each for name, each in vars(call.ctx).items() if isinstance(each, Tensor)}
    before = {name: each.detach().clone() for name, each in saved.items()}
    sample.backward(call, call.cotangents(0), tracer)
    changed = [name for name, each in saved.items() if not is_same(before[name], each)]
    if changed:
        access = tracer.first_access([saved[changed[0]]], "write", "memory")
        yield SavedOverwritten(sample.name, tuple(changed), *_line_and_kernel(access, sample))


def check_incoming(sample: Sample) -> Iterator[GradientOverwritten]:
    call = sample.forward()
    if not call.outputs:
        return
    tracer = Tracer(sample.backward_name)
    before = call.cotangents(0)
    given = [padded_copy(each) for each in before]
    sample.backward(call, given, tracer, keep_layout=True)
    if changed := [each for each, kept in zip(given, before, strict=True) if not is_same(kept, each)]:
        access = tracer.first_access(changed, "write", "memory")
        yield GradientOverwritten(sample.name, *_line_and_kernel(access, sample), switch=None)


def _name(sample: Sample, call: Call, saved: Tensor, otherwise: str) -> str:
    for position, argument in enumerate(call.args):
        if isinstance(argument, Tensor) and argument.data_ptr() == saved.data_ptr():
            return f"its input {sample.argument_name(position)}"
    return otherwise


def is_same(before: Tensor, after: Tensor) -> bool:
    return before.shape == after.shape and bool(((before == after) | (before.isnan() & after.isnan())).all())


def _line_and_kernel(access: Access | None, sample: Sample) -> tuple[Source | None, str | None]:
    return (access.line_in_backward or access.line, access.kernel) if access else (sample.return_line, None)
