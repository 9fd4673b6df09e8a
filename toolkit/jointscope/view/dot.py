"""Builds Graphviz labels, tooltips and legends, escaping any text that comes from the user."""

import html
from collections.abc import Iterable

import graphviz

FONT = "DejaVu Sans,Helvetica,Arial,sans-serif"
INK = "#1a1a1a"
MUTED = "#4a4a4a"
_LONGEST_LINE = 46

Style = dict[str, str]


def new_graph(title: str) -> graphviz.Digraph:
    return graphviz.Digraph(
        "jointscope",
        graph_attr={
            "label": label(title, longest=120),
            "labelloc": "t",
            "fontname": FONT,
            "fontsize": "14",
            "bgcolor": "white",
            "nodesep": "0.2",
            "ranksep": "0.26",
            "pad": "0.15",
        },
        node_attr={
            "fontname": FONT,
            "fontsize": "10",
            "fontcolor": INK,
            "color": MUTED,
            "margin": "0.08,0.02",
            "height": "0.25",
        },
        edge_attr={"color": MUTED, "arrowsize": "0.6", "fontname": FONT, "fontsize": "9"},
    )


def label(heading: str, *details: str, longest: int = _LONGEST_LINE) -> str:
    lines = [f"<b>{_escape(_shorten(heading, longest)).strip() or '?'}</b>"]
    lines += (
        f'<font point-size="8">{_escape(_shorten(line, longest))}</font>' for line in details if line.strip()
    )
    # Table rows, because Graphviz sets plain lines so close together that underscores are hidden.
    rows = "".join(f"<tr><td>{line}</td></tr>" for line in lines)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{rows}</table>>'


def tooltip(*lines: str) -> str:
    # Graphviz expands backslashes in a tooltip twice.
    return "\\n".join(_escape(line).replace("\\", "\\\\") for line in lines if line)


def swatches(fills: dict[str, str]) -> list[tuple[str, Style]]:
    swatch = {"shape": "box", "style": "filled", "color": "#BBBBBB"}
    return [(text, {**swatch, "fillcolor": fill}) for text, fill in fills.items()]


def add_legend(
    dot: graphviz.Digraph, nodes: Iterable[tuple[str, Style]], edges: Iterable[tuple[str, Style]] = ()
) -> None:
    """One column of sample nodes, with sample edges below."""
    with dot.subgraph(name="cluster_legend") as legend:
        legend.attr(label=label("legend"), fontsize="11", color="#bbbbbb", style="solid")
        names: list[str] = []
        for text, style in nodes:
            names.append(f"legend{len(names)}")
            plain = f"<{_escape(_shorten(text, _LONGEST_LINE))}>"
            legend.node(names[-1], plain, tooltip=tooltip(text), fontsize="9", **style)
        links: list[Style] = [{"style": "invis"} for _ in names[1:]]
        for text, style in edges:
            names.append(f"legend{len(names)}")
            legend.node(names[-1], f"<{_escape(text)}>", shape="plain", fontsize="9", tooltip=tooltip(text))
            links.append(style)
        for above, below, style in zip(names, names[1:], links, strict=False):
            legend.edge(above, below, **style)


def _shorten(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"…{text[1 - longest :]}"


def _escape(text: str) -> str:
    printable = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    # Graphviz expands escapes such as \N even inside an HTML label.
    return html.escape(printable).replace("\\", "\\\\")
