"""Plots a timeline with one row (lane) per CUDA stream: the simulated schedule, then profiled kernels."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jointscope.analysis import lanes
from jointscope.model.records import CALLER, Command, MeasuredKernel
from jointscope.view.colours import OVERFLOW, RACE, lane_fills
from jointscope.view.dot import INK, MUTED

_WIDTH_INCHES = 11
_BAR = 0.5  # the height of a bar, in rows
# The share of the axis that one letter of an op's name takes.
_LETTER = 0.011
_MAX_OUTLINED = 300


def figure(title: str, commands: Sequence[Command], kernels: Sequence[MeasuredKernel]) -> Figure:
    fills = lane_fills(commands, kernels)
    panels = 2 if kernels else 1
    drawing = Figure((_WIDTH_INCHES, panels * (1.1 + 0.42 * len(fills)) + 0.5), layout="constrained")
    axes = drawing.subplots(panels, squeeze=False)[:, 0]
    _draw_plan(axes[0], commands, fills)
    axes[0].set_title(title, loc="left", parse_math=False)
    if kernels:
        _draw_kernels(axes[1], kernels, fills)
    for panel in axes:
        panel.set_yticks(range(len(fills)), list(fills), parse_math=False)
        panel.set_ylim(len(fills) - 0.5, -0.9)
        panel.margins(x=0.01)
        panel.spines[["top", "right"]].set_visible(False)
    return drawing


def _draw_plan(axes: Axes, commands: Sequence[Command], fills: dict[str, str]) -> None:
    slots = lanes.plan(commands)
    critical = set(lanes.critical_path(slots))
    rows = {name: row for row, name in enumerate(fills)}
    row_at = [rows.get(slot.command.stream or CALLER, 0) for slot in slots]
    total = max(slot.end for slot in slots) or 1.0
    for name, row in rows.items():
        ops = [at for at, slot in enumerate(slots) if row_at[at] == row and slot.command.microseconds]
        bars = [(slots[at].start, slots[at].command.microseconds) for at in ops]
        axes.broken_barh(bars, (row - _BAR / 2, _BAR), facecolor=fills[name], edgecolor=MUTED, linewidth=0.5)
        marked = [bar for at, bar in zip(ops, bars, strict=True) if at in critical]
        axes.broken_barh(marked, (row + _BAR / 2, 0.09), facecolor=INK)

    def arrow(earlier: int, later: int, colour: str, style: str) -> None:
        edge = _BAR / 2 if row_at[later] > row_at[earlier] else -_BAR / 2
        line = {"arrowstyle": "-|>", "color": colour, "linestyle": style, "shrinkA": 0, "shrinkB": 0}
        head = (slots[later].start, row_at[later] - edge)
        tail = (slots[earlier].end, row_at[earlier] + edge)
        axes.annotate("", head, tail, arrowprops=line)

    for at, slot in enumerate(slots):
        command = slot.command
        if command.action == "enter":
            axes.axvline(slot.start, color=OVERFLOW, linewidth=1, zorder=0)
            axes.text(slot.start, -0.6, f" {command.phase}", color=MUTED, va="center")
        elif command.action == "run" and len(command.op) * _LETTER < command.microseconds / total:
            middle = slot.start + command.microseconds / 2
            axes.text(middle, row_at[at], command.op, ha="center", va="center", fontsize=8, parse_math=False)
        for earlier in slot.awaits:
            arrow(earlier, at, "#0072B2", "-")
        for earlier in slot.should_await:
            arrow(earlier, at, RACE, "--")
    legend = [
        Patch(color=INK, label="under a bar: critical path"),
        Line2D([], [], color="#0072B2", marker=">", label="wait"),
    ]
    if any(slot.should_await for slot in slots):
        legend.append(Line2D([], [], color=RACE, linestyle="--", marker=">", label="missing wait"))
    axes.legend(
        handles=legend, loc="lower right", bbox_to_anchor=(1, 0.98), ncols=3, frameon=False, fontsize=9
    )
    axes.set_xlabel("estimated µs, before fusion")


def _draw_kernels(axes: Axes, kernels: Sequence[MeasuredKernel], fills: dict[str, str]) -> None:
    for row, (name, fill) in enumerate(fills.items()):
        bars = [(kernel.start, kernel.microseconds) for kernel in kernels if kernel.stream == name]
        # Outlines would hide the colour of many thin bars, but the caller's are white.
        edge = fill if len(kernels) > _MAX_OUTLINED and name != CALLER else MUTED
        axes.broken_barh(bars, (row - _BAR / 2, _BAR), facecolor=fill, edgecolor=edge, linewidth=0.5)
    overlap = lanes.overlap(kernels) or 1.0
    axes.set_title(
        f"the step's {len(kernels):,} kernels as measured: {overlap:.2f} at once, on average", loc="left"
    )
    axes.set_xlabel("measured µs")
