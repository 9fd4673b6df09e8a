import random
import re
from dataclasses import replace
from xml.etree import ElementTree

import pygraphviz
import pytest
from torch.utils.checkpoint import checkpoint

import jointscope as js
from jointscope.model import records
from jointscope.view import colours, layout
from programs.small import Net, leaf, ops

COLOURINGS = ["stream", "phase", "saved", "bytes", "module"]


@pytest.fixture(scope="module")
def region():
    model = Net()

    def fn(x):
        return model.blocks[1](checkpoint(model.blocks[0], x, use_reentrant=False))

    return js.capture(fn, (leaf(4, 8),), backend="aot_eager").regions[0]


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


@pytest.mark.parametrize("color", COLOURINGS)
@pytest.mark.parametrize("stage", ["dynamo", "joint", "forward", "backward"])
def test_every_op_is_drawn_and_every_colour_explained(region, stage, color):
    graph = getattr(region, stage)
    drawn = {text.removeprefix("Σ ") for text in texts(graph.to_svg(color))}
    assert {node.name for node in ops(graph)} <= drawn
    nodes = pygraphviz.AGraph(string=graph.to_dot(color)).nodes()
    explained = {node.attr["fillcolor"] for node in nodes if node.startswith("legend")}
    assert {node.attr["fillcolor"] for node in nodes if node.attr["shape"] != "underline"} <= explained


def test_saved_tensors_are_paired_stubs_and_no_edge_crosses(region):
    drawing = pygraphviz.AGraph(string=region.joint.to_dot())
    forward, backward = (drawing.get_subgraph(f"cluster_{side}") for side in ("forward", "backward"))
    assert all((tail in forward) == (head in forward) for tail, head in drawing.edges())
    numbers = [
        {number for node in side.nodes() for number in re.findall(r"#\d+", node.attr["label"])}
        for side in (forward, backward)
    ]
    assert numbers[0] == numbers[1]
    assert len(numbers[0]) == len(region.saved)
    assert {"gradient accumulation", "tanh again"} <= {
        text.replace("detach", "tanh") for text in texts(region.joint.to_svg())
    }


def test_pictures_are_deterministic_and_carry_png_svg_and_text(region):
    bundle = region.joint.show("phase")._repr_mimebundle_()
    assert bundle["image/svg+xml"] == region.joint.to_svg("phase")
    assert bundle["image/png"].startswith("iVBOR")
    assert "joint graph" in bundle["text/plain"]


@pytest.mark.parametrize(
    "text",
    [
        '</b><script>alert("x")</script>',
        r"a\N\G\l\"; x -> y [",
        "&amp; &#60; {a|b} 名前 $x$",
        "end\\",
        "<b>x</b>",
    ],
)
def test_users_text_stays_text(text):
    source = js.Source("file.py", 1, text=text)
    nodes = (
        js.Node("x", "placeholder", "input", label=text),
        js.Node("y", "op", inputs=("x",), module=text, stream=text, source=source),
    )
    graph = js.Graph(text, nodes, "", (records.Output("y", text),))
    svg = graph.to_svg("module")
    assert texts(svg).count(text) == 5  # title, input, module, output and legend
    hints = [
        element.get("{http://www.w3.org/1999/xlink}title") for element in ElementTree.fromstring(svg).iter()
    ]
    assert any(hint and hint.endswith(f"file.py:1: {text}") for hint in hints)
    assert "<script" not in svg

    found = js.Finding("graph-break", "warning", text, source, text)
    region = records.Region("0/0", text, source, text, 1, graph)
    html = js.Run(
        lambda: records.Run(text, text, (region,), findings=(found,), unchecked=(text,))
    )._repr_html_()
    assert "".join(ElementTree.fromstring(html.replace("<br>", "")).itertext()).count(text) == 8


def test_control_characters_are_spelled_out():
    assert r"a\x00\nb" in texts(js.Graph("a\0\nb", (js.Node("y", "op"),), "").to_svg())


def test_more_categories_than_colours_share_a_grey_and_keep_their_names():
    nodes = tuple(js.Node(f"op{at}", "op", stream=f"s{at}") for at in range(12))
    assert {"other streams", *(f"on s{at}" for at in range(12))} <= set(
        texts(js.Graph("g", nodes, "").to_svg())
    )
    deep = [replace(nodes[0], module=f"h.{at}.{part}.fc") for at in range(12) for part in ("attn", "mlp")]
    assert list(colours.colours("module", deep).legend) == ["h.*.attn.fc", "h.*.mlp.fc"]


def test_a_layout_that_runs_too_long_is_stopped():
    pick = random.Random(0).randrange
    nodes = tuple(
        js.Node(f"n{at}", "op", inputs=(f"n{at - 1}", f"n{pick(at)}") if at else ()) for at in range(4000)
    )
    with pytest.raises(js.LayoutError, match=r"more than 0.5 s.*within"):
        js.Graph("tangle", nodes, "").show(fold=False, timeout=0.5)


@pytest.fixture
def broken_pygraphviz(tmp_path, monkeypatch):
    (tmp_path / "pygraphviz.py").write_text("raise ImportError('libXrender is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    layout._program.cache_clear()
    yield tmp_path
    layout._program.cache_clear()


def test_without_graphviz_the_error_says_what_to_install(region, broken_pygraphviz):
    with pytest.raises(js.LayoutError, match=r"libXrender is missing.*pip install pygraphviz"):
        region.joint.to_svg()
    assert region.joint.to_dot().startswith("digraph")


def test_the_dot_program_serves_where_the_wheel_cannot_load(region, broken_pygraphviz):
    program = broken_pygraphviz / "dot"
    program.write_text('#!/bin/sh\necho "<svg>$1</svg>"')
    program.chmod(0o755)
    assert region.joint.to_svg() == "<svg>-Tsvg</svg>\n"
