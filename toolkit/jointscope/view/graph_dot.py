"""Draws an FX graph as DOT. Forward and backward (the "sides") are two panels.

A saved tensor has no edge between the panels, but a small numbered node (a "stub") in each.
"""

from collections import Counter

import graphviz

from jointscope.analysis.folding import drawn_nodes, sides_of
from jointscope.model.records import CALLER, Graph, Node, Phase
from jointscope.model.text import byte_size, duration, percentage, tensor_type
from jointscope.view import dot
from jointscope.view.colours import NEUTRAL, RACE, colours
from jointscope.view.dot import Style

_SAVED = "saved: same number, same tensor"
_RECOMPUTED = "recomputed in backward"
_SHAPES: dict[str, Style] = {
    "forward op": {"shape": "box", "style": "rounded,filled"},
    "backward op": {"shape": "box", "style": "filled"},
    "gradient accumulation": {"shape": "box", "style": "filled", "peripheries": "2"},
    "event or wait": {"shape": "box", "style": "diagonals,filled", "margin": "0.16,0.04"},
    "Triton kernel": {"shape": "component", "style": "filled", "penwidth": "1.6"},
    "collective": {"shape": "octagon", "style": "filled", "penwidth": "1.6", "margin": "0.02"},
    "pack hook": {"shape": "invhouse", "style": "filled", "penwidth": "1.6", "margin": "0.02"},
    "unpack hook": {"shape": "house", "style": "filled", "penwidth": "1.6", "margin": "0.02"},
    "input": {"shape": "box", "style": "rounded,filled,dotted"},
    "output": {"shape": "underline", "style": "filled"},
    _SAVED: {"shape": "cds", "style": "filled", "margin": "0.14,0.1"},
    _RECOMPUTED: {"shape": "box", "style": "dashed,filled"},
}
_EVENT_EDGE: Style = {"style": "dashed", "penwidth": "1.8", "color": "#000000", "arrowhead": "empty"}
_RACE_EDGE: Style = {"penwidth": "2.6", "color": RACE, "dir": "both", "arrowtail": "dot"}
STREAM_RULES = {
    "forward op": "as its forward op",
    "first user": "as its first user",
    "first argument": "as its first argument",
    "unassigned": "no stream assigned",
}
PANELS: dict[Phase, str] = {"forward": "#FFFFFF", "backward": "#F0F0F0"}
# A value that many ops read, such as a mask or a size, is repeated beside each of them.
_MAX_FAN_OUT = 8
# Past this many nodes, dot gets fewer rounds to polish the layout. (Not nslimit1: that crashes it.)
_LARGE = 600


def graph_to_dot(graph: Graph, color: str, seconds: dict[str, float] | None = None) -> str:
    return _Drawing(graph, color, seconds).source()


