"""Findings on eager checkpoints, and on backward passes that are run in parts."""

from collections.abc import Iterator, Sequence

from jointscope.model.autograd import BackwardCall, Checkpoint, PartialBackward, Refusal
from jointscope.model.records import Finding, Run

_ONE_NODE = "A compiled region is one autograd node, which cannot be split"
_KEEP_EAGER = (
    "Leave the layers whose gradients you split uncompiled, or detach what a pass does not need and compile "
    "each pass on its own."
)
_NO_DONATION = "torch._functorch.config.donated_buffer = False"


def autograd_findings(run: Run, facts: Sequence[object]) -> tuple[Finding, ...]:
    found = [each for checkpoint in run.checkpoints for each in _of_checkpoint(run, checkpoint)]
    found += (_refusal(run, fact) for fact in facts if isinstance(fact, Refusal))
    by_region: dict[str, list[PartialBackward]] = {}
    for fact in facts:
        if isinstance(fact, PartialBackward):
            by_region.setdefault(fact.region, []).append(fact)
    found += (_partial(run, calls) for calls in by_region.values())
    return tuple(dict.fromkeys(found))


def region_name(run: Run, compile_id: str) -> str:
    names = (f"{region.name} [{compile_id}]" for region in run.regions if region.compile_id == compile_id)
    return next(names, compile_id)


def _partial(run: Run, calls: list[PartialBackward]) -> Finding:
    first = max(calls, key=lambda call: call.retains)
    message = (
        f"This call wants {first.wanted} of the {first.computed} gradients of "
        f"{region_name(run, first.region)}. {_ONE_NODE}, so it computes them all."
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
        f"This call keeps the graph of {region_name(run, refusal.region)}, but an earlier plain backward had "
        f"it compiled with donated buffers: it overwrites what it saved, and can run only once. {_ONE_NODE}."
    )
    return Finding(
        "split-backward", "error", message, refusal.source, f"Set {_NO_DONATION} before compiling."
    )


def _of_checkpoint(run: Run, checkpoint: Checkpoint) -> Iterator[Finding]:
    calls, name = checkpoint.backward_calls, f"the checkpoint around {checkpoint.name}"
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
            yield _mismatch(run, checkpoint, call)
        elif call.in_group and call.overlaps and call.failed:
            message = (
                f"This call overlaps an earlier one of its GraphExecGroup: both need the same tensor of "
                f"{name}. A group recomputes the region once, and hands each tensor out once."
            )
            fix = "Start this call from where the earlier one stopped, or make it outside the group."
            if checkpoint.variants:
                message, fix = f"{message} {_ONE_NODE}, so its calls always overlap.", _KEEP_EAGER
            yield Finding("split-backward", "error", message, call.source, fix)
    if checkpoint.runs > 2 and len(calls) > 1 and not any(call.overlaps or call.in_group for call in calls):
        message = (
            f"{checkpoint.name} runs {checkpoint.runs} times: in forward, and in each of {len(calls)} "
            "backward calls, although no two of them need the same tensor."
        )
        fix = "Make the calls inside one `with torch.utils.checkpoint.GraphExecGroup():`, and it runs twice."
        yield Finding("split-backward", "info", message, checkpoint.source, fix)


def _mismatch(run: Run, checkpoint: Checkpoint, call: BackwardCall) -> Finding:
    def described(variants: tuple[str, ...]) -> str:
        return (
            " and ".join(f"{region_name(run, each)}{_saves(run, each)}" for each in variants) or "eager code"
        )

    outcome = (
        "They do not fit, so torch raised." if call.failed else "Torch took them, but they may be others."
    )
    message = (
        f"Under this checkpoint, forward ran {described(checkpoint.variants)}. Its recompute ran "
        f"{described(call.variants)}, whose saved tensors went to the first one's backward. {outcome}"
    )
    fix = (
        "Keep it from recompiling between a forward and its backward: pass dynamic=True or dynamic=False to "
        "torch.compile, or compile around the checkpoint. js.compare shows the two regions side by side."
    )
    return Finding(
        "recompute-mismatch", "error" if call.failed else "warning", message, checkpoint.source, fix
    )


def _saves(run: Run, compile_id: str) -> str:
    for region in run.regions:
        if region.compile_id == compile_id:
            shown = [f"{each.name} [{', '.join(map(str, each.shape))}]" for each in region.saved[:4]]
            more = f" and {len(region.saved) - 4} more" * (len(region.saved) > 4)
            return f", which saves {', '.join(shown)}{more}"
    return ""
