"""The explorer as a notebook widget, and the static picture that replaces it in a saved notebook."""

import zlib
from collections.abc import Iterator

import anywidget
import graphviz
import traitlets
from IPython import get_ipython
from IPython.display import display

from jointscope.analysis.folding import Fold, Part, nodes_of
from jointscope.model.records import Run, fullest_graph, fullest_stage
from jointscope.model.text import byte_size, tensor_type
from jointscope.view import dot, layout, markup, summary
from jointscope.view.colours import NEUTRAL, ORANGE
from jointscope.view.explorer import page
from jointscope.view.explorer.graph_data import Folded
from jointscope.view.explorer.run_data import first_part, packed, rest
from jointscope.view.graph_dot import heading

_LAYOUT_SECONDS = 10.0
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
    data = packed(first_part, run)
    name = f"jointscope-still-{zlib.crc32(data.encode()):x}"
    display(explorer := Explorer(first=data, fallback_class=name))
    explorer.rest = packed(rest, run)
    _replace_earlier(explorer)
    html = f'<div class="{name}">{summary.as_html(run)}{_graph_html(run)}</div>'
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
    try:
        png = layout.to_png(_dot(Folded(region, fullest_stage(region)), region.name), _LAYOUT_SECONDS)
    except layout.LayoutError as error:
        return markup.paragraph(str(error))
    return markup.image(png, "the folded graph")


def _dot(folded: Folded, name: str) -> str:
    nodes = folded.graph.nodes
    drawing = dot.new_graph(f"{folded.graph.title} of {name}")
    for side in folded.sides:
        panel = graphviz.Digraph(f"cluster_{side.label}")
        panel.attr(label=side.label, color="#BBBBBB")
        panel.node_attr.update(margin="0.12,0.07", style="filled")
        boxes: dict[str, str] = {}
        for number, part in enumerate(_visible(side, folded)):
            names = [nodes[at].name for at in nodes_of(part)]
            boxes |= dict.fromkeys(names, box := f"{side.label}{number}")
            nbytes = sum(folded.saved[each] for each in names)
            fill = ORANGE if nbytes else NEUTRAL
            if isinstance(part, Fold):
                panel.node(box, dot.label(part.label, *folded.lines(part)), shape="box3d", fillcolor=fill)
            else:
                node = nodes[part]
                saved = f"saves {byte_size(nbytes)}" if nbytes else ""
                text = dot.label(heading(node), tensor_type(node.dtype, node.shape), saved)
                panel.node(box, text, shape="box", fillcolor=fill)
        edges = (
            (boxes[source], boxes[nodes[at].name])
            for at in side.nodes
            for source in nodes[at].inputs
            if source in boxes
        )
        panel.edges((tail, head) for tail, head in dict.fromkeys(edges) if tail != head)
        drawing.subgraph(panel)
    return str(drawing.source)


def _visible(fold: Fold, folded: Folded) -> Iterator[Part]:
    for part in fold.parts:
        yield from _visible(part, folded) if isinstance(part, Fold) and part in folded.open else (part,)
