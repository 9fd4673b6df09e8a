"""Tells the user why CUDA graphs do not replay, or replay over what is still needed."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from jointscope.model.cudagraphs import Churn, CudaGraphs, Overwrite, Skip, listed, subject
from jointscope.model.records import Finding, Run, Source

# A second set of weights, or a short last batch, is no fault.
_MIN_STEPS = 3
_QUIET_STEPS = 100
_BUCKETS, _BUCKET_MULTIPLE = 4, 8
_MARK = "torch.compiler.cudagraph_mark_step_begin()"
_CAUSES = {
    "moved": ("got new storage", "Update it in place, as with .copy_() or .sub_()."),
    "value": (
        "changed",
        "Keep it in a tensor on the GPU, and update that in place. lr may be such a tensor.",
    ),
    "alive": ("was still alive", "Let go of it at the same point of every step, or keep a clone instead."),
    "pool": ("lay elsewhere in the pool", "Call the compiled functions in the same order in every step."),
}


def cudagraph_findings(run: Run) -> tuple[Finding, ...]:
    tree = run.cudagraphs
    pending = list(_pending_backwards(run))
    return (
        *_overwrites(run, tree.overwrites),
        *pending,
        *_rerecords(run, tree),
        *dict.fromkeys(_skip(run, skip) for skip in tree.skips),
    )


def buckets(sizes: Sequence[int]) -> list[int]:
    """A few round sizes, each of which serves about as many of `sizes` as the next."""
    ends = (sizes[-(-len(sizes) * share // _BUCKETS) - 1] for share in range(1, _BUCKETS + 1))
    return sorted({-(-end // _BUCKET_MULTIPLE) * _BUCKET_MULTIPLE for end in ends})


def _rerecords(run: Run, tree: CudaGraphs) -> Iterator[Finding]:
    def is_unsettled(churn: Churn) -> bool:
        quiet = (tree.steps or 0) - 1 - churn.last_step
        times = len(churn.sizes) - _BUCKETS if churn.cause == "size" else churn.steps - _MIN_STEPS + 1
        return times > 0 and quiet <= min(churn.last_step, _QUIET_STEPS)

    unsettled = [churn for churn in tree.churn if is_unsettled(churn)]
    # What lies where in the pool follows from any other branching.
    unsettled = [churn for churn in unsettled if churn.cause != "pool"] or unsettled
    for cause in dict.fromkeys(churn.cause for churn in unsettled):
        yield _rerecord(run, [churn for churn in unsettled if churn.cause == cause])


def _rerecord(run: Run, group: list[Churn]) -> Finding:
    tree, first = run.cudagraphs, group[0]
    name, source = _region(run, first.compile_id)
    if first.cause == "size":  # the sizes of later tensors follow from the first's
        why = f"{subject(first)} took {len(first.sizes):,} values from {first.sizes[0]} to {first.sizes[-1]}"
        why += ", and each needs recordings of its own"
        fix = f"Pad it up to a few buckets, such as {', '.join(map(str, buckets(first.sizes)))}."
    else:
        happened, fix = _CAUSES[first.cause]
        why = f"{listed([churn.name for churn in group])} {happened} in {first.steps:,} of them"
    if len(first.suspects) == 1:
        (source,), why = first.suspects, f"{why}, probably at this line"
    tally = f"{tree.counts.get('record', 0):,} recordings and {tree.counts.get('warm-up', 0):,} warm-ups"
    message = f"The CUDA graphs of {name} do not settle, with {tally} in {tree.steps:,} steps: {why}."
    return Finding("cudagraph-rerecord", "warning", message, source, fix)


def _pending_backwards(run: Run) -> Iterator[Finding]:
    unanswered: Counter[str] = Counter()
    tree = run.cudagraphs
    steps = [list(events) for _, events in itertools.groupby(tree.events, lambda event: event.step)]
    if steps and steps[-1][0].step + steps[-1][0].repeats < (tree.steps or 0):
        steps.pop()  # the cap on events may have cut off its backwards
    for step in steps:
        calls = Counter((event.compile_id, event.phase, event.part) for event in step)
        most: Counter[tuple[str, str | None]] = Counter()
        for (compile_id, phase, _), number in calls.items():
            most[compile_id, phase] = max(most[compile_id, phase], number)
        for compile_id, _ in most:
            unanswered[compile_id] = max(
                unanswered[compile_id], most[compile_id, "forward"] - most[compile_id, "backward"]
            )
    for compile_id, number in unanswered.most_common(1):
        if number >= _MIN_STEPS:
            name, source = _region(run, compile_id)
            yield Finding(
                "cudagraph-pending-backward",
                "warning",
                f"{number:,} calls of {name} in a row await a backward that does not come. To torch that is "
                "one step that never ends, so it replays none of them, and holds the memory of all.",
                source,
                f"Call it under torch.no_grad() where no backward follows, or call {_MARK} before each "
                "call. Clone the outputs that you keep.",
            )


def _skip(run: Run, skip: Skip) -> Finding:
    name, source = _region(run, skip.compile_id)
    source = next(_writes(run, skip), source)
    if not skip.wholly:
        message = (
            f"Part of {name} runs outside its CUDA graphs, which are split there, because of {skip.reason}."
        )
        return Finding("cudagraph-skipped", "info", message, skip.source or source, _fix_for_skip(skip))
    because = skip.reason if skip.reason.startswith("it ") else f"of {skip.reason}"
    message = f"{name} runs without CUDA graphs, because {because}."
    return Finding("cudagraph-skipped", "warning", message, skip.source or source, _fix_for_skip(skip))


def _writes(run: Run, skip: Skip) -> Iterator[Source | None]:
    for region in run.regions:
        nodes = region.forward.nodes if region.forward and region.compile_id == skip.compile_id else ()
        mutated = {node.name for node in nodes if node.label in skip.mutated}
        yield from (node.source for node in nodes if "copy_" in node.op and node.inputs[0] in mutated)


def _fix_for_skip(skip: Skip) -> str:
    if skip.mutated or "mutated" in skip.reason:
        return "Make it a buffer of the module, or call torch._dynamo.mark_static_address on it first."
    if any(word in skip.reason.lower() for word in ("cpu", "gpu", "device")):
        return "Keep all tensors of the compiled function on one GPU."
    if "limit" in skip.reason:
        return "Remove what makes it record again."
    return "Move that out of the compiled function, or compile without CUDA graphs."


def _overwrites(run: Run, overwrites: Sequence[Overwrite]) -> Iterator[Finding]:
    gradients, reads, kept = (
        [each for each in overwrites if each.kind == kind] for kind in ("gradient", "read", "kept")
    )
    clone = "Clone it outside the compiled function, before the next call."
    if gradients:
        name, source = _region(run, gradients[0].compile_id)
        yield Finding(
            "cudagraph-overwritten",
            "error",
            f"The backward of {name} left {listed([f'{each.name}.grad' for each in gradients])} in the "
            "memory of its CUDA graphs. The next forward took that memory back, and backward then added to "
            "it. Cloning the loss does not help.",
            reads[0].source if reads else source,
            "Set each parameter's .grad to zeros before the loop, and use zero_grad(set_to_none=False).",
        )
    for each in [] if gradients else reads:
        message = f"This line reads {each.name}, after a later call reused its memory."
        yield Finding("cudagraph-overwritten", "error", message, each.source, clone)
    for each in [] if reads else kept:
        message = f"The loop keeps {each.name} from step to step, but each call reuses its memory. "
        message += "Reading an old one raises, or gives the newest values."
        yield Finding("cudagraph-overwritten", "warning", message, each.source, clone)


def _region(run: Run, compile_id: str) -> tuple[str, Source | None]:
    region = next((region for region in run.regions if region.compile_id == compile_id), None)
    if region:
        return region.name, region.source
    return f"region {compile_id}" if compile_id[:1].isdigit() else compile_id, None
