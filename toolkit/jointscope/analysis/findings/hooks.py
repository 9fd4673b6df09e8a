"""Findings on saved-tensor hooks that run around compiled graphs."""

from collections.abc import Iterator, Sequence

from jointscope.analysis.findings.autograd import region_name
from jointscope.model.autograd import HooksAround, Restrided
from jointscope.model.records import Finding, Run


def hook_findings(run: Run, facts: Sequence[object]) -> Iterator[Finding]:
    trivial = {region.compile_id for region in run.regions} - {
        region.compile_id for region in run.regions if region.activation_bytes
    }
    uses = [fact for fact in facts if isinstance(fact, HooksAround) and fact.region not in trivial]
    # Hooks that hand back the very tensor only look on, and would save nothing in the graphs either.
    onlookers = {(use.hook, use.region) for use in uses if use.changes_tensors is False}
    onlookers -= {(use.hook, use.region) for use in uses if use.changes_tensors}
    first_uses = {use.hook: use for use in reversed(uses) if (use.hook, use.region) not in onlookers}
    for use in first_uses.values():
        message = (
            f"{use.hook} runs around {region_name(run, use.region)}, and not inside it: every pack after the "
            "whole forward, and every unpack before the whole backward. So all of its activations are at "
            "full size at once, and its peak does not drop."
        )
        fix = "Compile it with js.compile, which moves hooks that it can trace into the graphs."
        yield Finding("hooks-not-inlined", "warning", message, use.source, fix)
    restrided = (fact for fact in reversed(facts) if isinstance(fact, Restrided))
    for fact in {fact.hook: fact for fact in restrided}.values():
        region = next((region for region in run.regions if region.compile_id == fact.region), None)
        saved = region.saved[fact.position] if region and fact.position < len(region.saved) else None
        tensor = f"{saved.name} ({saved.source})" if saved else f"saved tensor {fact.position}"
        message = (
            f"The hooks of {fact.hook} give {tensor} back with strides {fact.got}, but the backward of "
            f"{region_name(run, fact.region)} was compiled for {fact.expected}. Eager takes any strides; "
            "Inductor fails an assertion, and other backends may fail at a view."
        )
        fix = (
            "Keep the strides: copy into torch.empty_like(t) or torch.empty_strided(t.shape, t.stride()). "
            "Or compile with js.compile, which restores them."
        )
        is_certain = region is None or region.backend == "inductor"
        yield Finding("hook-layout", "error" if is_certain else "warning", message, fact.source, fix)