class _Drawing:
    def __init__(self, graph: Graph, color: str, seconds: dict[str, float] | None) -> None:
        self._seconds = seconds or {}
        self._shows_error = color == "error"
        self._graph = graph
        self._nodes = {node.name: node for node in drawn_nodes(graph)}
        readers = Counter(name for node in self._nodes.values() for name in node.inputs)
        self._repeated = {name for name, number in readers.items() if number > _MAX_FAN_OUT}
        self._colours = colours(color, list(self._nodes.values()), seconds)
        self._sides = sides_of(list(self._nodes.values()))
        self._is_joint = len(set(self._sides.values())) > 1
        saved = [name for name, node in self._nodes.items() if node.fate == "saved"]
        self._numbers = {name: number for number, name in enumerate(saved, 1)}
        self._panels = {side: graphviz.Digraph(f"cluster_{side}") for side in PANELS}
        self._dot = dot.new_graph(graph.title)
        self._ids: dict[tuple[str, ...], str] = {}
        self._shapes_used: set[str] = set()

    def source(self) -> str:
        for node in self._nodes.values():
            self._add_node(node)
        for node in self._nodes.values():
            self._add_races(node)
        for at, output in enumerate(self._graph.outputs):
            if side := self._sides.get(output.node):
                stub = self._add(("output", str(at)), side, "output", dot.label(output.label))
                style = _RACE_EDGE if CALLER in self._nodes[output.node].races_with else {}
                self._dot.edge(self._ids["node", output.node], stub, **style)
        for side, panel in self._panels.items():
            if panel.body:
                panel.attr(label=dot.label(side) if self._is_joint else "", fontsize="12")
                panel.attr(style="filled", fillcolor=PANELS[side], color="#BBBBBB")
                self._dot.subgraph(panel)
        samples = dot.swatches(self._colours.legend)
        samples += [
            (name, {**style, "fillcolor": NEUTRAL})
            for name, style in _SHAPES.items()
            if name in self._shapes_used
        ]
        edges = []
        if any(node.waits_for for node in self._nodes.values()):
            edges.append(("event edge", _EVENT_EDGE))
        if any(node.races_with for node in self._nodes.values()):
            edges.append(("race: a wait is missing", _RACE_EDGE))
        dot.add_legend(self._dot, samples, edges)
        if len(self._nodes) > _LARGE:
            self._dot.attr(nslimit="1", mclimit="0.2", splines="line")
        return str(self._dot.source)

    def _add_node(self, node: Node) -> None:
        side = self._sides[node.name]
        text = _label(node, self._seconds.get(node.name), self._shows_error)
        here = self._add(("node", node.name), side, role_of(node), text, node)
        for name in node.inputs:
            if source := self._nodes.get(name):
                style = _RACE_EDGE if name in node.races_with else {}
                self._dot.edge(self._edge_start(source, side, node.name), here, **style)
        for name in node.waits_for:
            if ("node", name) in self._ids:
                ranks = str(self._sides[name] == side).lower()
                self._dot.edge(self._ids["node", name], here, constraint=ranks, **_EVENT_EDGE)
        if node.fate == "saved" and side == "forward":
            stub = self._add(("saved", node.name), side, _SAVED, self._saved_label(node), node)
            self._dot.edge(here, stub)

    def _add_races(self, node: Node) -> None:
        """Adds the races that are not already drawn as a red data edge."""
        here = self._ids["node", node.name]
        side = self._sides[node.name]
        for name in node.races_with:
            if name == CALLER and all(output.node != node.name for output in self._graph.outputs):
                stub = self._add(("caller", node.name), side, "output", dot.label("the caller"))
                self._dot.edge(here, stub, **_RACE_EDGE)
            elif name in self._nodes and name not in node.inputs:
                self._dot.edge(self._ids["node", name], here, constraint="false", **_RACE_EDGE)

    def _edge_start(self, source: Node, side: Phase, reader: str) -> str:
        """Where an edge from `source` starts, for a reader on `side`."""
        if self._sides[source.name] == side:
            if source.name not in self._repeated:
                return self._ids["node", source.name]
            text = dot.label(source.label or source.name, "drawn once elsewhere")
            return self._add(("again", source.name, reader), side, "input", text, source)
        if source.fate != "recomputed":
            return self._add(("load", source.name, reader), side, _SAVED, self._saved_label(source), source)
        # Backward reruns the chain of ops that leads here from saved tensors.
        chain = [source]
        roots: set[int] = set()
        for link in chain:
            for earlier in filter(None, map(self._nodes.get, link.inputs)):
                if earlier.fate == "recomputed" and earlier not in chain:
                    chain.append(earlier)
                elif earlier.fate == "saved":
                    roots.add(self._numbers[earlier.name])
        origin = f"from {' '.join(f'#{number}' for number in sorted(roots))}" if roots else ""
        text = dot.label(f"{source.name} again", origin)
        return self._add(("again", source.name, reader), side, _RECOMPUTED, text, source)

    def _saved_label(self, node: Node) -> str:
        number = f"#{self._numbers[node.name]} " if node.name in self._numbers else ""
        return dot.label(f"{number}{node.label or node.name}")

    def _add(self, key: tuple[str, ...], side: Phase, shape: str, text: str, node: Node | None = None) -> str:
        self._ids[key] = identifier = f"n{len(self._ids)}"
        self._shapes_used.add(shape)
        fill = self._colours.legend[self._colours.entry_of(node)] if node else PANELS[side]
        hint = tooltip(node) if node else " "
        self._panels[side].node(identifier, text, fillcolor=fill, tooltip=hint, **_SHAPES[shape])
        return identifier


def role_of(node: Node) -> str:
    """The node's entry in the legend, which also decides its shape."""
    if node.is_collective:
        return "collective"
    if node.launch:
        return "Triton kernel"
    if node.hook and node.computes:
        return f"{node.hook.side} hook"
    special = {"accumulation": "gradient accumulation", "sync": "event or wait"}
    if node.kind == "op":
        return _RECOMPUTED if node.fate == "recomputed" and node.phase == "backward" else f"{node.phase} op"
    return special.get(node.kind, "input")


def heading(node: Node) -> str:
    if not node.computes:
        return "incoming gradient" if node.kind == "tangent" else node.label or node.name
    if node.kind == "sync":
        return node.op.removeprefix("streams.").removesuffix(".default")
    if node.hook:
        return f"{node.hook.side} {node.hook.tensor}"
    return node.launch.name if node.launch else "Σ " * (node.kind == "accumulation") + node.name


def _label(node: Node, seconds: float | None, shows_error: bool) -> str:
    tensor = tensor_type(node.dtype, node.shape)
    if not node.computes:
        return dot.label(heading(node), tensor)
    if node.hook:
        return dot.label(heading(node), f"{_short_op(node)} · {tensor}")
    op = _short_op(node)
    renamed = node.kind == "op" and not node.launch and not node.name.startswith(op.strip("_"))
    return dot.label(
        heading(node),
        " · ".join(filter(None, (op if renamed else "", tensor, node.stream and f"on {node.stream}"))),
        "" if seconds is None else f"its kernels: {duration(seconds)}",
        f"error: {percentage(node.error)}" if shows_error and node.error is not None else "",
        STREAM_RULES.get(node.stream_rule or "", ""),
        f"eager: on {node.eager_stream}" if node.eager_stream else "",
        node.module or "",
        str(node.source or ""),
    )


def _short_op(node: Node) -> str:
    return node.op.split(".")[1] if node.op.startswith(("aten.", "prims.", "jointscope.")) else node.op


def tooltip(node: Node) -> str:
    size = byte_size(node.nbytes) if node.nbytes is not None else ""
    return dot.tooltip(
        f"{node.name} = {node.op}",
        f"{tensor_type(node.dtype, node.shape)} {size}".strip(),
        node.label or node.module or "",
        node.hook.name if node.hook else "",
        f"{node.source}: {node.source.text}" if node.source else "",
        *(f"in {kernel}" for kernel in node.kernels),
    )
