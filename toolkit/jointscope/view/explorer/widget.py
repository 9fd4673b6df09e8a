"""The explorer as a notebook widget, and the static picture that replaces it in a saved notebook."""

import uuid

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display

from jointscope.model.records import Run, fullest_graph, fullest_stage
from jointscope.view import layout, markup, summary
from jointscope.view.explorer import page
from jointscope.view.explorer.graph_data import Folded
from jointscope.view.explorer.run_data import first_part, packed, rest
from jointscope.view.folded_dot import folded_to_dot

_LAYOUT_SECONDS = 10.0
# Where the widget has no kernel, JupyterLab writes "model not found" into an output of this class.
_HIDE_DEAD_WIDGET = (
    ".jp-OutputArea-child:has(> .jupyter-widgets):has(+ * .jointscope-still) { display: none; }"
)
_live: "dict[Explorer, tuple[str, str]]" = {}  # the ids of the cell and of the execution that showed each


class Explorer(anywidget.AnyWidget):
    _esm = page.script("widget")
    first = traitlets.Unicode().tag(sync=True)
    rest = traitlets.Unicode().tag(sync=True)
    fallback_class = traitlets.Unicode().tag(sync=True)  # the live widget hides elements of this CSS class

    def __repr__(self) -> str:
        return "<the explorer, which needs a running kernel>"


def show(run: Run) -> None:
    """The static fallback is a separate output, since a widget without a kernel shows no other MIME type."""
    name = f"jointscope-{uuid.uuid4().hex}"  # of this output alone, since two cells may show one run
    display(explorer := Explorer(first=packed(first_part, run), fallback_class=name))
    explorer.rest = packed(rest, run)
    _replace_earlier(explorer)
    still = f"<style>{_HIDE_DEAD_WIDGET}</style>{summary.as_html(run)}{_graph_html(run)}"
    html = f'<div class="jointscope-still {name}">{still}</div>'
    display({"text/html": html, "text/plain": summary.as_text(run)}, raw=True)


def _replace_earlier(explorer: Explorer) -> None:
    """Closes those from the cell's last execution. The kernel would keep each with its data for good."""
    request = getattr(get_ipython(), "parent_header", {})
    if cell := request.get("metadata", {}).get("cellId"):
        execution = request["header"]["msg_id"]
        for earlier in [each for each, shown in _live.items() if shown[0] == cell and shown[1] != execution]:
            earlier.close()
            del _live[earlier]
        _live[explorer] = cell, execution


def _graph_html(run: Run) -> str:
    """The largest region's graph, folded as the explorer first shows it."""
    if not run.regions:
        return ""
    region = max(run.regions, key=lambda each: len(fullest_graph(each).nodes))
    folded = Folded(region, fullest_stage(region))
    dot = folded_to_dot(folded, f"{folded.graph.title} of {region.name}", "saved")
    try:
        png = layout.to_png(dot, _LAYOUT_SECONDS)
    except layout.LayoutError as error:
        return markup.paragraph(str(error))
    return markup.image(png, "the folded graph")
