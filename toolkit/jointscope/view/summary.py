"""A run in a few lines, as text and as HTML."""

from collections import Counter
from collections.abc import Iterator
from html import escape

from jointscope.model.records import Finding, Region, Run, op_counts
from jointscope.model.text import byte_size, count
from jointscope.view import markup, step_tables
from jointscope.view.saved_tables import plan_text, recomputed_count, saved_size
from jointscope.view.table import Quantity, aligned

COLUMNS = (
    "region",
    "function",
    "backend",
    "calls",
    "forward ops",
    "backward ops",
    "saved activations",
    "recomputed",
)
_MAX_ROWS = 20
_SEVERITY_COLOURS = {"error": "#D55E00", "warning": "#E69F00", "info": "#56B4E9"}


def as_text(run: Run) -> str:
    lines = [headline(run), *largest_parts(run)]
    if run.regions:
        lines += aligned([COLUMNS, *map(region_row, run.regions[:_MAX_ROWS])])
    lines += (*_omitted_regions(run), *remarks(run))
    lines += map(str, run.findings)
    lines += (f"not checked: {gap}" for gap in run.unchecked)
    return "\n".join(lines)


def as_html(run: Run) -> str:
    parts = [markup.heading(headline(run)), *map(markup.paragraph, largest_parts(run))]
    if run.regions:
        parts.append(markup.table(COLUMNS, map(region_row, run.regions[:_MAX_ROWS])))
    parts += map(markup.paragraph, (*_omitted_regions(run), *remarks(run)))
    parts += map(_html_finding, run.findings)
    parts += (f"<p><i>Not checked:</i> {escape(gap)}</p>" for gap in run.unchecked)
    return markup.block("".join(parts))


def headline(run: Run) -> str:
    facts = [count(len(run.regions), "region"), count(len(run.findings), "finding")]
    if run.profile:
        facts[:0] = step_tables.headline(run.profile)
    if run.peak_bytes is not None and not (run.profile and run.profile.allocations):
        facts.append(f"peak {byte_size(run.peak_bytes)}")
    return f"{', '.join(facts)} ({machine(run)})"


def machine(run: Run) -> str:
    rank = "" if run.rank is None else f", rank {run.rank}"
    return f"torch {run.torch_version} on {run.device}{rank}"


def largest_parts(run: Run) -> list[str]:
    return list(step_tables.largest_parts(run.profile)) if run.profile else []


def region_row(region: Region) -> tuple[str, ...]:
    ops = ("-" if each is None else Quantity(f"{each:,}", each) for each in op_counts(region))
    saved = (saved_size(region), recomputed_count(region)) if region.backward else ("-", "-")
    calls = Quantity(f"{region.calls:,}", region.calls)
    return region.compile_id, region.name, region.backend, calls, *ops, *saved


def _omitted_regions(run: Run) -> Iterator[str]:
    if len(run.regions) > _MAX_ROWS:
        yield f"{count(len(run.regions) - _MAX_ROWS, 'more region')} in run.regions"


def remarks(run: Run) -> Iterator[str]:
    functions = [*(function for region in run.regions for function in region.functions), *run.uncaptured]
    if functions:
        counts = Counter(each.name if each.captured else f"{each.name} (not captured)" for each in functions)
        names = (f"{name} ×{calls}" if calls > 1 else name for name, calls in counts.items())
        yield f"Functions: {', '.join(names)}"
    yield from (f"Region {each.compile_id}: {plan_text(each.plan)}" for each in run.regions if each.plan)
    if run.checkpoints:
        most = max(each.runs for each in run.checkpoints)
        yield f"Eager checkpoints: each region runs at most {count(most, 'time')}; see run.checkpoints"
    if run.cudagraphs.events:
        replays = sum(node.replays for node in run.cudagraphs.nodes)
        yield f"CUDA graphs: {count(len(run.cudagraphs.nodes), 'recording')}, {count(replays, 'replay')}"


def _html_finding(finding: Finding) -> str:
    places = ("at", finding.source), ("inside", finding.inside)
    where = "".join(
        f"<br>{word} {escape(str(source))} <code>{escape(source.text)}</code>"
        for word, source in places
        if source
    )
    return (
        f'<p style="border-left:4px solid {_SEVERITY_COLOURS[finding.severity]};padding-left:8px">'
        f"<b>{finding.severity} [{escape(finding.code)}]</b> {escape(finding.message)}{where}"
        f"<br><b>Fix:</b> {escape(finding.fix)}</p>"
    )
