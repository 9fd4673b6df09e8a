"""Findings on eager autograd around compiled graphs: checkpointing, partial backwards and hooks."""

from collections.abc import Iterator, Sequence

from jointscope.analysis.findings.backward_errors import backward_error_findings
from jointscope.model.autograd import (
    BackwardCall,
    Checkpoint,
    HooksAround,
    PartialBackward,
    Refusal,
    Restrided,
)
from jointscope.model.records import Finding, Run, Severity, find_region, frame_name
from jointscope.model.text import listed

_ONE_NODE = "A compiled region is one autograd node, which cannot be split"
_KEEP_EAGER = (
    "Leave the layers whose gradients you split uncompiled, or detach what a pass does not need and compile "
    "each pass on its own."
)
_NO_DONATION = "torch._functorch.config.donated_buffer = False"


def autograd_findings(run: Run, facts: Sequence[object]) -> tuple[Finding, ...]:
    found = [each for checkpoint in run.checkpoints for each in _checkpoint_findings(run, checkpoint)]
    found += (_refusal(run, fact) for fact in facts if isinstance(fact, Refusal))
    by_region: dict[str, list[PartialBackward]] = {}
    for fact in facts:
        if isinstance(fact, PartialBackward):
            by_region.setdefault(fact.region, []).append(fact)
    found += (_partial_backward(run, calls) for calls in by_region.values())
    return (*backward_error_findings(run, facts), *dict.fromkeys(found), *_hook_findings(run, facts))


def _name(run: Run, compile_id: str) -> str:
    region = find_region(run, compile_id)
    return f"{frame_name(region)} [{compile_id}]" if region else compile_id


def _partial_backward(run: Run, calls: list[PartialBackward]) -> Finding:
    first = max(calls, key=lambda call: call.retains)
    message = (
        f"This call wants {first.wanted} of the {first.computed} gradients of "
        f"{_name(run, first.region)}. {_ONE_NODE}, so it computes them all."
    )
    if not first.retains:
        fix = "Detach the other inputs, or turn their requires_grad off, before the forward."
        return Finding("split-backward", "info", message, first.source, fix)
    message += " Each further call runs the whole backward again, also in a GraphExecGroup."
    fix = f"{_KEEP_EAGER} If retain_graph=True raises once a plain backward has run, set {_NO_DONATION}."
    return Finding("split-backward", "warning", message, first.source, fix)


def _refusal(run: Run, refusal: Refusal) -> Finding:
    if refusal.kind == "nested":
        message = "This GraphExecGroup is inside another. A backward call can belong to one group only."
        return Finding("split-backward", "error", message, refusal.source, "Keep the outer group alone.")
    message = (
        f"This call keeps the graph of {_name(run, refusal.region)}, but an earlier plain backward had "
        f"it compiled with donated buffers: it overwrites what it saved, and can run only once. {_ONE_NODE}."
    )
    fix = f"Set {_NO_DONATION} before compiling."
    return Finding("split-backward", "error", message, refusal.source, fix)


def _checkpoint_findings(run: Run, checkpoint: Checkpoint) -> Iterator[Finding]:
    calls = checkpoint.backward_calls
    name = f"the checkpoint around {checkpoint.name}"
    if checkpoint.reentrant:
        fix = "Pass use_reentrant=False."
        if failed := next((call for call in calls if call.failed), None):
            message = f"This call wants only some gradients, and {name} is reentrant: it gives all or raises."
            yield Finding("split-backward", "error", message, failed.source, fix)
        elif any(call.in_group for call in calls):
            message = (
                f"A GraphExecGroup does not affect {name}: it is reentrant, and runs again in each call."
            )
            yield Finding("split-backward", "info", message, checkpoint.source, fix)
        return
    for call in calls:
        if call.runs and call.variants != checkpoint.variants:
            yield _recompute_mismatch(run, checkpoint, call)
        elif call.in_group and call.overlaps and call.failed:
            message = (
                f"This call overlaps an earlier one of its GraphExecGroup: both need the same tensor of "
                f"{name}. A group recomputes the region once, and unpacks each tensor once."
            )
            fix = "Start this call from where the earlier one stopped, or make it outside the group."
            if checkpoint.variants:
                message += f" {_ONE_NODE}, so its calls always overlap."
                fix = _KEEP_EAGER
            yield Finding("split-backward", "error", message, call.source, fix)
    if checkpoint.runs > 2 and len(calls) > 1 and not any(call.overlaps or call.in_group for call in calls):
        message = (
            f"{checkpoint.name} runs {checkpoint.runs} times: in forward, and in each of {len(calls)} "
            "backward calls, although no two of them need the same tensor."
        )
        fix = "Make the calls inside one `with torch.utils.checkpoint.GraphExecGroup():`, and it runs twice."
        yield Finding("split-backward", "info", message, checkpoint.source, fix)


