"""`run.cudagraphs.show()`: the tree above a chart of each step's calls, with a slider to highlight a step."""

import json
from collections.abc import Iterable
from html import escape
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from jointscope.model.cudagraphs import CudaGraphEvent, CudaGraphs
from jointscope.view import markup
from jointscope.view.cudagraph_tree import CALL_COLUMNS, KINDS, call_name, call_row, folded, tree_to_dot
from jointscope.view.dot import INK
from jointscope.view.node_boxes import node_boxes, placed, tooltips
from jointscope.view.picture import Picture

_MAX_ROWS = 24
_OUTLINE = f"border:3px solid {INK};box-sizing:border-box"
# In the page, so that the slider works while the kernel is busy or gone.
_ON_SLIDE = """
const step = +this.value, view = this.closest('.jointscope-tree');
for (const each of view.querySelectorAll('[data-steps]'))
  each.hidden = !JSON.parse(each.dataset.steps).some(([first, end]) => first <= step && step < end);
view.querySelector('.jointscope-step').style.left = `${100 * step / (+this.max + 1)}%`;
this.nextSibling.textContent = ` ${step}`;
"""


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
        visited = {event.recording for event in tree.events if _is_in(event, self._step)}
        drawn = Picture.of_dot(tree_to_dot(tree, visited), "cudagraph tree", timeout)
        super().__init__(drawn.svg, drawn.png, "cudagraph tree")

    @property
    def strip(self) -> Picture:
        figure = self._strip()
        figure.axes[0].axvspan(self._step - 0.5, self._step + 0.5, fill=False, edgecolor=INK, linewidth=2)
        return Picture.of_figure(figure, "steps")

    def to_html(self, step: int | None = None) -> str:
        step = self._step if step is None else step
        if not self._tree.events:
            return markup.block(self._tree_html(step))
        slider = (
            f'<p><label>step <input type="range" min="0" max="{self._last}" value="{step}" '
            f'oninput="{escape(_ON_SLIDE)}" {markup.KEEPS_ARROW_KEYS}/><b> {step}</b></label></p>'
        )
        events = self._tree.events
        calls = markup.table(
            ("call", *CALL_COLUMNS), map(call_row, events), [_shown_in([each], step) for each in events]
        )
        return markup.block(
            f'<div class="jointscope-tree">{slider}{self._tree_html(step)}{self._strip_html(step)}'
            f'<div style="max-height:30em;overflow:auto">{calls}</div></div>'
        )

    @property
    def widget(self) -> Any:
        """For a layout of ipywidgets."""
        import ipywidgets

        return ipywidgets.HTML(self.to_html())

    def _html(self) -> str:
        return self.to_html()

    def _tree_html(self, step: int) -> str:
        plain = Picture.of_dot(tree_to_dot(self._tree), "cudagraph tree", self._timeout)
        places = {box.name: box.style for box in node_boxes(plain.svg)}
        outlines = []
        for _, group in folded(self._tree):
            ids = {node.id for node in group}
            shown = _shown_in((event for event in self._tree.events if event.recording in ids), step)
            outlines.append(f'<span style="{places[f"r{group[0].id}"]};{_OUTLINE}" {shown}></span>')
        return markup.image(plain.png, "the tree", "".join(outlines) + tooltips(plain.svg))

    def _strip_html(self, step: int) -> str:
        png = Picture.of_figure(figure := self._strip(), "steps").png
        axes = figure.axes[0].get_position()
        steps = self._last + 1
        marker = f'<span class="jointscope-step" style="{placed(step / steps, 0, 1 / steps, 1)};{_OUTLINE}">'
        area = f'<span style="{placed(axes.x0, 1 - axes.y1, axes.width, axes.height)}">'
        return markup.image(png, "the steps", f"{area}{marker}</span></span>")

    def _strip(self) -> Figure:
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
        axes.set_yticks(range(len(rows)), rows, parse_math=False)
        axes.set(xlim=(-0.5, self._last + 0.5), ylim=(max(len(rows), 1) - 0.4, -0.6), xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        figure.legend(
            handles=[Patch(color=colour, label=kind) for kind, colour in KINDS.items()],
            loc="outside upper right",
            ncols=4,
            frameon=False,
        )
        return figure


def _is_in(event: CudaGraphEvent, step: int) -> bool:
    return event.step <= step < event.step + event.repeats


def _shown_in(events: Iterable[CudaGraphEvent], step: int) -> str:
    """The attributes of an element that shows only in the steps of `events`."""
    spans = sorted({(event.step, event.step + event.repeats) for event in events})
    is_shown = any(first <= step < end for first, end in spans)
    return f'data-steps="{json.dumps(spans)}"' + ' hidden="hidden"' * (not is_shown)
