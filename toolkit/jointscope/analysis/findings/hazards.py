"""Findings on overwritten gradients, state, custom ops, stale graphs and redrawn random numbers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from jointscope.analysis.findings import advice
from jointscope.model import hazards
from jointscope.model.records import Finding
from jointscope.model.text import listed

_OP_FIXES = {
    "mutations": "Name the argument in mutates_args, or as Tensor(a!) in the schema.",
    "aliasing": "Return a .clone() of it, or return nothing and declare the write in mutates_args.",
    "fake": (
        "Make the fake take the real op's arguments, and return its sizes, strides and dtype. Inductor's "
        "cache keeps the code made for the old fake, so then set TORCHINDUCTOR_CACHE_DIR to an empty folder."
    ),
    "autograd": "Give it a backward with torch.library.register_autograd.",
}


def hazard_findings(facts: Iterable[object]) -> tuple[Finding, ...]:
    builders: dict[type, Callable[[Any], Finding]] = {
        hazards.OpDeclaration: _declaration,
        hazards.StageRaised: _raised,
        hazards.StaleModule: _stale,
        hazards.Unfrozen: _unfrozen,
        hazards.Redrawn: _redrawn,
        hazards.BackwardAutocast: _autocast,
        hazards.GradientOverwritten: _overwritten,
        hazards.StateMismatch: _state,
        hazards.GradientPresence: _presence,
    }
    facts = list(facts)
    found = (build(fact) for kind, build in builders.items() for fact in facts if type(fact) is kind)
    # A later fact about the same line knows more: it comes from js.check's own tests.
    return tuple({(each.code, each.function or each.message, each.source): each for each in found}.values())


def with_causes(causes: tuple[Finding, ...], findings: Iterable[Finding]) -> Iterator[Finding]:
    """Puts `causes` first, and refers a mismatch to the one that can explain it."""
    findings = list(findings)
    measured = {each.fix for each in findings if each.code == "gradient-mismatch"}
    yield from (each for each in causes if each.code != "gradient-mismatch" or each.fix not in measured)
    unrelated = ("stale-graph", "compile-error")
    codes = [each.code for each in causes if each.severity == "error" and each.code not in unrelated]
    for each in findings:
        if codes and each.code == "gradient-mismatch":
            each = replace(each, fix=f"Fix the {codes[0]} finding first. If this one stays: {each.fix}")
        yield each


def _overwritten(fact: hazards.GradientOverwritten) -> Finding:
    writer = f", with {fact.kernel}" if fact.kernel else ""
    subject = f"{fact.function}.backward" if fact.function else "This tensor hook"
    message = f"{subject} overwrites its incoming gradient{writer}. "
    fix = "Write to a new tensor, or .clone() the gradient first."
    fix = fix if fact.function else "Return a new tensor from the hook, as in g * 2 for g.mul_(2)."
    fix = f"Pass {fact.switch}=False." if fact.switch else fix
    if fact.harms is None:
        message += "That does no harm in this step. It would if the output were added to another branch."
        return Finding("backward-mutates-gradient", "info", message, fact.source, fix, fact.function)
    message += (
        f"Another node reads that memory afterwards, as when + hands one gradient to both of its operands, "
        f"so {fact.harms} is off by {fact.error:.0%}, in eager too."
    )
    return Finding("backward-mutates-gradient", "error", message, fact.source, fix, fact.function)


def _raised(fact: hazards.StageRaised) -> Finding:
    failure = fact.failure
    message = (
        f"The step runs in eager, but under {fact.stage} it raises {failure.exception}: {failure.message}"
    )
    return Finding("compile-error", "error", message, failure.source, advice.fix_for_failure(failure))


def _state(fact: hazards.StateMismatch) -> Finding:
    tensors = listed(fact.tensors)
    message = {
        "eager": f"Eager changes {tensors}, and the step under {fact.stage} does not.",
        "compiled": f"The step under {fact.stage} changes {tensors}, and eager does not.",
        "both": f"The step under {fact.stage} leaves other values in {tensors} than eager does.",
    }[fact.changed_by]
    if fact.repeated_in_backward:
        message += " Eager runs this line again when a checkpoint recomputes it, and so writes twice."
        fix = "Move the write out of the checkpointed function."
        return Finding("state-mismatch", "warning", message, fact.source, fix)
    fix = "Move the write into a function under torch.compiler.disable."
    if fact.custom_op:
        message += f" {fact.custom_op} writes there without declaring it, so the compiler may drop the call."
        fix = _OP_FIXES["mutations"]
    return Finding("state-mismatch", "error", message, fact.source, fix)


def _presence(fact: hazards.GradientPresence) -> Finding:
    eager = "zero" if fact.compiled == "None" else "None"
    message = (
        f"The .grad of {listed(fact.tensors)} is {fact.compiled} under {fact.stage}, and {eager} in eager. "
        "Optimizers skip None, but apply weight decay and momentum to any other."
    )
    if fact.region is None:
        fix = "Turn requires_grad off for what the step does not train."
        return Finding("state-mismatch", "warning", message, fact.source, fix)
    message = (
        f"{fact.region} returns this value, which gets no gradient, so backward runs on zeros. {message}"
    )
    fix = "Return only what the loss needs, or call .detach() on this value inside the compiled function."
    return Finding(
        "unused-output", "error" if fact.compiled == "NaN" else "warning", message, fact.source, fix
    )


def _declaration(fact: hazards.OpDeclaration) -> Finding:
    declared = {"fake": "fake", "autograd": "registration"}.get(fact.differs_from, "schema")
    message = f"{fact.op} differs from its {declared}, which the compiler trusts: {fact.detail}."
    return Finding("op-declaration", "error", message, fact.source, _OP_FIXES[fact.differs_from], fact.op)


def _stale(fact: hazards.StaleModule) -> Finding:
    fix = "Do that before the first compiled call, or call torch.compiler.reset() after it."
    if fact.change == "forward":
        message = f"{fact.module}.forward was replaced after compiling, and the graph still runs the old one."
    else:
        owner = fact.module if fact.change == "hook" else "all modules"
        message = f"The {fact.hook} was added to {owner}, but the compiled graph lacks it and never runs it."
    if fact.change == "hook":
        fix = (
            "Set torch._dynamo.config.skip_nnmodule_hook_guards = False before compiling, or call "
            "torch.compiler.reset() after adding the hook."
        )
    return Finding("stale-graph", "error", f"{message} No guard notices the change.", fact.source, fix)


def _unfrozen(fact: hazards.Unfrozen) -> Finding:
    message = (
        f"requires_grad was turned on after compiling for {listed(fact.parameters)}, but the graph that "
        "still runs computes no such gradient. No guard notices the change."
    )
    fix = (
        "Set torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False before compiling, or "
        "call torch.compiler.reset() after unfreezing."
    )
    return Finding("stale-graph", "error", message, fact.source, fix)


def _autocast(fact: hazards.BackwardAutocast) -> Finding:
    message = (
        f"This line's matmul runs in {fact.forward}, but its compiled backward runs in {fact.backward}, "
        "where gradients may overflow or lose precision. Backward was traced under the autocast around the "
        "compiled call, and keeps it even if you call backward outside."
    )
    fix = "Set torch._functorch.config.backward_pass_autocast = 'off'."
    return Finding("gradient-mismatch", "warning", message, fact.source, fix)


def _redrawn(fact: hazards.Redrawn) -> Finding:
    effect = "It draws other random numbers than forward did, so the gradients belong to another forward."
    if fact.region:
        message = f"The partitioner made the backward of {fact.region} recompute {fact.name}. {effect}"
        fix = "Set activation_memory_budget to 1, and save memory with torch.utils.checkpoint."
    elif fact.generator:
        message = f"This checkpoint recomputes {fact.name} without restoring {fact.generator}. {effect}"
        fix = "Draw outside the checkpoint and pass the result in, or use torch's default generator."
    else:
        message = f"This checkpoint recomputes {fact.name} without restoring the random state. {effect}"
        fix = "Pass preserve_rng_state=True, which is the default."
    return Finding("rng-redrawn", "error", message, fact.source, fix)
