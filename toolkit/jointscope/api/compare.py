"""`compare`: the saved tensors and peak memory of several runs, side by side."""

from collections.abc import Mapping
from typing import Any

from jointscope.api.memory import plot_timelines
from jointscope.api.records import Region
from jointscope.api.run import Run, largest_region
from jointscope.model.text import byte_size
from jointscope.view import markup
from jointscope.view.picture import Displayable
from jointscope.view.saved_tables import saved_size, side_by_side
from jointscope.view.table import Table


class Comparison(Displayable):
    """The result of `compare`. `best` is the label with the lowest peak memory."""

    def __init__(self, regions: dict[str, Region]) -> None:
        self._memories = {label: region.memory for label, region in regions.items()}
        self.best = min(regions, key=lambda label: self._memories[label].peak_bytes)
        rows = [
            (
                label,
                saved_size(regions[label]),
                byte_size(memory.peak_bytes),
                "-" if memory.measured_bytes is None else byte_size(memory.measured_bytes),
            )
            for label, memory in self._memories.items()
        ]
        lowest = byte_size(self._memories[self.best].peak_bytes)
        tied = [row[0] for row in rows if row[2] == lowest]
        title = f"{' and '.join(tied)} {'has' if len(tied) == 1 else 'share'} the lowest peak"
        peaks = Table(title, ("", "saved", "peak", "measured"), rows)
        self._tables = peaks, side_by_side(regions)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self._tables))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        image = markup.image(plot_timelines(self._memories).png, "memory timelines")
        peaks, lines = (table._repr_html_() for table in self._tables)
        return {"text/html": peaks + image + lines, "text/plain": repr(self)}


def compare(partitions: Mapping[Any, Run | Region]) -> Comparison:
    """Shows the saved tensors and memory timelines of labelled runs or regions, side by side.

    Of a run, it takes the region with the highest peak memory.

    >>> import torch, jointscope as js
    >>> def run(n): return js.capture(torch.nn.GELU(), (torch.ones(n).requires_grad_(),), backend="aot_eager")
    >>> js.compare({"small": run(16), "large": run(4096)}).best
    'small'
    """
    values = partitions.values() if isinstance(partitions, Mapping) else ()
    if not values or not all(isinstance(each, Run | Region) for each in values):
        raise TypeError('compare takes a dict of runs or regions. Write compare({"before": a, "after": b}).')
    regions = (largest_region(each) if isinstance(each, Run) else each for each in values)
    return Comparison(dict(zip(map(str, partitions), regions, strict=True)))
