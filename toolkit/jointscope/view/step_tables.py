"""A step's profile in sentences and tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from jointscope.analysis import step_time
from jointscope.analysis.folding import wildcard_indices
from jointscope.analysis.step_time import NAME_OF, TimeKey, grouped, total
from jointscope.model import step_memory
from jointscope.model.profile import Allocation, Profile, Span
from jointscope.model.source import Source
from jointscope.model.text import byte_size, count, duration
from jointscope.view.table import Quantity, Table

MemoryKey = Literal["role", "module", "line"]

HOLDER_OF: dict[MemoryKey, Callable[[Allocation], str | None]] = {
    "role": lambda each: each.role,
    "module": lambda each: each.module or None,
    "line": lambda each: str(each.source) if each.source else None,
}
_MAX_CHARS = 64  # a C++ kernel's name has hundreds
_PARTS = 3


def headline(profile: Profile) -> list[str]:
    facts = [f"step {duration(profile.seconds)}"] if profile.seconds and not profile.is_estimate else []
    return facts + [peak_text(profile)] * bool(profile.allocations or profile.pool_bytes)


def peak_text(profile: Profile) -> str:
    peak = byte_size(step_memory.peak(profile.allocations)[1])
    pools = f" + {byte_size(profile.pool_bytes)} held by CUDA graphs" * bool(profile.pool_bytes)
    return f"{'estimated ' * profile.is_estimate}peak {peak}{pools}"


def largest_parts(profile: Profile) -> Iterator[str]:
    """A line on the three largest parts of the time, and one on those of the peak."""

    def largest(amounts: Mapping[str, float], as_text: Callable[[float], str]) -> str:
        names = sorted(filter(amounts.get, amounts), key=amounts.__getitem__, reverse=True)[:_PARTS]
        whole = sum(amounts.values())
        return ", ".join(f"{name} {as_text(amounts[name])} ({amounts[name] / whole:.0%})" for name in names)

    if profile.spans:
        parts = {name: total(spans) for name, spans in grouped(profile.spans, step_time.part_of).items()}
        if "collectives" in parts:  # what runs beside compute does not lengthen the step
            parts["collectives"] = sum(each.exposed_seconds for each in step_time.collectives(profile.spans))
        yield f"Most time: {largest(parts | {'idle': profile.idle_seconds}, duration)}"
    if profile.allocations:
        roles = {str(role): nbytes for role, nbytes in step_memory.peak_by_role(profile.allocations).items()}
        yield f"Most memory at the {'estimated ' * profile.is_estimate}peak: {largest(roles, byte_size)}"


def lead(profile: Profile) -> str:
    """The sentence above the tables."""
    facts = headline(profile)
    if profile.spans and profile.seconds:
        facts.insert(
            1, f"idle {duration(profile.idle_seconds)} ({profile.idle_seconds / profile.seconds:.0%})"
        )
    timed = f" ({count(profile.timed_steps, 'step')} timed without the profiler)" * bool(profile.timed_steps)
    return ", ".join(facts) + (" (on meta tensors, where nothing runs)" if profile.is_estimate else timed)


def axis_note(profile: Profile, end: float) -> str:
    """Says why an axis that stops at `end` is not as long as the step."""
    if not profile.spans or abs(end - profile.seconds) <= 0.1 * profile.seconds:
        return ""
    return f". The one profiled step took {duration(end)}"


def overview(profile: Profile, max_rows: int) -> list[Table]:
    """The tables that have rows. Repeated layers share one."""
    tables = [
        time_table(profile, "phase"),
        time_table(profile, "module", folds=True),
        time_table(profile, "line"),
        time_table(profile, "kernel"),
        _idle_table(profile),
        _sync_table(profile),
        _collective_table(profile),
        _compile_table(profile),
        memory_table(profile, "role"),
        memory_table(profile, "module", folds=True),
        memory_table(profile, "line"),
    ]
    named = (table for table in tables if any(not row[0].startswith("(no ") for row in table.rows))
    return [cut(table, max_rows) for table in named]


def cut(table: Table, max_rows: int) -> Table:
    if len(table.rows) <= max_rows + 2:
        return table
    title = f"{table.title}: the first {max_rows} of {len(table.rows):,}"
    return replace(table, title=title, rows=table.rows[:max_rows])


def time_table(profile: Profile, key: TimeKey, *, folds: bool = False) -> Table:
    name_of = NAME_OF[key]
    groups = grouped(profile.spans, (lambda span: _folded(name_of(span))) if folds else name_of)
    whole = total(profile.spans)
    extra = {"line": ["code"], "op": ["calls", "rate", "device reaches"]}.get(key.replace("kernel", "op"), [])
    rows = []
    for name, spans in groups.items():
        row = [_label(name, key), time_cell(total(spans)), _share(total(spans), whole)]
        if key == "line":
            row.append(_code(spans[0].source))
        elif extra:
            row += [_number(len(spans)), *rate(profile, spans)]
        rows.append(row)
    nothing = ": none, since memory was only estimated and nothing ran" * profile.is_estimate
    return Table(f"Time by {key}{nothing}", [key, "time", "share", *extra], rows)


def memory_table(profile: Profile, key: MemoryKey, *, folds: bool = False) -> Table:
    name_of = HOLDER_OF[key]
    alive = step_memory.alive_at_peak(profile.allocations)
    whole = sum(each.nbytes for each in alive)
    rows = []
    for name, blocks in grouped(
        alive, (lambda it: _folded(name_of(it))) if folds else name_of, "nbytes"
    ).items():
        nbytes = sum(each.nbytes for each in blocks)
        roles = grouped(blocks, HOLDER_OF["role"], "nbytes")
        extra = [str(next(iter(roles)))] * (key != "role") + [_code(blocks[0].source)] * (key == "line")
        rows.append([_label(name, key), _size(nbytes), _share(nbytes, whole), *extra])
    header = [key, "size", "share", *["mostly"] * (key != "role"), *["code"] * (key == "line")]
    return Table(f"Memory by {key}, at the {peak_text(profile)}", header, rows)


def rate(profile: Profile, spans: Sequence[Span]) -> tuple[str, str]:
    """Their FLOP/s, or else their bytes a second, and what the device reached in a benchmark."""
    if with_flops := [span for span in spans if span.flops and span.seconds]:
        reached, unit, bound = sum(span.flops for span in with_flops) / total(with_flops), "FLOP/s", ""
        dtype = next(iter(grouped(with_flops, lambda span: span.dtype or "")))
        best = profile.device_flops_per_second.get(dtype)
    elif with_bytes := [span for span in spans if span.nbytes and span.seconds]:
        reached, unit = sum(span.nbytes for span in with_bytes) / total(with_bytes), "B/s"
        if with_bytes[0].kind != "compute":  # these may cross a link, which the benchmark does not
            return _per_second(reached, unit), ""
        # A kernel's bytes are the sizes of its arguments, of which it may touch only a part.
        best, bound = profile.device_bytes_per_second, "≤ "
    else:
        return "", ""
    return _per_second(reached, unit, bound), _per_second(best, unit) if best else "not measured"


def _idle_table(profile: Profile) -> Table:
    scale = step_time.idle_scale(profile)
    rows = []
    for (source, activity), gaps in grouped(profile.gaps, lambda gap: (gap.source, gap.activity)).items():
        if seconds := scale * sum(gap.seconds for gap in gaps):
            times = time_cell(seconds), _share(seconds, profile.idle_seconds)
            rows.append([_short(activity) or "Python", *times, str(source or ""), _code(source)])
    return Table("Idle time, by what Python was doing", ["in", "idle", "share", "line", "code"], rows)


def _sync_table(profile: Profile) -> Table:
    rows = [
        [each.op, time_cell(each.seconds), _number(each.calls), str(each.source or ""), _code(each.source)]
        for each in sorted(profile.syncs, key=lambda each: -each.seconds)
    ]
    return Table("Python waits for the device", ["in", "waits", "calls", "line", "code"], rows)


def _collective_table(profile: Profile) -> Table:
    groups = grouped(step_time.collectives(profile.spans), lambda each: (each.op or each.name, each.phase))
    rows = [
        [
            *(_short(name), phase, _number(len(calls)), _size(sum(each.nbytes for each in calls))),
            *(time_cell(total(calls)), time_cell(sum(each.exposed_seconds for each in calls))),
        ]
        for (name, phase), calls in groups.items()
    ]
    return Table("Collectives", ["op", "phase", "calls", "size", "time", "not hidden by compute"], rows)


def _compile_table(profile: Profile) -> Table:
    regions = sorted(profile.compile_seconds_by_region.items(), key=lambda each: -each[1])
    rows = [[name, time_cell(took), _share(took, profile.compile_seconds)] for name, took in regions]
    return Table("Compile time by region", ["region", "time", "share"], rows)


def time_cell(seconds: float) -> Quantity:
    return Quantity(duration(seconds), seconds)


def _size(nbytes: int) -> Quantity:
    return Quantity(byte_size(nbytes), nbytes)


def _number(number: int) -> Quantity:
    return Quantity(f"{number:,}", number)


def _share(part: float, whole: float) -> Quantity:
    return Quantity(f"{part / (whole or 1):.1%}", part)


def _per_second(amount: float, unit: str, bound: str = "") -> Quantity:
    power = sum(amount >= 999.5 * 1000**each for each in range(5))
    return Quantity(f"{bound}{amount / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}", amount)


def _folded(module: str | None) -> str | None:
    return module and wildcard_indices(module)


def _label(name: str | None, key: str) -> str:
    if name is None:
        return "(eager code)" if key == "region" else f"(no {key})"
    return name if key == "module" else _short(name)


def _code(source: Source | None) -> str:
    return _short(source.text) if source else ""


def _short(text: str) -> str:
    """Keeps both ends, since Inductor's kernels differ in their last characters."""
    return text if len(text) <= _MAX_CHARS else f"{text[: _MAX_CHARS - 13]}…{text[-12:]}"
