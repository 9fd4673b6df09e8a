"""`run.streams`: a timeline with one lane for each CUDA stream, and the measured overlap."""

from jointscope.analysis import lanes
from jointscope.model import records
from jointscope.model.text import count
from jointscope.view.picture import Picture


class Streams:
    """The ops scheduled on each stream, and the `kernels` that the profiler measured there."""

    def __init__(self, run: records.Run) -> None:
        self._run = run

    @property
    def kernels(self) -> tuple[records.MeasuredKernel, ...]:
        """One step's kernels. `capture` profiles them on a GPU, if the step uses several streams."""
        return self._run.measured_kernels

    @property
    def overlap(self) -> float | None:
        """How many of those kernels ran at once, on average: 1.0 is no overlap. None if there are none."""
        return lanes.overlap(self.kernels)

    @property
    def choices(self) -> tuple[records.StreamChoice, ...]:
        """How `streams="auto"` runs each graph that it found worth timing, and why."""
        return tuple(
            each for region in self._run.regions if region.schedule for each in region.schedule.choices
        )

    def show(self, region: int | None = None, *, as_written: bool = False) -> Picture:
        """Shows the lanes of `run.regions[region]`, by default the first with streams. Returns the picture.

        With `as_written`, it shows forward as your code schedules it, before compilation.
        """
        from jointscope.view.lanes import figure  # matplotlib takes longer to import than a run to load

        regions = self._run.regions if region is None else [self._run.regions[region]]
        chosen = next((each for each in regions if each.schedule), None)
        if chosen is None or chosen.schedule is None:
            raise ValueError("There are no lanes to show: all of this runs on the caller's stream.")
        is_compiled = bool(chosen.schedule.compiled) and not (as_written and chosen.schedule.written)
        commands = chosen.schedule.compiled if is_compiled else chosen.schedule.written
        title = f"{chosen.name}, as {'compiled' if is_compiled else 'written'}"
        drawing = figure(title, commands, self.kernels if is_compiled else ())
        return Picture.of_figure(drawing, f"lanes of {title}").show()

    def __repr__(self) -> str:
        with_streams = count(sum(bool(region.schedule) for region in self._run.regions), "region")
        measured = f", overlap {self.overlap:.2f}" if self.overlap else ""
        summary = f"<streams of {with_streams}: {count(len(self.kernels), 'kernel')} measured{measured}>"
        return "\n".join(map(str, (summary, *self.choices)))