def _recompute_mismatch(run: Run, checkpoint: Checkpoint, call: BackwardCall) -> Finding:
    def describe(variants: tuple[str, ...]) -> str:
        return " and ".join(_describe_variant(run, each) for each in variants) or "eager code"

    outcome = (
        "They do not fit, so torch raised." if call.failed else "Torch accepted them, but they may differ."
    )
    message = (
        f"Under this checkpoint, forward ran {describe(checkpoint.variants)}. Its recompute ran "
        f"{describe(call.variants)}, whose saved tensors went to the first one's backward. {outcome}"
    )
    fix = (
        "Keep it from recompiling between a forward and its backward: pass dynamic=True or dynamic=False to "
        "torch.compile, or compile around the checkpoint. js.compare shows the two regions side by side."
    )
    severity: Severity = "error" if call.failed else "warning"
    return Finding("recompute-mismatch", severity, message, checkpoint.source, fix)


def _describe_variant(run: Run, compile_id: str) -> str:
    if (region := find_region(run, compile_id)) is None:
        return compile_id
    saved = [f"{each.name} [{', '.join(map(str, each.shape))}]" for each in region.saved]
    return f"{region.name} [{compile_id}], which saves {listed(saved, 4)}"


def _hook_findings(run: Run, facts: Sequence[object]) -> Iterator[Finding]:
    ignored = {region.compile_id for region in run.regions}
    ignored -= {region.compile_id for region in run.regions if region.activation_bytes}
    uses = [fact for fact in facts if isinstance(fact, HooksAround) and fact.region not in ignored]
    # Hooks that return the tensor unchanged would save no memory inside the graphs either.
    no_ops = {(use.hook, use.region) for use in uses if use.changes_tensors is False}
    no_ops -= {(use.hook, use.region) for use in uses if use.changes_tensors}
    first_uses = {use.hook: use for use in reversed(uses) if (use.hook, use.region) not in no_ops}
    for use in first_uses.values():
        message = (
            f"{use.hook} runs around {_name(run, use.region)}, and not inside it: every pack after the "
            "whole forward, and every unpack before the whole backward. So all of its activations are at "
            "full size at once, and its peak does not drop."
        )
        fix = "Compile it with js.compile, which moves hooks that it can trace into the graphs."
        yield Finding("hooks-not-inlined", "warning", message, use.source, fix)
    restrided = (fact for fact in reversed(facts) if isinstance(fact, Restrided))
    for fact in {fact.hook: fact for fact in restrided}.values():
        region = find_region(run, fact.region)
        saved = region.saved[fact.position] if region and fact.position < len(region.saved) else None
        tensor = f"{saved.name} ({saved.source})" if saved else f"saved tensor {fact.position}"
        message = (
            f"The hooks of {fact.hook} give {tensor} back with strides {fact.got}, but the backward of "
            f"{_name(run, fact.region)} was compiled for {fact.expected}. Eager accepts any strides; "
            "Inductor fails an assertion, and other backends may fail at a view."
        )
        fix = (
            "Keep the strides: copy into torch.empty_like(t) or torch.empty_strided(t.shape, t.stride()). "
            "Or compile with js.compile, which restores them."
        )
        is_certain = region is None or region.backend == "inductor"
        yield Finding("hook-layout", "error" if is_certain else "warning", message, fact.source, fix)
