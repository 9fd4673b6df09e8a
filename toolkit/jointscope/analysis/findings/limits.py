"""The finding for a step that went, or can go, over `memory=` or `peak=`."""

from collections.abc import Iterable, Iterator

from jointscope.model import step_memory
from jointscope.model.plan import OverLimit
from jointscope.model.profile import Profile
from jointscope.model.records import Finding, Run
from jointscope.model.text import byte_size, size_argument


def limit_findings(run: Run, facts: Iterable[object]) -> Iterator[Finding]:
    reported = [each for each in facts if isinstance(each, OverLimit)]
    yield from map(_reported, reported)
    profile = run.profile
    if profile and profile.limit_bytes and all(each.argument != "memory" for each in reported):
        yield from _profiled(profile, profile.limit_bytes, run.device)


def _reported(over: OverLimit) -> Finding:
    limit, nbytes = byte_size(over.limit_bytes), byte_size(over.nbytes)
    if over.argument == "peak":
        message = (
            f"peak= limits each call to {limit}, but {over.calls} calls wait for their backward at once. "
            f"Together their plans come to {nbytes}."
        )
        fix = "Pass memory= in place of peak=, with a limit for the whole step, parameters included."
        return Finding("over-limit", "warning", message, over.source, fix)
    if over.refusal:
        message, _, advice = over.refusal.partition("\nTo go lower:")
        fix = (
            f'Pass memory="{size_argument(over.nbytes)}".'
            if over.nbytes
            else "Raise pinned=, or set it to 0."
        )
        fix += f" Or go lower:{advice}" if advice else ""
        return Finding("over-limit", "error", message, over.source, fix)
    message = (
        f"One step took {nbytes} under plans that were made for {limit}. Later steps were planned again."
    )
    excess = byte_size(over.nbytes - over.limit_bytes)
    fix = f"If there is no room for that one step, lower memory= by {excess}."
    return Finding("over-limit", "warning", message, over.source, fix)


def _profiled(profile: Profile, limit: int, device: str) -> Iterator[Finding]:
    """A plan can only help from the first planned call to the end of backward."""
    when, peak = step_memory.peak(profile.allocations)
    if peak > limit:
        last = next((each for each in profile.allocations if each.start == when), None)
        parts = step_memory.peak_by_role(profile.allocations)
        listed = ", ".join(f"{role} {byte_size(size)}" for role, size in parts.items() if 100 * size >= peak)
        message = f"The step peaks at {byte_size(peak)}, but memory= is {byte_size(limit)}: {listed}."
        fix = (
            f'Make this line allocate less, or pass memory="{size_argument(peak)}". No plan lowers a peak '
            "that comes before the first compiled call or after backward."
        )
        if device == "cpu" and parts["saved"]:  # the plans would fill a higher limit too
            fix = (
                "Pass the whole batch to a module that has the compiled code inside it. On the CPU, the "
                "plans leave no room for a tensor that only eager code outside that module reads."
            )
        yield Finding("over-limit", "warning", message, last.source if last else None, fix)
