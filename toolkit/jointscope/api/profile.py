"""`run.profile`: the time and the memory of one warm step, as numbers, tables and pictures."""

import os
from collections.abc import Collection, Mapping
from typing import TypeVar

from jointscope.analysis import step_time
from jointscope.analysis.step_time import Collective, TimeKey
from jointscope.model import profile, runfile, step_memory
from jointscope.model.profile import MemoryRole
from jointscope.view import markup, step_tables, step_trace
from jointscope.view.picture import Picture
from jointscope.view.step_tables import MemoryKey
from jointscope.view.table import Table

_BREAKDOWN_ROWS = 20
_OVERVIEW_ROWS = 5
Amount = TypeVar("Amount", bound=float)


class Breakdown(dict[str | None, Amount]):
    """A dict from name to seconds or bytes, largest first. It prints as a table of its first rows."""

    def __init__(self, amounts: Mapping[str | None, Amount], table: Table) -> None:
        super().__init__(amounts)
        self._table = step_tables.cut(table, _BREAKDOWN_ROWS)

    def __repr__(self) -> str:
        return repr(self._table)

    def _repr_html_(self) -> str:
        return self._table._repr_html_()


class Profile(profile.Profile):
    """Where one warm step spends its time and its memory."""

    @property
    def peak_bytes(self) -> int:
        """All that is allocated at the peak, with what was there before the step."""
        return step_memory.peak(self.allocations)[1]

    @property
    def at_peak(self) -> dict[MemoryRole, int]:
        """The bytes of each role at the peak."""
        return step_memory.peak_by_role(self.allocations)

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """The spans of collectives. Each also has `exposed_seconds`, the part not hidden behind compute."""
        return tuple(step_time.collectives(self.spans))

    def by(self, key: TimeKey) -> Breakdown[float]:
        """Seconds by "phase", "region", "module", "line", "op" or "kernel".

        Each span counts once: under its innermost module, for example, or under None if it has none.
        """
        _check_key("by", key, step_time.NAME_OF)
        groups = step_time.grouped(self.spans, step_time.NAME_OF[key])
        seconds = {name: step_time.total(spans) for name, spans in groups.items()}
        return Breakdown(seconds, step_tables.time_table(self, key))

    def memory_by(self, key: MemoryKey) -> Breakdown[int]:
        """The bytes that are alive at the peak, by "role", "module" or "line"."""
        _check_key("memory_by", key, step_tables.HOLDER_OF)
        alive = step_memory.alive_at_peak(self.allocations)
        groups = step_time.grouped(alive, step_tables.HOLDER_OF[key], "nbytes")
        nbytes = {name: sum(each.nbytes for each in blocks) for name, blocks in groups.items()}
        return Breakdown(nbytes, step_tables.memory_table(self, key))

    def show(self) -> Picture:
        """Shows time and memory on one axis in a notebook, and returns the picture."""
        from jointscope.view.step_plot import figure  # matplotlib takes longer to import than a run to load

        if not (self.spans or self.allocations):
            raise ValueError("There is nothing to show: the step ran no op and allocated nothing.")
        return Picture.of_figure(figure(self), "step's " + "time and " * bool(self.spans) + "memory").show()

    def to_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON trace for Perfetto: each span with its module and line, and memory as counters."""
        runfile.write_atomically(step_trace.as_json(self).encode(), path)

    def __repr__(self) -> str:
        return "\n\n".join([step_tables.lead(self), *map(repr, step_tables.overview(self, _OVERVIEW_ROWS))])

    def _repr_html_(self) -> str:
        tables = (table._repr_html_() for table in step_tables.overview(self, _OVERVIEW_ROWS))
        return markup.block(markup.heading(step_tables.lead(self)) + "".join(tables))


def _check_key(method: str, key: object, keys: Collection[str]) -> None:
    if not isinstance(key, str) or key not in keys:
        raise ValueError(f"profile.{method} takes one of {', '.join(map(repr, keys))}, not {key!r:.60}.")
