"""`run.cudagraphs.show()`: the tree above a chart of each step's calls, with a slider to highlight a step."""

import functools
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from jointscope.model.cudagraphs import CudaGraphEvent, CudaGraphs
from jointscope.view import layout, markup
from jointscope.view.cudagraph_tree import CALL_COLUMNS, KINDS, call_name, call_row, tree_to_dot
from jointscope.view.dot import INK
from jointscope.view.picture import Picture

_MAX_ROWS = 24


class TreeView(Picture):
    """`svg` and `png` show the tree. `strip` is the picture of the chart below it."""

    def __init__(self, tree: CudaGraphs, step: int | None, timeout: float) -> None:
        self._tree = tree
        self._timeout = timeout
        self._last = max((event.step + event.repeats - 1 for event in tree.events), default=0)
        if step is not None and not 0 <= step <= self._last:
            raise ValueError(
                f"step must be from 0 to {self._last}, the steps whose calls are listed, not {step}."
            )
        self._step = self._last if step is None else step
        drawn = Picture.of_dot(self._dot(self._step), "cudagraph tree", timeout)
        super().__init__(drawn.svg, drawn.png, "cudagraph tree")
        self.strip = self._strip(self._step)

    def to_html(self, step: int | None = None) -> str:
        if step is None or step == self._step:
            step, tree, strip = self._step, self.png, self.strip
        else:
            tree, strip = layout.to_png(self._dot(step), self._timeout), self._strip(step)
        calls = list(map(call_row, self._events(step)[:_MAX_ROWS]))
        table = markup.table((f"step {step}", *CALL_COLUMNS), calls)
        steps = markup.image(strip.png, "the steps") + table
        return markup.block(markup.image(tree, "the tree") + steps * bool(calls))

    @functools.cached_property
    def widget(self) -> Any:
        import ipywidgets

        slider = ipywidgets.IntSlider(self._step, max=self._last, description="step", continuous_update=False)
        page = ipywidgets.HTML(self.to_html())
        slider.observe(lambda change: setattr(page, "value", self.to_html(change["new"])), "value")
        return ipywidgets.VBox([slider, page])

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {**self.widget._repr_mimebundle_(), **super()._repr_mimebundle_(), "text/html": self.to_html()}

    def _events(self, step: int) -> list[CudaGraphEvent]:
        return [event for event in self._tree.events if event.step <= step < event.step + event.repeats]

    def _dot(self, step: int) -> str:
        return tree_to_dot(self._tree, {event.recording for event in self._events(step)})

    def _strip(self, step: int) -> Picture:
        rows = list(dict.fromkeys(map(call_name, self._tree.events)))[:_MAX_ROWS]
        figure = Figure((8, 1.1 + 0.25 * len(rows)), layout="constrained")
        axes = figure.subplots()
        for kind, colour in KINDS.items():
            for at, row in enumerate(rows):
                bars = {
                    (each.step - 0.5, each.repeats)
                    for each in self._tree.events
                    if each.kind == kind and call_name(each) == row
                }
                axes.broken_barh(sorted(bars), (at - 0.4, 0.8), facecolor=colour)
        axes.axvspan(step - 0.5, step + 0.5, fill=False, edgecolor=INK, linewidth=2)
        axes.set_yticks(range(len(rows)), rows, parse_math=False)
        axes.set(xlim=(-0.6, self._last + 0.6), ylim=(max(len(rows), 1) - 0.4, -0.6), xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        figure.legend(
            handles=[Patch(color=colour, label=kind) for kind, colour in KINDS.items()],
            loc="outside upper right",
            ncols=4,
            frameon=False,
        )
        return Picture.of_figure(figure, "steps")
