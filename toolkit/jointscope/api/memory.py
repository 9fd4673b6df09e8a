"""The memory timeline of one compiled region, as text and as a plot."""

from collections import Counter

from jointscope.analysis.timeline import LiveBlock, timeline
from jointscope.model import records
from jointscope.model.text import byte_size
from jointscope.view.picture import Picture

_GAP_RATIO = 1.1  # a measured peak above this multiple of the timeline's gets an explanation
_GAP_NOTE = (
    " The timeline leaves out kernels' workspaces, the loss and other code outside the region, the bodies of "
    "higher-order ops such as cond, and sizes that depend on data."
)


class Memory:
    """What one region allocates over a forward and its backward, not counting parameters and inputs."""

    def __init__(self, region: records.Region, measured_bytes: int | None) -> None:
        if (region_timeline := timeline(region)) is None:
            raise ValueError(
                f"{region.name} has no memory timeline: its backend did not use AOTAutograd, or its run was "
                'saved by an older jointscope. Record it again with "inductor" or "aot_eager".'
            )
        self._timeline = region_timeline
        self._name = region.name
        self.measured_bytes = measured_bytes
        self._is_estimate = region.backend == "inductor" and not region_timeline.fused

    @property
    def peak_bytes(self) -> int:
        return self._timeline.peak_bytes

    @property
    def at_peak(self) -> tuple[LiveBlock, ...]:
        """The allocations alive at the peak, largest first. Each has a `node`, a `role` and `nbytes`."""
        return self._timeline.at_peak

    def show(self) -> Picture:
        """Shows the timeline in a notebook, and returns the picture."""
        return plot_timelines({self._name: self}).show()

    def __repr__(self) -> str:
        by_role: Counter[str] = Counter()
        for each in self.at_peak:
            by_role[each.role] += each.nbytes
        shares = ", ".join(f"{byte_size(nbytes)} {role}" for role, nbytes in by_role.most_common())
        text = f"{self._name} peaks at {byte_size(self.peak_bytes)} in {self._timeline.peak_phase}: {shares}."
        if self.measured_bytes is not None:
            text += f" The whole step measured {byte_size(self.measured_bytes)}."
        if (self.measured_bytes or 0) > _GAP_RATIO * self.peak_bytes:
            text += _GAP_NOTE
        return text + " Inductor's fusion is not counted, so this is an upper estimate." * self._is_estimate


def plot_timelines(memories: dict[str, Memory]) -> Picture:
    from jointscope.view.memory_plot import figure  # matplotlib takes longer to import than a run to load

    panels = {
        title + ", before fusion" * each._is_estimate: (each._timeline, each.measured_bytes)
        for title, each in memories.items()
    }
    return Picture.of_figure(figure(panels), f"memory of {' and '.join(memories)}")
