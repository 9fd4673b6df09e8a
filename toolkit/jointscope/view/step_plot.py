"""Plots a step on one axis: lanes of spans above its memory, stacked by role."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jointscope.analysis import step_time
from jointscope.model import step_memory
from jointscope.model.profile import Profile, Span
from jointscope.model.text import byte_size, duration
from jointscope.view import step_lanes, step_tables
from jointscope.view.dot import INK, MUTED
from jointscope.view.memory_plot import unit_for
from jointscope.view.step_lanes import PHASE_FILLS, ROLE_FILLS, phase_of

_COLUMNS = 1500  # the plot's resolution
_BAR = 0.8  # the height of a bar, in lanes
_LETTER = 0.008  # the share of the axis that one letter of a label takes
_LETTERS_HIGH = 18  # how many fit upright across all the lanes
_LEGEND: dict[str, Any] = {
    "loc": "upper left",
    "bbox_to_anchor": (1.005, 1),
    "frameon": False,
    "alignment": "left",
}


def figure(profile: Profile) -> Figure:
    profile = step_time.unstretched(profile)
    lanes, end = step_lanes.lanes(profile), step_time.end_of(profile)
    heights = [max(1.5, 0.3 * len(lanes) + 0.3)] * bool(lanes) + [2.6] * bool(profile.allocations)
    drawing = Figure((11, sum(heights) + 0.9), layout="constrained")
    axes = drawing.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    unit, scale = ("µs", 1e6) if end < 2e-3 else ("ms", 1e3) if end < 2 else ("s", 1.0)
    label = f"{unit}, with idle time scaled to what it is without the profiler"
    label += step_tables.axis_note(profile, end)
    if profile.is_estimate:
        label, scale = "allocations, in order", 1.0
        axes[-1].xaxis.get_major_locator().set_params(integer=True)
    if lanes:
        _draw_lanes(axes[0], profile, lanes, end, scale)
    if profile.allocations:
        _draw_memory(axes[-1], profile, end, scale)
    axes[0].set_title(step_tables.lead(profile), loc="left", fontsize=11)
    axes[-1].set(xlabel=label, xlim=(0, end * scale))
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return drawing


def _draw_lanes(
    axes: Axes, profile: Profile, lanes: list[tuple[str, list[Span]]], end: float, scale: float
) -> None:
    for row, (_, spans) in enumerate(lanes):
        extent = (0, end * scale, row + _BAR / 2, row - _BAR / 2)
        axes.imshow(_pixels(spans, end), extent=extent, aspect="auto", interpolation="antialiased")
    layers = step_lanes.layers(profile)
    bars = [(start * scale, (stop - start) * scale) for _, start, stop in layers]
    axes.broken_barh(bars, (-1 - _BAR / 2, _BAR), facecolor="#E3EBF6", edgecolor=MUTED, linewidth=0.3)
    for name, start, stop in layers:
        parts = name.split(".")
        endings = (".".join(parts[at:]) for at in range(len(parts)))
        letters = (stop - start) / end / _LETTER
        if letters <= 1:
            continue
        label = axes.text(
            (start + stop) / 2 * scale, -1, "", ha="center", va="center", fontsize=8, parse_math=False
        )
        if text := next((each for each in endings if len(each) < letters), None):
            label.set_text(text)
        elif letters > 1.3 and len(parts[-1]) * (len(lanes) + 1) <= _LETTERS_HIGH:
            label.set(text=parts[-1], rotation=90)
    names = ["module"] * bool(layers) + [name for name, _ in lanes]
    axes.set_yticks(range(-bool(layers), len(lanes)), names, parse_math=False)
    axes.set_ylim(len(lanes) - 0.5, -0.5 - bool(layers))
    phases = step_time.grouped(profile.spans, phase_of)
    legend = [
        Patch(color=fill, label=f"{phase} {duration(step_time.total(phases[phase]))}")
        for phase, fill in PHASE_FILLS.items()
        if phase in phases
    ]
    legend.append(Patch(facecolor="white", edgecolor=MUTED, label="idle"))
    axes.legend(handles=legend, fontsize=9, borderaxespad=0, labelspacing=0.3, **_LEGEND)


def _pixels(spans: list[Span], end: float) -> np.ndarray:
    """One row of an image. Most kernels are thinner than a pixel, which is as pale as its time is idle."""
    edges = np.linspace(0, end, _COLUMNS + 1)
    times = np.maximum.accumulate([time for span in spans for time in (span.start, span.end)])
    ink = 1 - np.array([(to_rgb(PHASE_FILLS[phase_of(span)]), (1, 1, 1)) for span in spans]).reshape(-1, 3)
    totals = np.vstack([np.zeros(3), np.cumsum(ink[:-1] * np.diff(times)[:, None], axis=0)])
    columns = [np.diff(np.interp(edges, times, channel)) / edges[1] for channel in totals.T]
    return np.expand_dims(np.clip(1 - np.stack(columns, axis=-1), 0, 1), 0)


def _draw_memory(axes: Axes, profile: Profile, end: float, scale: float) -> None:
    times, levels = step_lanes.levels(profile)
    when, peak = step_memory.peak(profile.allocations)
    unit, size = unit_for(peak)
    stack = np.array(list(levels.values())) / size
    totals = stack.sum(axis=0)
    # Each column keeps its highest level, for the peak, and its last, which holds until the next change.
    _, firsts = np.unique((np.array(times) / end * _COLUMNS).astype(int), return_index=True)
    columns = zip(firsts, [*firsts[1:], len(times)], strict=True)
    kept = sorted({at for first, stop in columns for at in (first + totals[first:stop].argmax(), stop - 1)})
    fills = [ROLE_FILLS[role] for role in levels]
    starts = np.append(np.take(times, kept), end) * scale
    axes.stackplot(starts, stack[:, [*kept, -1]], colors=fills, step="post", linewidth=0, rasterized=True)
    is_late = when > 0.8 * end
    axes.annotate(
        f"peak {byte_size(peak)}",
        (when * scale, peak / size),
        (-8 if is_late else 8, 4),
        textcoords="offset points",
        ha="right" if is_late else "left",
    )
    axes.plot(when * scale, peak / size, marker=7, markersize=8, color=INK, clip_on=False)
    top = peak or 1
    if profile.limit_bytes and profile.limit_bytes <= 2 * peak:  # a far one would flatten the rest
        top, level = max(peak, profile.limit_bytes), profile.limit_bytes / size
        axes.axhline(level, color=INK, linestyle="--", linewidth=0.8)
        x, side = (0.005, "left") if when > end / 2 else (0.995, "right")
        text = f"limit {byte_size(profile.limit_bytes)}"
        axes.text(x, level, text, ha=side, va="bottom", transform=axes.get_yaxis_transform())
    axes.set(ylim=(0, 1.14 * top / size), ylabel=f"allocated, {unit}")
    at_peak = step_memory.peak_by_role(profile.allocations)
    legend = [Patch(color=ROLE_FILLS[role], label=f"{role} {byte_size(at_peak[role])}") for role in levels]
    axes.legend(handles=legend[::-1], title="at the peak", fontsize=9, **_LEGEND)
