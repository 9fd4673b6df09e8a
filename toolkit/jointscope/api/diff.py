"""`diff`: what changed between two runs."""

from collections.abc import Callable, Sequence
from html import escape

from jointscope.analysis.changes import WHOLE_STEP, Change, Changes, changes, op_count
from jointscope.api.run import Run
from jointscope.model import records
from jointscope.model.text import byte_size, count, duration
from jointscope.view import markup, summary
from jointscope.view.table import Table

_MAX_ROWS = 15
_NOT_COMPARED = "scalars, strides, which input an op reads, and the bodies of higher-order ops such as cond"
_FORMATS: dict[str, Callable[[float], str]] = {
    **dict.fromkeys(("saved activations", "timeline's peak", "measured peak", "step's peak"), byte_size),
    "step time": duration,
}


class Diff(Changes):
    """Changes in `totals`, `regions`, `ops`, `saved`, `time`, `memory`, `new_findings` and `gone_findings`.

    Falsy if there are none but in time, which also depends on the machine's load.
    """

    def __init__(self, a: Run, b: Run) -> None:
        runs = a._current(), b._current()
        super().__init__(**vars(changes(*runs)))
        self._tables = _tables(self, *runs)
        self._findings = [f"only in b: {each}" for each in self.new_findings]
        self._findings += (f"only in a: {each}" for each in self.gone_findings)

    def __repr__(self) -> str:
        return "\n".join([*map(repr, self._tables), *self._findings])

    def _repr_html_(self) -> str:
        findings = (f'<pre style="white-space:pre-wrap">{escape(each)}</pre>' for each in self._findings)
        return markup.block("".join([*(table._repr_html_() for table in self._tables), *findings]))


def diff(a: Run, b: Run) -> Diff:
    """What changed in regions, ops, saved bytes, peak memory and findings. Node names are not compared.

    If both runs have a profile, it also says which modules got slower, faster, larger or smaller.

    >>> import torch, jointscope as js
    >>> def run(layer): return js.capture(layer, (torch.ones(4),), backend="aot_eager")
    >>> bool(js.diff(run(torch.nn.ReLU()), run(torch.nn.Tanh())))
    True
    """
    for each in (a, b):
        if not isinstance(each, Run):
            raise TypeError(f"diff takes two runs, not {each!r:.60}. Open a file with js.load(path) first.")
    return Diff(a, b)


def _tables(changes: Changes, a: records.Run, b: records.Run) -> list[Table]:
    machines = [
        summary.machine(run) + ", estimated" * bool(run.profile and run.profile.is_estimate) for run in (a, b)
    ]
    where = machines[0] if machines[0] == machines[1] else f"a: {machines[0]}; b: {machines[1]}"
    totals = [
        (each.what, *_amounts(each, _FORMATS.get(each.what, "{:,}".format)))
        for each in changes.totals
        if each.a or each.b
    ]
    if all(each.what != WHOLE_STEP for each in changes.time):
        totals = [(*row[:3], "within noise") if row[0] == "step time" and row[3] else row for row in totals]
    match = f"The runs match{' except in time' * bool(changes.time)}, but {_NOT_COMPARED} are not compared"
    verdict = "The runs differ" if changes else match
    found = [Table(f"{verdict} ({where})", ("", "a", "b", "change"), totals)]
    parts: dict[tuple[str, ...], Sequence[tuple[str, ...]]] = {
        ("Time", "of", "a", "b", "change", ""): [
            (each.what, *_amounts(each, duration), "slower" if (each.b or 0) > (each.a or 0) else "faster")
            for each in changes.time
            if each.what != WHOLE_STEP
        ],
        ("Memory at the peak", "of", "as", "a", "b", "change"): [
            (each.what, each.where, *_amounts(each, byte_size)) for each in changes.memory
        ],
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
            suffix = f": the first {_MAX_ROWS} of {len(rows):,} changes" * (len(rows) > _MAX_ROWS)
            found.append(Table(title + suffix, header, rows[:_MAX_ROWS]))
    return found


def _amounts(change: Change, as_text: Callable[[float], str]) -> tuple[str, ...]:
    if change.a is None or change.b is None:
        return *("not measured" if each is None else as_text(each) for each in (change.a, change.b)), ""
    more = change.b - change.a
    return (
        as_text(change.a),
        as_text(change.b),
        f"{'+' if more > 0 else '-'}{as_text(abs(more))}" if more else "",
    )


def _region(region: records.Region | None) -> str:
    if region is None:
        return "-"
    return f"{region.compile_id} {region.name} ({region.backend}, {count(op_count(region), 'op')})"
