"""Draws memory timelines, each beside the tensors that are alive at its peak."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jointscope.analysis.timeline import Timeline
from jointscope.model.text import byte_size
from jointscope.view.colours import NEUTRAL, RACE
from jointscope.view.dot import INK, MUTED
from jointscope.view.memory_text import FILLS, MAX_BARS, alive

_UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("bytes", 1))
_MAX_RATIO = 2  # a measured peak above this multiple of the timelines' would flatten them


def figure(panels: Mapping[str, tuple[Timeline, int | None]]) -> Figure:
    """`panels` maps each title to a timeline and its measured peak. They share one scale."""
    highest = max(each.peak_bytes for each, _ in panels.values())
    lines = [measured for _, measured in panels.values() if measured and measured <= _MAX_RATIO * highest]
    top = max(highest, *lines, 1)
    unit, scale = unit_for(top)
    drawing = Figure((12, 2.7 * len(panels) + 0.5), layout="constrained")
    rows = drawing.subplots(len(panels), 2, squeeze=False, width_ratios=(4, 3))
    for (left, right), (title, (each, measured)) in zip(rows, panels.items(), strict=True):
        _draw_levels(left, each, measured if measured in lines else None, scale)
        left.set(ylim=(0, 1.18 * top / scale), ylabel=unit)
        beside = f", measured {byte_size(measured)}" if measured is not None else ""
        beside += " (off the scale)" if measured and measured > top else ""
        left.set_title(f"{title}: peak {byte_size(each.peak_bytes)}{beside}", loc="left", parse_math=False)
        _draw_alive(right, each)
    rows[-1][0].set_xlabel("allocations, in order")
    legend: list[Patch | Line2D] = [
        Patch(color=fill, label=role)
        for role, fill in FILLS.items()
        if any(any(each.levels[role]) for each, _ in panels.values())
    ]
    if lines:
        legend.append(Line2D([], [], color=RACE, linestyle="--", label="measured peak of the whole step"))
    drawing.legend(handles=legend, loc="outside upper left", ncols=len(legend) or 1, frameon=False)
    return drawing


def unit_for(nbytes: int) -> tuple[str, int]:
    return next((name, size) for name, size in _UNITS if nbytes >= 4 * size or size == 1)


def _draw_levels(axes: Axes, timeline: Timeline, measured: int | None, scale: int) -> None:
    levels = [[value / scale for value in (*level, 0)] for level in timeline.levels.values()]
    end = len(levels[0]) - 1
    axes.stackplot(range(end + 1), levels, colors=list(FILLS.values()), step="post", linewidth=0)
    axes.plot(timeline.peak_at + 0.5, timeline.peak_bytes / scale, "v", color=INK)
    if measured is not None:
        axes.axhline(measured / scale, color=RACE, linestyle="--", linewidth=1)
    if (middle := timeline.backward_starts) < end:
        axes.axvline(middle, color=MUTED, linewidth=0.8)
        for text, side in (("forward ", "right"), (" backward", "left")):
            axes.text(
                middle, 0.99, text, ha=side, va="top", color=MUTED, transform=axes.get_xaxis_transform()
            )
    axes.set_xlim(0, end or 1)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.spines[["top", "right"]].set_visible(False)


def _draw_alive(axes: Axes, timeline: Timeline) -> None:
    bars = alive(timeline)
    longest = max((nbytes for _, nbytes, _ in bars), default=0) or 1
    for row, (label, nbytes, block) in enumerate(bars):
        fill = FILLS[block.role] if block else NEUTRAL
        axes.barh(row, nbytes / longest, color=fill, edgecolor=MUTED, linewidth=0.4)
        text = f"{byte_size(nbytes)}: {label}"
        axes.text(1.05, row, text, va="center", fontsize=9, parse_math=False, clip_on=True)
    axes.set(xlim=(0, 7), ylim=(MAX_BARS + 0.5, -0.5))
    axes.set_title(f"alive at the peak (▼), in {timeline.peak_phase}", loc="left", fontsize=10)
    axes.axis("off")
