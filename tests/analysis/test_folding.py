import random

import pytest
import torch

import jointscope as js
from jointscope.analysis import folding
from jointscope.analysis.folding import Fold
from jointscope.model.records import STAGES, Graph, Node
from jointscope.view.explorer.graph_data import Folded
from programs.real_models import small_resnet
from programs.small import Block
from programs.synthetic import deep_graph


def folds(parts):
    for part in parts:
        if isinstance(part, Fold):
            yield part
            yield from folds(part.parts)


def assert_sound(graph):
    """Each op is in one place, no box is crowded, and every edge within a box points down."""
    sides = folding.fold(graph)
    placed = [graph.nodes[at] for side in sides for at in side.nodes]
    assert sorted(node.name for node in placed if node.computes) == sorted(
        node.name for node in graph.nodes if node.computes
    )
    for fold in folds(sides):
        assert fold.kind == "repeat" or len(fold.parts) <= folding.SMALL
        place = {
            graph.nodes[at].name: number
            for number, part in enumerate(fold.parts)
            for at in folding.nodes_of(part)
        }
        assert all(
            place.get(name, 0) <= place[graph.nodes[at].name]
            for at in fold.nodes
            for name in graph.nodes[at].inputs
        )
    return sides


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_with_tangled_modules_folds_without_cycles(seed):
    chance, nodes, module = random.Random(seed), [], None
    for at in range(chance.randrange(1, 400)):
        if chance.random() < 0.3:
            module = ".".join(chance.choices(["a", "b", "0", "1"], k=chance.randrange(4))) or None
        inputs = (
            tuple(node.name for node in chance.choices(nodes[-9:], k=chance.randrange(3))) if nodes else ()
        )
        kind = "op" if inputs else chance.choice(["op", "parameter", "input"])
        nodes.append(Node(f"n{at}", chance.choice("fg"), kind, inputs=inputs, dtype="float32", module=module))
    assert_sound(Graph("random", tuple(nodes), ""))


def test_like_blocks_are_one_box_with_their_count():
    forward, _ = assert_sound(deep_graph(2000))
    (repeat,) = [each for each in folds([forward]) if each.kind == "repeat"]
    assert (repeat.label, len(repeat.parts)) == ("layers.0 … layers.20", 21)


def test_a_block_that_differs_stands_apart():
    blocks = [Block() for _ in range(7)]
    blocks[3].up, blocks[3].down = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)
    run = js.capture(
        torch.nn.Sequential(*blocks), (torch.ones(2, 8, requires_grad=True),), backend="aot_eager"
    )
    (side,) = assert_sound(run.regions[0].dynamo)
    assert [each.label for each in side.parts if isinstance(each, Fold)] == ["0 … 2", "3", "4 … 6"]


def test_without_modules_it_folds_by_function_and_then_by_range():
    alike, unlike = (assert_sound(deep_graph(6000, False, each)) for each in (True, False))
    assert {each.label for each in folds(alike) if each.kind == "function"} == {
        "norm()",
        "attention()",
        "mlp()",
    }
    assert "repeat" in {each.kind for each in folds(alike)}
    assert {part.kind for part in unlike[0].parts} == {"range"}


def test_a_long_chain_of_one_op_is_cut_into_ranges():
    nodes = tuple(Node(f"n{at}", "sin", inputs=(f"n{at - 1}",) * bool(at)) for at in range(30_000))
    (side,) = assert_sound(Graph("chain", nodes, ""))
    assert side.parts[0].label == "n0 … n2499"


def test_the_boxes_of_each_stage_of_a_real_model_add_up_to_what_it_saves():
    (region,) = js.capture(*small_resnet("cpu"), backend="aot_eager").regions
    for stage in STAGES:
        assert_sound(getattr(region, stage))
        folded = Folded(region, stage)
        nodes = (folded.graph.nodes[at] for side in folded.sides for at in side.nodes)
        assert sum(folded.saved[node.name] for node in nodes) == region.activation_bytes
