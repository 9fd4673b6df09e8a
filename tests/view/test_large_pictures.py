"""Pictures and summaries that stay true and legible for a whole model."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pygraphviz
import pytest
import torch

import jointscope as js
from jointscope.view.colours import ORANGE, OVERFLOW, RACE, colours
from pictures import share_of_colour, texts
from programs import real_models
from programs.small import leaf, ops
from programs.synthetic import deep_graph, run_of

RECORDED = Path(__file__).parents[2] / "notebooks/recorded"


def boxes(graph, color="stream"):
    """The nodes of the folded picture, without its legend."""
    drawing = pygraphviz.AGraph(string=graph.to_dot(color, fold=True))
    fields = ("label", "tooltip", "color", "fillcolor")
    return [{key: node.attr[key] for key in fields} for node in drawing if not node.startswith("legend")]


@pytest.mark.parametrize("options", [{}, {"with_modules": False}, {"alike": False}], ids=str)
def test_a_large_graph_is_drawn_folded_and_each_op_is_in_one_box(options):
    graph = run_of(deep_graph(7300, **options)).regions[0].joint
    assert graph.to_svg().count('class="node"') < 100
    assert graph.show().svg == graph.to_svg()
    counted = 0
    for box in boxes(graph):
        if found := re.search(r"(?:(\d+) identical, )?([\d,]+) ops?\b", box["label"]):
            counted += int(found[1] or 1) * int(found[2].replace(",", ""))
        else:
            counted += " = aten." in box["tooltip"]
    assert counted == len(ops(graph))


def test_every_op_is_drawn_on_request_and_in_dot_text():
    graph = run_of(deep_graph(350)).regions[0].joint
    last = ops(graph)[-2].name
    assert last not in graph.to_svg()
    assert last in graph.to_svg(fold=False)
    assert last in graph.to_dot()


def test_a_folded_box_keeps_its_streams_in_proportion_and_its_races():
    whole = deep_graph(800)
    racing = next(node for node in whole.nodes if node.module == "layers.3.mlp")
    nodes = tuple(
        replace(
            node,
            stream="side" if node.name.startswith("mlp") else None,
            races_with=("x",) * (node is racing),
        )
        for node in whole.nodes
    )
    graph = js.Graph("made by hand", nodes, "")
    (red,) = (box for box in boxes(graph) if box["color"] == RACE)
    assert "layers.3" in red["label"]
    assert "1 op in a race" in red["label"]
    assert float(re.search(r";([\d.]+)", red["fillcolor"])[1]) == pytest.approx(16 / 48, abs=0.001)
    assert "on side" in graph.to_svg()


def modules_of(model):
    return [js.Node("op", "op", module=name) for name, _ in model.named_modules() if name]


@pytest.mark.parametrize("layers", [1, 12])
def test_colouring_gpt2_by_module_tells_attention_from_the_mlp(layers):
    with torch.device("meta"):
        nodes = modules_of(real_models.gpt2("meta", layers)[0])
    chosen = colours("module", nodes)
    fills = {node.module: chosen.legend[chosen.entry_of(node)] for node in nodes}
    assert len({fills["transformer.h.0.attn.c_attn"], fills["transformer.h.0.mlp.c_fc"], OVERFLOW}) == 3
    assert max(Counter(fills.values()).values()) <= len(nodes) / 2


def test_layers_with_only_numbers_for_names_do_not_share_one_colour():
    nodes = [js.Node("op", "op", module=f"towers.{tower}.{at}") for tower in range(4) for at in range(4)]
    assert list(colours("module", nodes).legend) == [f"towers.{tower}" for tower in range(4)]


def test_a_far_higher_measured_peak_does_not_flatten_the_timeline():
    region = js.load(RECORDED / "towers.json.gz").regions[0]
    peak = region.memory.peak_bytes
    alone, near, far = (js.Memory(region, measured).show() for measured in (None, 1.5 * peak, 25 * peak))
    assert share_of_colour(far, ORANGE) == pytest.approx(share_of_colour(alone, ORANGE), rel=0.05)
    assert any("(off the scale)" in text for text in texts(far))
    assert "measured peak of the whole step" in set(texts(near)) - set(texts(far))


def test_the_summary_counts_every_node_that_is_coloured_as_recomputed():
    run = js.capture(lambda x: (x @ x).cos().relu().cos(), (leaf(8, 8),), backend="aot_eager")
    for each in (run, js.load(RECORDED / "towers.json.gz")):
        region = each.regions[0]
        coloured = sum(node.fate == "recomputed" for node in region.joint.nodes)
        for text in (repr(each), region.saved_table().title):
            assert sum(map(int, re.findall(r"(\d+) (?:tensor|view)", text))) == coloured
    assert coloured > len(region.recomputed)
