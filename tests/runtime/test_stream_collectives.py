"""Collectives in a graph with streams keep their order, and their memory is safe until their wait."""

import pytest
import torch
from torch import distributed
from torch.testing import assert_close

import jointscope as js
from jointscope.analysis.happens_before import Order
from options import share
from programs.collectives_on_streams import exchanges
from programs.ranks import on_two_ranks
from programs.small import leaf
from programs.streams import annotated, new_streams, results


@pytest.mark.parametrize("seed", share(range(10), 2))
def test_they_are_launched_in_the_order_of_one_stream(group, seed):
    def launched(step):
        region = js.capture(step, (leaf(4, 4),)).regions[0]
        sent = [
            node
            for node in (*region.forward.nodes, *region.backward.nodes)
            if node.is_collective and "wait" not in node.op
        ]
        return [node.origin for node in sent], {node.stream for node in sent}

    order, streams = launched(annotated(exchanges(seed, new_streams("cpu", 3))))
    assert len(order) == 12
    assert len(streams) > 1
    assert order == launched(annotated(exchanges(seed, [])))[0]


def test_an_input_is_written_only_after_the_wait_for_its_collective(group):
    (side,) = new_streams("cpu", 1)

    def fn(x):
        with side:
            gathered = torch.empty_like(x)
            distributed.all_gather_into_tensor(gathered, x)
        x.zero_()
        return gathered

    commands = js.capture(annotated(fn), (torch.ones(4),)).regions[0].schedule.compiled
    at = {each.op: at for at, each in enumerate(commands)}
    assert commands[at["wait_tensor"]].stream != commands[at["copy_"]].stream
    assert Order(commands).follows(at["copy_"], at["wait_tensor"])
    assert_close(results(annotated(fn), (torch.ones(4),))[0], (torch.ones(4),))


@pytest.mark.full
def test_two_ranks_with_different_streams_get_eagers_results(tmp_path):
    for pairs in on_two_ranks("collectives_on_streams", tmp_path, "aot_eager", "inductor"):
        assert len(pairs) == 18
        for compiled, eager in pairs:
            assert_close(compiled, eager)
