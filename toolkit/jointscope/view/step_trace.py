"""A step in Chrome's trace event format, which Perfetto opens."""

import json
from collections.abc import Iterator
from typing import Any

from jointscope.model.profile import Profile, Span
from jointscope.model.source import Source
from jointscope.view import step_lanes, step_tables

_Slice = tuple[str, float, float, dict[str, Any]]  # a name, a start, an end and arguments


def as_json(profile: Profile) -> str:
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": [{"pid": 1, **it} for it in _events(profile)]})


def _events(profile: Profile) -> Iterator[dict[str, Any]]:
    note = "; each µs is one allocation" * profile.is_estimate
    yield {"ph": "M", "name": "process_name", "args": {"name": step_tables.lead(profile) + note}}
    idle = [
        (gap.activity or "Python", gap.start, gap.start + gap.seconds, _line(gap.source))
        for gap in profile.gaps
    ]
    tracks: list[tuple[str, list[_Slice]]] = [
        ("module", [(*layer, {}) for layer in step_lanes.layers(profile)]),
        *((name, list(map(_slice, spans))) for name, spans in step_lanes.lanes(profile)),
        ("idle, while Python is in", sorted(idle, key=lambda each: each[1])),
    ]
    for tid, (track, slices) in enumerate((each for each in tracks if each[1]), 2):
        yield {"ph": "M", "tid": tid, "name": "thread_name", "args": {"name": track}}
        # Perfetto drops a slice that overlaps the one before. It counts in whole nanoseconds.
        starts = [round(start * 1e9) for _, start, _, _ in slices]
        for at, (name, _, end, args) in enumerate(slices):
            length = min([round(end * 1e9), *starts[at + 1 : at + 2]]) - starts[at]
            yield {
                "ph": "X",
                "tid": tid,
                "name": name,
                "ts": starts[at] / 1e3,
                "dur": length / 1e3,
                "args": args,
            }
    times, levels = step_lanes.levels(profile)
    totals = list(map(sum, zip(*levels.values(), strict=True)))
    for role, level in (("allocated", totals), *levels.items()):
        for at, (time, nbytes) in enumerate(zip(times, level, strict=True)):
            if not at or nbytes != level[at - 1]:
                when = time if profile.is_estimate else round(time * 1e6, 3)
                yield {"ph": "C", "name": role, "ts": when, "args": {"bytes": nbytes}}


def _slice(span: Span) -> _Slice:
    fields = {key: getattr(span, key) for key in ("kind", "module", "op", "region", "flops", "nbytes")}
    args = {
        "phase": step_lanes.phase_of(span),
        **fields,
        "nodes": ", ".join(span.nodes),
        **_line(span.source),
    }
    return span.name, span.start, span.end, {key: value for key, value in args.items() if value}


def _line(source: Source | None) -> dict[str, Any]:
    return {"line": f"{source.file}:{source.line}", "code": source.text} if source else {}
