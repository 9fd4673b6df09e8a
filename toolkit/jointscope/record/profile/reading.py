"""Reads the trace of one step into a `Profile`, which lacks only the untraced steps' time."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from jointscope.internals import trace
from jointscope.internals.trace import Event
from jointscope.measure.benchmarks import Benchmarks
from jointscope.model.profile import Profile
from jointscope.model.text import count
from jointscope.model.waste import Waste
from jointscope.record.profile import blocks, host, spans, waste
from jointscope.record.profile.census import Census
from jointscope.record.profile.graph_lines import GraphLines
from jointscope.record.profile.masks import Masks
from jointscope.record.profile.places import GraphCall, Places
from jointscope.record.recorder import Recorder


class Boundary(NamedTuple):
    """The payload of a mark at the start or the end of the step, with the ids of the optimizers."""

    optimizers: frozenset[int]


class StreamName(NamedTuple):
    """The payload of a mark around a launch, which reveals the profiler's number for a stream."""

    text: str


@dataclass(frozen=True)
class Reading:
    """In `profile`, `seconds` and `idle_seconds` are as traced."""

    profile: Profile
    waste: Waste
    device: torch.device
    notes: tuple[str, ...]


def read(
    everything: list[Event],
    census: Census,
    recorder: Recorder,
    recordings: Mapping[object, list[Event]],
    masks: Masks | None,
) -> Reading:
    """Without `masks`, nothing is benchmarked."""
    marks = sorted(
        (each for each in trace.descendants(everything) if each.kind == "mark"), key=lambda each: each.start
    )
    first, last = [each for each in marks if isinstance(each.value, Boundary)]
    events = trace.cut(everything, first.end, last.start)
    called = _called_modules([*events, *(each for recording in recordings.values() for each in recording)])
    names = census.names(called, recorder.names.by_id())
    lines = GraphLines(recorder.frame_logs)
    places = Places(events, lines, census, names, recordings)
    busy = Counter[int]()
    for kernel, _, _ in places.kernels:
        busy[kernel.device] += kernel.end - kernel.start
    device = torch.device("cuda", busy.most_common(1)[0][0]) if busy else torch.device("cpu")
    timed = spans.on_gpu(places, device.index, _stream_names(marks)) if busy else spans.on_cpu(places)
    origin, end = first.end, max([last.start, *(each.end for each in timed)])
    holders = {*map(census.root_of, called), *last.value.optimizers}
    followed = blocks.follow(places, census, device, names, holders)
    unused = tuple(waste.unused_outputs(places, lines, followed, timed))
    # On the CPU, gloo's threads leave the ops waiting. On a GPU, NCCL's kernels are the device's work.
    working = [each for each in timed if each.stream not in ("gloo", "no kernel") or not busy]
    profile = Profile(
        seconds=(end - origin) / 1e9,
        idle_seconds=sum(stop - start for start, stop, _ in host.idle_times(working, origin, end)) / 1e9,
        spans=spans.records(timed, origin),
        allocations=blocks.records(followed, timed if busy else [], origin),
        gaps=host.gaps(working, events, places, origin, end),
        syncs=host.syncs(places, origin, end - last.start) if busy else (),
        pool_bytes=census.pool_bytes[device.index] if places.replays else 0,
    )
    notes = []
    if len(busy) > 1:
        notes.append(f"The step used {len(busy)} GPUs, and the profile shows only the busiest, {device}.")
    if places.opaque_replays:
        notes.append(
            f"In {count(places.opaque_replays, 'replay')} of a CUDA graph, the kernels could not be given "
            "their modules and lines: the graph was captured before profiling began, or runs on several "
            "streams."
        )
    if masks is None:
        return Reading(profile, Waste(unused), device, tuple(notes))
    benchmarks = Benchmarks(device)
    dense = tuple(waste.dense_masks(places, masks, timed, benchmarks, notes))
    return Reading(_with_device_rates(profile, benchmarks), Waste(unused, dense), device, tuple(notes))


def _called_modules(events: list[Event]) -> list[int]:
    found = []
    for event in trace.descendants(events):
        if event.kind == "module":
            found.append(event.value)
        elif isinstance(event.value, GraphCall):
            found += event.value.modules.values()
    return found


def _stream_names(marks: list[Event]) -> dict[int, str]:
    named = (each for each in marks if isinstance(each.value, StreamName))
    return {
        kernel.stream: mark.value.text
        for mark in named
        for event in trace.descendants([mark])
        for kernel in event.kernels
    }


def _with_device_rates(profile: Profile, benchmarks: Benchmarks) -> Profile:
    dtypes = {span.dtype for span in profile.spans if span.dtype and hasattr(torch, span.dtype)}
    rates = {dtype: rate for dtype in sorted(dtypes) if (rate := benchmarks.matmul_rate(dtype))}
    return replace(profile, device_bytes_per_second=benchmarks.copy_rate(), device_flops_per_second=rates)
