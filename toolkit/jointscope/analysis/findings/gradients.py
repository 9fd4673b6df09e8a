"""Turns the faults that `js.check` measured into findings."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from jointscope.analysis.findings import mismatch
from jointscope.analysis.findings.mismatch import off_by
from jointscope.model.faults import Fault, LayoutFault, Mismatch, SavedOverwritten, WrongGradient
from jointscope.model.records import Finding

_TYPICAL_ORIGIN = {"sliced": "as after cat", "transposed": "as after permute", "stride-0": "as after sum"}


def gradient_findings(faults: Iterable[Fault]) -> tuple[Finding, ...]:
    """One for each fault, however many calls showed it."""
    builders: dict[type, Callable[[Any], Finding]] = {
        Mismatch: _mismatch,
        WrongGradient: _wrong_gradient,
        LayoutFault: _layout,
        SavedOverwritten: _overwritten,
    }
    found: dict[object, Finding] = {}
    for fault in faults:
        key = type(fault), fault.function, fault.source, getattr(fault, "argument", None)
        found.setdefault(key, builders[type(fault)](fault))
    return tuple(found.values())


def _mismatch(fault: Mismatch) -> Finding:
    function = fault.function
    if fault.cause == "reads strides":
        cause = (
            f"{function}.backward reads its gradient's strides. Dynamo traced it for a guessed layout and "
            f"made them constants, so with a {fault.layout} gradient it no longer does what eager does."
        )
        fix = "Call .contiguous() on the gradient first, and read the strides of the result."
    elif fault.cause == "aliases its result":
        cause = (
            f"{function}.forward updates its own result in place, or converts it to what it is already. "
            "Dynamo returns the tensor from before that as a second output, and the gradient arrives at "
            "the wrong one. This is a bug in torch."
        )
        fix = "Build the result out of place, drop the conversion, or use a newer torch."
    elif fault.cause == "assumes a layout":
        cause = f"{function}.backward depends on memory layout, which each stage chooses for itself."
        fix = "Fix the gradient-layout finding, and check again."
    elif fault.cause == "repeats an argument":
        cause = f"{function} is given one tensor twice, and disagrees only then. This is a bug in torch."
        fix = "Pass x.view_as(x) as the second one."
    elif function:
        cause = f"{function} disagrees there on its own too."
        fix = (
            f"Look in {function} for what a trace cannot follow, such as state outside ctx or a write "
            "that an op does not declare. Until then, wrap the call in torch.compiler.disable."
        )
    else:
        cause, fix = "", None
    found = fault.diagnosis
    size = off_by(fault.error)
    message = f"{fault.stage} is the first stage that disagrees with eager: {fault.what} is {size}."
    message = " ".join(filter(None, (message, cause, *mismatch.sentences(found))))
    source = mismatch.source_of(found) or fault.source
    fix = fix if fix and not found.setting else mismatch.fix_for(found)
    return Finding("gradient-mismatch", "error", message, source, fix, function)


def _wrong_gradient(fault: WrongGradient) -> Finding:
    subject = f"The gradient that {fault.function}.backward returns for {fault.argument}"
    accept = f'If you meant it, pass ignore=["gradient-wrong:{fault.function}"] to assert_clean.'
    if fault.locally_constant:
        message = (
            f"{subject} is not zero, though forward is locally constant in it, as with a "
            "straight-through estimator."
        )
        fix = f"Return zero, or the gradient of another argument if they are swapped. {accept}"
        return Finding("gradient-wrong", "warning", message, fault.source, fix, fault.function)
    if math.isnan(fault.error):
        message = f"{subject} has NaNs, though its inputs and outputs are finite."
        fix = "Guard its divisions and roots where an input is zero, with an epsilon or with torch.where."
        return Finding("gradient-wrong", "error", message, fault.source, fix, fault.function)
    if fault.ignored_outputs:
        outputs = " and ".join(map(str, fault.ignored_outputs))
        message = (
            f"{subject} leaves out differentiable output {outputs}. It is right only while no loss uses that."
        )
        fix = "Add that output's share, or call ctx.mark_non_differentiable on it in forward."
        return Finding("gradient-wrong", "error", message, fault.source, fix, fault.function)
    if fault.ratio is None:
        size = off_by(fault.error)
    else:
        size = f"{fault.ratio:g} times the true one" if fault.ratio else "zero or None"
    message = f"{subject} disagrees with finite differences of its forward, in eager too: it is {size}."
    fix = f"Check signs, factors, masks, reductions and the order of the returned gradients. {accept}"
    return Finding("gradient-wrong", "error", message, fault.source, fix, fault.function)


def _layout(fault: LayoutFault) -> Finding:
    when = "when its incoming gradient is " + " or ".join(
        f"{each} ({_TYPICAL_ORIGIN[each]})" for each in fault.layouts
    )
    fix = "Call .contiguous() on the gradient before using it."
    if fault.raised:
        message = f"{fault.function}.backward raises {when}: {fault.raised}"
        return Finding("gradient-layout", "warning", message, fault.source, fix, fault.function)
    message = (
        f"{fault.function}.backward is wrong {when}. {fault.kernel or 'It'} assumes dense memory. "
        "Eager is wrong as well, and gradcheck, which passes dense gradients, does not notice."
    )
    return Finding("gradient-layout", "error", message, fault.source, fix, fault.function)


def _overwritten(fault: SavedOverwritten) -> Finding:
    writer = f", with {fault.kernel}" if fault.kernel else ""
    message = (
        f"{fault.function}.backward overwrites what forward saved{writer}: {', '.join(fault.tensors)}. "
        "Any other reader of that memory, or a second backward, gets wrong values."
    )
    fix = (
        "Write to a new tensor. If nothing else reads it, pass "
        f'ignore=["backward-mutates-saved:{fault.function}"] to assert_clean.'
    )
    return Finding("backward-mutates-saved", "warning", message, fault.source, fix, fault.function)
