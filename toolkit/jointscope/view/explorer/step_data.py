"""The explorer's JSON for a step's profile."""

from collections.abc import Sequence
from typing import Any

from jointscope.analysis import step_time
from jointscope.model import step_memory
from jointscope.model.profile import Profile, Span
from jointscope.model.records import Region
from jointscope.model.source import Source
from jointscope.view import step_lanes, step_tables
from jointscope.view.explorer import chart_data
from jointscope.view.explorer.graph_data import source_data
from jointscope.view.saved_tables import plan_table

_MAX_ROWS = 200


def step(profile: Profile, regions: Sequence[Region]) -> dict[str, Any]:
    profile = step_time.unstretched(profile)
    end = step_time.end_of(profile)
    sources: dict[Source | None, int] = {}
    exposed = {
        (each.start, each.stream): each.exposed_seconds for each in step_time.collectives(profile.spans)
    }

    def bar(start: float, end: float, name: str, source: Source | None = None) -> dict[str, Any]:
        number = sources.setdefault(source, len(sources))
        return {"start": start, "end": end, "name": name, "source": number}

    def span_bar(span: Span) -> dict[str, Any]:
        fields = {key: value for key in ("op", "module", "region", "nodes") if (value := getattr(span, key))}
        if span.graph:
            fields["graph"] = span.graph.index, span.graph.stage
        if span.kind != "compute":
            fields |= {"nbytes": span.nbytes, "exposed": exposed.get((span.start, span.stream))}
        phase, rate = step_lanes.phase_of(span), step_tables.rate(profile, [span])
        return bar(span.start, span.end, span.name, span.source) | fields | {"phase": phase, "rate": rate}

    gaps = sorted(profile.gaps, key=lambda gap: gap.start)
    lanes = [
        ("module", "layer", [bar(start, end, name) for name, start, end in step_lanes.layers(profile)]),
        *((name, "span", list(map(span_bar, spans))) for name, spans in step_lanes.lanes(profile)),
        (
            "idle",
            "gap",
            [bar(it.start, it.start + it.seconds, it.activity or "Python", it.source) for it in gaps],
        ),
    ]
    times, levels = step_lanes.levels(profile)
    ran = sorted({span.graph.index for span in profile.spans if span.graph})
    plans = plan_table([regions[at] for at in ran])
    return {
        "lead": step_tables.lead(profile) + step_tables.axis_note(profile, end),
        "isEstimate": profile.is_estimate,
        "end": end,
        "lanes": [{"name": name, "kind": kind, "bars": bars} for name, kind, bars in lanes if bars],
        "sources": list(map(source_data, sources)),
        "fills": step_lanes.PHASE_FILLS,
        "times": times,
        "levels": [(role, step_lanes.ROLE_FILLS[role], level) for role, level in levels.items()],
        "peak": step_memory.peak(profile.allocations),
        "limit": profile.limit_bytes,
        "tables": [
            {"title": each.title, "header": each.header, "rows": list(map(chart_data.row, each.rows))}
            for each in (*step_tables.overview(profile, _MAX_ROWS), *[plans] * bool(plans.rows))
        ],
    }
