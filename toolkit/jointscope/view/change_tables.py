"""The difference of two runs, as tables."""

from collections.abc import Callable, Sequence

from jointscope.analysis.changes import Change, Changes, op_count
from jointscope.model.records import Region, Run
from jointscope.model.text import byte_size, count
from jointscope.view.table import Table

_MAX_ROWS = 15
_NOT_COMPARED = "scalars, strides, which input an op reads, and the bodies of cond and its like"
_IN_BYTES = ("saved activations", "timeline's peak", "measured peak")


def tables(changes: Changes, a: Run, b: Run) -> list[Table]:
    machines = [f"torch {run.torch_version} on {run.device}" for run in (a, b)]
    where = machines[0] if machines[0] == machines[1] else f"a: {machines[0]}; b: {machines[1]}"
    totals = [
        (each.what, *_amounts(each, byte_size if each.what in _IN_BYTES else "{:,}".format))
        for each in changes.totals
        if each.a or each.b
    ]
    verdict = "The runs differ" if changes else f"The runs are alike, but {_NOT_COMPARED} are not compared"
    found = [Table(f"{verdict} ({where})", ("", "a", "b", "change"), totals)]
    parts: dict[tuple[str, ...], Sequence[tuple[str, ...]]] = {
        ("Regions", "a", "b"): [(_region(each.a), _region(each.b)) for each in changes.regions],
        ("Ops", "op", "in", "a", "b", "change"): [
            (each.what, each.where, *_amounts(each, "{:,}".format)) for each in changes.ops
        ],
        ("Saved activations", "made in", "a", "b", "change"): [
            (f"{each.what} {each.where}".strip(), *_amounts(each, byte_size)) for each in changes.saved
        ],
    }
    for (title, *header), rows in parts.items():
        if rows:
            cut = f": the first {_MAX_ROWS} of {len(rows):,} changes" * (len(rows) > _MAX_ROWS)
            found.append(Table(title + cut, header, rows[:_MAX_ROWS]))
    return found


def findings(changes: Changes) -> list[str]:
    sides = {"b": changes.new_findings, "a": changes.gone_findings}
    return [f"only in {side}: {each}" for side, its in sides.items() for each in its]


def _amounts(change: Change, told: Callable[[int], str]) -> tuple[str, ...]:
    if change.a is None or change.b is None:
        return *("not measured" if each is None else told(each) for each in (change.a, change.b)), ""
    more = change.b - change.a
    return told(change.a), told(change.b), f"{'+' if more > 0 else '-'}{told(abs(more))}" if more else ""


def _region(region: Region | None) -> str:
    if region is None:
        return "-"
    return f"{region.compile_id} {region.name} ({region.backend}, {count(op_count(region), 'op')})"
