"""Plots the result of `js.sweep`: step time against peak memory."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from jointscope.model.plan import Point
from jointscope.view.memory_plot import unit_for

_LINES = {
    "budget": ("torch's activation_memory_budget", "#D55E00", "s", (3, 8), "left"),
    "peak": ("js.compile(peak=...)", "#0072B2", "o", (-5, -12), "right"),
    "memory": ("js.compile(memory=...)", "#009E73", "D", (-5, -12), "right"),
}


def figure(points: Sequence[Point], is_on_gpu: bool) -> Figure:
    drawing = Figure((8, 4.2), layout="constrained")
    axes = drawing.subplots()
    unit, scale = unit_for(max(each.peak_bytes for each in points))
    for kind, (name, colour, marker, offset, side) in _LINES.items():
        if all(each.kind != kind for each in points):
            continue
        measured = [each for each in points if each.kind == kind and not each.failure]
        places = [(each.peak_bytes / scale, 1e3 * each.seconds) for each in measured]
        axes.plot([x for x, _ in places], [y for _, y in places], color=colour, marker=marker, label=name)
        for each, place in zip(measured, places, strict=True):
            axes.annotate(
                each.label, place, offset, textcoords="offset points", color=colour, ha=side, fontsize=8
            )
    failed = [f"{each.kind} {each.label}: {each.failure}" for each in points if each.failure]
    axes.margins(0.1, 0.15)
    axes.set_xlim(left=0)
    whole = " of the whole step" * any(each.kind == "memory" for each in points)
    axes.set_xlabel("\n".join([f"measured peak{whole}, {unit}", *(f"not drawn: {each}" for each in failed)]))
    axes.set_ylabel(f"ms a step{' on the GPU' * is_on_gpu}")
    axes.set_title("lower and further left is better", loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return drawing
