"""Findings on CUDA graphs that re-record, are skipped, or overwrite outputs that are still in use."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from jointscope.model.cudagraphs import Churn, Skip, subject
from jointscope.model.records import Finding, Run, Source, find_region, frame_name
from jointscope.model.text import graph_name, listed

# Fewer re-recordings than this are normal, as for a second set of weights or a short last batch.
_MIN_STEPS = 3
_QUIET_STEPS = 100
_BUCKETS = 4
_BUCKET_MULTIPLE = 8
_MARK_STEP = "torch.compiler.cudagraph_mark_step_begin()"
_CAUSES = {
    "moved": ("got new storage", "Update it in place, as with .copy_() or .sub_()."),
    "value": (
        "changed",
        "Keep it in a tensor on the GPU, and update that in place. A learning rate can change only if the "
        "optimizer has capturable=True, or is SGD with fused=True.",
    ),
    "alive": ("was still alive", "Release it at the same point of every step, or keep a clone instead."),
    "pool": (
        "lay elsewhere in the pool",
        "Pass the same output of the same earlier call in every step, or else a clone. If several forwards "
        "await their backwards, run those in the same order in every step.",
    ),
}


def cudagraph_findings(run: Run) -> tuple[Finding, ...]:
    skips = dict.fromkeys(_skip(run, skip) for skip in run.cudagraphs.skips)
    return (*_overwrites(run), *_pending_backwards(run), *_rerecords(run), *skips)


def buckets(sizes: Sequence[int]) -> list[int]:
    """Sizes to pad to: the quartiles of the sorted `sizes`, rounded up to a multiple of 8."""
    ends = (sizes[-(-len(sizes) * share // _BUCKETS) - 1] for share in range(1, _BUCKETS + 1))
    return sorted({-(-end // _BUCKET_MULTIPLE) * _BUCKET_MULTIPLE for end in ends})


def _rerecords(run: Run) -> Iterator[Finding]:
    def is_unsettled(churn: Churn) -> bool:
        quiet = (run.cudagraphs.steps or 0) - 1 - churn.last_step
        times = len(churn.sizes) - _BUCKETS if churn.cause == "size" else churn.steps - _MIN_STEPS + 1
        return times > 0 and quiet <= min(churn.last_step, _QUIET_STEPS)

    unsettled = [churn for churn in run.cudagraphs.churn if is_unsettled(churn)]
    # Any other cause also shifts addresses in the memory pool, so report that only if it is the sole cause.
    unsettled = [churn for churn in unsettled if churn.cause != "pool"] or unsettled
    for cause in dict.fromkeys(churn.cause for churn in unsettled):
        yield _rerecord(run, [churn for churn in unsettled if churn.cause == cause])


def _rerecord(run: Run, group: list[Churn]) -> Finding:
    tree = run.cudagraphs
    first = group[0]
    name, source = _region(run, first.compile_id)
    if first.cause == "size":  # the sizes of later tensors follow from the first's
        why = f"{subject(first)} took {len(first.sizes):,} values from {first.sizes[0]} to {first.sizes[-1]}"
        why += ", and each needs recordings of its own"
        fix = f"Pad it up to a few buckets, such as {', '.join(map(str, buckets(first.sizes)))}."
    else:
        happened, fix = _CAUSES[first.cause]
        why = f"{listed([churn.name for churn in group])} {happened} in {first.steps:,} of them"
    if len(first.suspects) == 1:
        source = first.suspects[0]
        why += ", probably at this line"
    tally = f"{tree.counts.get('record', 0):,} recordings and {tree.counts.get('warm-up', 0):,} warm-ups"
    message = f"The CUDA graphs of {name} do not settle, with {tally} in {tree.steps:,} steps: {why}."
    return Finding("cudagraph-rerecord", "warning", message, source, fix)


def _pending_backwards(run: Run) -> Iterator[Finding]:
    pending: Counter[str] = Counter()
    tree = run.cudagraphs
    steps = [list(events) for _, events in itertools.groupby(tree.events, lambda event: event.step)]
    if steps and steps[-1][0].step + steps[-1][0].repeats < (tree.steps or 0):
        steps.pop()  # the cap on events may have cut off its backwards
    for step in steps:
        calls = Counter((event.compile_id, event.phase, event.part) for event in step)
        for compile_id, _, _ in calls:
            # A graph that is split into parts has an event for each part of each call.
            forwards, backwards = (
                max((number for key, number in calls.items() if key[:2] == (compile_id, phase)), default=0)
                for phase in ("forward", "backward")
            )
            pending[compile_id] = max(pending[compile_id], forwards - backwards)
    for compile_id, number in pending.most_common(1):
        if number >= _MIN_STEPS:
            name, source = _region(run, compile_id)
            yield Finding(
                "cudagraph-pending-backward",
                "warning",
                f"{number:,} calls of {name} in a row await a backward that does not come. To torch that is "
                "one step that never ends, so it replays none of them, and holds the memory of all.",
                source,
                f"Call it under torch.no_grad() where no backward follows, or call {_MARK_STEP} before each "
                "call. Clone the outputs that you keep.",
            )


def _skip(run: Run, skip: Skip) -> Finding:
    name, source = _region(run, skip.compile_id)
    source = skip.source or next(_mutation_sources(run, skip), source)
    if not skip.wholly:
        message = (
            f"Part of {name} runs outside its CUDA graphs, which are split there, because of {skip.reason}."
        )
        return Finding("cudagraph-skipped", "info", message, source, _fix_for_skip(skip))
    because = skip.reason if skip.reason.startswith("it ") else f"of {skip.reason}"
    message = f"{name} runs without CUDA graphs, because {because}."
    return Finding("cudagraph-skipped", "warning", message, source, _fix_for_skip(skip))


def _mutation_sources(run: Run, skip: Skip) -> Iterator[Source | None]:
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


def _overwrites(run: Run) -> Iterator[Finding]:
    gradients = [each for each in run.cudagraphs.overwrites if each.kind == "gradient"]
    reads = [each for each in run.cudagraphs.overwrites if each.kind == "read"]
    kept = [each for each in run.cudagraphs.overwrites if each.kind == "kept"]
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
    region = find_region(run, compile_id)
    return (frame_name(region), region.source) if region else (graph_name(compile_id), None)
