"""`diff`: what changed between two runs."""

from html import escape

from jointscope.analysis.changes import Changes, changes
from jointscope.api.run import Run
from jointscope.view import change_tables, markup


class Diff(Changes):
    """Changes in `totals`, `regions`, `ops`, `saved`, `new_findings` and `gone_findings`. Falsy if none."""

    def __init__(self, a: Run, b: Run) -> None:
        records = a._current(), b._current()
        super().__init__(**vars(changes(*records)))
        self._tables = change_tables.tables(self, *records)
        self._findings = change_tables.findings(self)

    def __repr__(self) -> str:
        return "\n".join([*map(repr, self._tables), *self._findings])

    def _repr_html_(self) -> str:
        findings = (f'<pre style="white-space:pre-wrap">{escape(each)}</pre>' for each in self._findings)
        return markup.block("".join([*(table._repr_html_() for table in self._tables), *findings]))


def diff(a: Run, b: Run) -> Diff:
    """What changed in regions, ops, saved bytes, peak memory and findings. Node names are not compared.

    >>> import torch, jointscope as js
    >>> def run(layer): return js.capture(layer, (torch.ones(4),), backend="aot_eager")
    >>> bool(js.diff(run(torch.nn.ReLU()), run(torch.nn.Tanh())))
    True
    """
    for each in (a, b):
        if not isinstance(each, Run):
            raise TypeError(f"diff takes two runs, not {each!r:.60}. Open a file with js.load(path) first.")
    return Diff(a, b)
