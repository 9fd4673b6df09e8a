"""Draws a large graph as DOT, with the boxes that the explorer first shows."""

from collections import Counter
from collections.abc import Iterator

import graphviz

from jointscope.analysis.folding import Fold, Part, nodes_of
from jointscope.model.records import Node
from jointscope.model.text import byte_size, count, tensor_type
from jointscope.view import dot
from jointscope.view.colours import RACE, Colours, colours
from jointscope.view.explorer.graph_data import Folded
from jointscope.view.graph_dot import PANELS, heading, tooltip

_RACING: dot.Style = {"color": RACE, "penwidth": "2.6"}


def folded_to_dot(folded: Folded, title: str, color: str, seconds: dict[str, float] | None = None) -> str:
    nodes = folded.graph.nodes
    drawn = [nodes[at] for side in folded.sides for at in side.nodes]
    chosen = colours(color, drawn, seconds)
    drawing = dot.new_graph(title)
    for side in folded.sides:
        panel = graphviz.Digraph(f"cluster_{side.label}")
        fill = PANELS["backward" if side.label == "backward" else "forward"]
        panel.attr(label=dot.label(side.label), style="filled", fillcolor=fill, color="#BBBBBB")
        boxes: dict[str, str] = {}
        for number, part in enumerate(_visible(side, folded)):
            members = [nodes[at] for at in nodes_of(part)]
            boxes |= dict.fromkeys((node.name for node in members), box := f"{side.label}{number}")
            panel.node(box, **_box(part, members, folded), **_fill(members, chosen))
        edges = (
            (boxes[source], boxes[nodes[at].name])
            for at in side.nodes
            for source in (*nodes[at].inputs, *nodes[at].waits_for)
            if source in boxes
        )
        panel.edges((tail, head) for tail, head in dict.fromkeys(edges) if tail != head)
        drawing.subgraph(panel)
    samples = dot.swatches(chosen.legend)
    if any(node.races_with for node in drawn):
        samples.append(("race: a wait is missing", {"shape": "box", **_RACING}))
    dot.add_legend(drawing, samples)
    return str(drawing.source)


def _visible(fold: Fold, folded: Folded) -> Iterator[Part]:
    for part in fold.parts:
        yield from _visible(part, folded) if isinstance(part, Fold) and part in folded.open else (part,)


def _box(part: Part, members: list[Node], folded: Folded) -> dot.Style:
    racing = sum(bool(node.races_with) for node in members)
    style = {"shape": "box", "margin": "0.1,0.04", **(_RACING if racing else {})}
    if isinstance(part, Fold):
        lines = [*folded.lines(part), f"{count(racing, 'op')} in a race" if racing else ""]
        hint = dot.tooltip(part.label, *lines)
        return style | {"label": dot.label(f"▸ {part.label}", *lines, longest=72), "tooltip": hint}
    (node,) = members
    saved = f"saves {byte_size(nbytes)}" if (nbytes := folded.saved[node.name]) else ""
    text = dot.label(heading(node), tensor_type(node.dtype, node.shape), saved)
    return style | {"label": text, "tooltip": tooltip(node)}


def _fill(members: list[Node], chosen: Colours) -> dot.Style:
    """A stripe for each colour, as wide as its share of the box's ops."""
    used = Counter(map(chosen.entry_of, [node for node in members if node.computes] or members))
    *stripes, last = (entry for entry in chosen.legend if entry in used)
    # Rounded down, since Graphviz rejects shares that add up to more than 1.
    shares = (f"{chosen.legend[each]};{1000 * used[each] // used.total() / 1000}" for each in stripes)
    return {
        "style": "striped" if stripes else "filled",
        "fillcolor": ":".join([*shares, chosen.legend[last]]),
    }
