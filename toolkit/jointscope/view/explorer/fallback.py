"""The picture that replaces the widget in a saved notebook: the largest region's graph, folded."""

from collections.abc import Iterator

import graphviz

from jointscope.analysis.folding import Fold, Part, nodes_of
from jointscope.model.records import Run, fullest_graph, fullest_stage
from jointscope.model.text import byte_size, tensor_type
from jointscope.view import dot, layout, markup
from jointscope.view.colours import NEUTRAL, ORANGE
from jointscope.view.explorer.graph_data import Folded
from jointscope.view.graph_dot import heading

_LAYOUT_SECONDS = 10.0


def as_html(run: Run) -> str:
    if not run.regions:
        return ""
    region = max(run.regions, key=lambda each: len(fullest_graph(each).nodes))
    try:
        png = layout.to_png(_dot(Folded(region, fullest_stage(region)), region.name), _LAYOUT_SECONDS)
    except layout.LayoutError as error:
        return markup.paragraph(str(error))
    return markup.image(png, "the folded graph")


def _dot(folded: Folded, name: str) -> str:
    nodes, drawing = folded.graph.nodes, dot.new_graph(f"{folded.graph.title} of {name}")
    for side in folded.sides:
        panel = graphviz.Digraph(f"cluster_{side.label}")
        panel.attr(label=side.label, color="#BBBBBB")
        panel.node_attr.update(margin="0.12,0.07", style="filled")
        boxes: dict[str, str] = {}
        for number, part in enumerate(_visible(side, folded)):
            names = [nodes[at].name for at in nodes_of(part)]
            boxes |= dict.fromkeys(names, box := f"{side.label}{number}")
            nbytes = sum(folded.saved[each] for each in names)
            if isinstance(part, Fold):
                shape, text = "box3d", dot.label(part.label, *folded.lines(part))
            else:
                node = nodes[part]
                saved = f"saves {byte_size(nbytes)}" if nbytes else ""
                shape, text = "box", dot.label(heading(node), tensor_type(node.dtype, node.shape), saved)
            panel.node(box, text, shape=shape, fillcolor=ORANGE if nbytes else NEUTRAL)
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
