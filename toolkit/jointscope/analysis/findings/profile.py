"""Findings from a step's profile, each with what it costs. Only a large cost makes a warning."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from jointscope.model import step_memory
from jointscope.model.frames import Frame
from jointscope.model.profile import Profile
from jointscope.model.records import Finding, Run, Severity, Source
from jointscope.model.text import byte_size, count, duration, tensor_type
from jointscope.model.waste import DenseMask, UnusedOutput, Waste

Key = TypeVar("Key")

_LARGE = 0.05  # of the step's time, or of its peak
_LEAST_SECONDS = 2e-4
_LEAST_BYTES = 2**20
_HOST_BOUND = 0.25
_CLOCK_DRIFT = 0.05  # the traced kernels can be this much faster than the timed ones, which looks like idling
_SYNCS_LISTED = 5
# How much slower than eager is worth a finding. The backends that generate no kernels are for debugging.
_SLOWER, _SLOWER_WITHOUT_INDUCTOR = 1.25, 2.0


def profile_findings(run: Run, waste: Waste, frames: Sequence[Frame]) -> tuple[Finding, ...]:
    profile = run.profile
    if profile is None or profile.is_estimate:
        return ()
    found = [_unused_output(run, profile, each) for each in waste.unused_outputs]
    found += (_dense_mask(profile, each) for each in waste.dense_masks)
    if run.device.startswith("cuda"):
        found += _waiting(profile)
    if waste.eager and waste.is_slower:
        found += _slower(run, profile, waste.eager)
    if waste.eager:
        found += _larger(profile, waste.eager, frames)
    return tuple(found)


def _severity(profile: Profile, seconds: float = 0.0, nbytes: int = 0) -> Severity:
    is_long = seconds >= max(_LARGE * profile.seconds, _LEAST_SECONDS)
    return "warning" if is_long or nbytes >= max(_LARGE * _peak(profile), _LEAST_BYTES) else "info"


def _peak(profile: Profile) -> int:
    return step_memory.peak(profile.allocations)[1]


def _of_step(profile: Profile, seconds: float) -> str:
    return f"{duration(seconds)} ({seconds / profile.seconds:.0%} of the step)"


def _unused_output(run: Run, profile: Profile, output: UnusedOutput) -> Finding:
    region = run.regions[output.region]
    assert region.forward
    node = next(each for each in region.forward.nodes if each.name == output.node)
    zeros = [profile.allocations[at] for at in output.zeros]
    # Without it there would be no zeros, and the value would be freed once backward has begun with it.
    backward = min((each.start for each in zeros), default=0.0)
    without = [
        replace(each, end=min(backward, each.end or backward))
        if at in output.values and each.start < backward
        else each
        for at, each in enumerate(profile.allocations)
        if at not in output.zeros
    ]
    nbytes = _peak(profile) - step_memory.peak(without)[1]
    seconds = 2 * output.seconds  # the zeros are written, and then read
    made_by = f" from {node.module}" if node.module else ""
    return Finding(
        "unused-output",
        _severity(profile, seconds, nbytes),
        f"{region.name} returns {tensor_type(node.dtype, node.shape)}{made_by}, and the loss does not use "
        f"it after that. Its backward is given {byte_size(sum(each.nbytes for each in zeros))} of zeros "
        f"instead of a gradient. That costs about {byte_size(nbytes)} of the peak, and {duration(seconds)}.",
        node.source,
        "Return only what the loss needs, as in torch.compile(lambda batch: model(**batch).loss). If you "
        "read this tensor afterwards, call .detach() on it inside the compiled function.",
        node=node.name,
    )


def _dense_mask(profile: Profile, mask: DenseMask) -> Finding:
    effect = "only hides later positions" if mask.is_causal else "hides nothing"
    seconds = 0.0 if mask.ratio is None else mask.seconds * max(0.0, 1 - mask.ratio)
    cost = f"It costs about {_of_step(profile, seconds)}" if seconds else "No cost of it could be measured"
    call = "attn_mask=None, is_causal=True" if mask.is_causal else "attn_mask=None"
    fix = f"Unless other batches need the mask for padding, call scaled_dot_product_attention with {call}."
    if mask.source and re.search(r"transformers[/\\]", mask.source.file):
        fix += (
            " transformers builds a mask whenever it is compiled. To leave it out, make the "
            "create_causal_mask of your model's file return None: modeling_llama.create_causal_mask = "
            "lambda *args, **kwargs: None."
        )
    return Finding(
        "dense-mask",
        _severity(profile, seconds),
        f"Attention reads a mask of {list(mask.shape)} that {effect}, in {count(mask.calls, 'call')} that "
        f"take {duration(mask.seconds)} in all. {cost}.",
        mask.source,
        fix,
    )


def _waiting(profile: Profile) -> Iterator[Finding]:
    # Had Python not waited, it would have been that far ahead, with launches to fill the idle time.
    waited = sum(each.seconds for each in profile.syncs)
    lost = min(profile.idle_seconds, waited)
    for sync in sorted(profile.syncs, key=lambda each: -each.seconds)[:_SYNCS_LISTED]:
        seconds = lost * sync.seconds / waited if waited else 0.0
        yield Finding(
            "host-sync",
            _severity(profile, seconds - _CLOCK_DRIFT * profile.seconds),
            f"{sync.op or 'A call'} makes Python wait for the GPU, {count(sync.calls, 'time')} a step. The "
            f"GPU then runs out of work for about {_of_step(profile, seconds)}.",
            sync.source,
            "Keep the value in a tensor on the GPU, and read it only every few steps. For a copy to the "
            "GPU, pin the memory and pass non_blocking=True.",
        )
    # Idle time outside the gaps is not Python's: the kernel was launched and waited, as on a shared GPU.
    idle = min(profile.idle_seconds, sum(gap.seconds for gap in profile.gaps)) - lost
    if idle >= max(_HOST_BOUND * profile.seconds, _LEAST_SECONDS):
        gaps = _totals(((gap.source, gap.activity), gap.seconds) for gap in profile.gaps)
        (source, activity), longest = max(gaps.items(), key=lambda each: each[1])
        how = "the whole step with js.graphed"
        how += "" if profile.pool_bytes else ', or its compiled part with mode="reduce-overhead"'
        yield Finding(
            "host-bound",
            "warning",
            f"The GPU waits for Python for {_of_step(profile, idle)}. In {longest / sum(gaps.values()):.0%} "
            f"of that time, Python is busy with {activity or 'this line'}.",
            source,
            f"If that launches kernels, replay {how}, or use a larger batch. If it prepares data, give the "
            "DataLoader workers.",
        )


def _slower(run: Run, profile: Profile, eager: Profile) -> Iterator[Finding]:
    has_inductor = any(region.forward_code for region in run.regions)
    ratio, seconds = profile.seconds / eager.seconds, profile.seconds - eager.seconds
    if ratio < (_SLOWER if has_inductor else _SLOWER_WITHOUT_INDUCTOR) or seconds < _LEAST_SECONDS:
        return
    message = f"Compiled, the step takes {duration(profile.seconds)}, and eager {duration(eager.seconds)}."
    compiled, plain = (
        _totals((_line(span.source), span.seconds) for span in each.spans if span.phase != "optimizer")
        for each in (profile, eager)
    )
    source, added = _most_added(compiled, plain)
    # Each further launch also costs the host time, which no span shows.
    launches = [sum(_line(span.source) == source for span in each.spans) for each in (profile, eager)]
    least = seconds * (0.1 if launches[0] > launches[1] else 0.5)
    if source and added >= max(0.5 * (sum(compiled.values()) - sum(plain.values())), least):
        graphs = (graph for each in run.regions for graph in (each.forward, each.backward) if graph)
        rewritten = "as exp(cumsum(log(x)))" if "cumprod" in source.text else "with other ops"
        ops = sum(node.computes and _line(node.source) == source for graph in graphs for node in graph.nodes)
        yield Finding(
            "worse-than-eager",
            "warning",
            f"{message} This line became {count(ops, 'op')}, and takes {duration(compiled[source])} against "
            f"{duration(plain[source])}.",
            source,
            f"Write it {rewritten}, or move it to a function under torch.compiler.disable.",
        )
    elif run.regions:
        yield Finding(
            "worse-than-eager",
            "warning",
            f"{message} No line explains that: the time goes into calling the compiled code.",
            run.regions[0].source,
            "Compile a larger part of the model in one piece, or leave a step this small eager.",
        )


def _larger(profile: Profile, eager: Profile, frames: Sequence[Frame]) -> Iterator[Finding]:
    nbytes = _peak(profile) - _peak(eager)
    if _severity(profile, nbytes=nbytes) != "warning":
        return
    compiled, plain = (
        _totals((_line(block.source), block.nbytes) for block in step_memory.alive_at_peak(each.allocations))
        for each in (profile, eager)
    )
    source, added = _most_added(compiled, plain)
    message = (
        f"Compiled, the step's peak is {byte_size(_peak(profile))}, and eager's {byte_size(_peak(eager))}."
    )
    if source:
        message += f" At the peak, {source} holds {byte_size(added)} more."
    fix = "Limit what backward keeps, with js.compile(peak=...) or torch.utils.checkpoint."
    if found := next((each for frame in frames for each in frame.breaks if not each.intended_by), None):
        message += " What crosses a graph break must be written out, and its gradient too."
        source, fix = (
            found.source,
            "Remove this graph break, or move it to where only small tensors are alive.",
        )
    yield Finding("worse-than-eager", "warning", message, source, fix)


def _totals(amounts: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    totals: dict[Key, float] = defaultdict(float)
    for key, amount in amounts:
        totals[key] += amount
    return totals


def _line(source: Source | None) -> Source | None:
    """A comprehension or a lambda is a function of its own, on the same line."""
    return source and replace(source, function="")


def _most_added(
    after: dict[Source | None, float], before: dict[Source | None, float]
) -> tuple[Source | None, float]:
    added = ((source, amount - before[source]) for source, amount in after.items() if source)
    return max(added, key=lambda each: each[1], default=(None, 0.0))
