"""Collectives in a graph with streams keep their order, and their memory is safe until their wait."""

import random

import pytest
import torch
from torch import distributed
from torch.distributed._functional_collectives import wait_tensor
from torch.testing import assert_close

import jointscope as js
from jointscope.analysis.happens_before import Order
from options import share
from programs.collectives_on_streams import exchanges
from programs.ranks import on_two_ranks
from programs.small import leaf
from programs.streams import annotated, new_streams, results, streams_used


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


def reduced_branches(x):
    chains = ((((x + at).sin() @ x).sin() @ x).sin() @ x for at in range(3))
    return tuple(wait_tensor(torch.ops._c10d_functional.all_reduce(each, "sum", "0")) @ x for each in chains)


@pytest.mark.gpu
@pytest.mark.parametrize("group", ["nccl"], indirect=True)
@pytest.mark.parametrize("streams", ["annotated", "auto"])
def test_nccl_with_delayed_streams_gets_eagers_results(group, backend, streams, monkeypatch):
    if streams == "auto":
        fn = plain = reduced_branches
    else:
        fn, plain = exchanges(0, new_streams("cuda", 3)), exchanges(0, [])
    compiled = js.compile(fn, backend=backend, streams=streams, fullgraph=True)

    def new_args():
        """New for each step, so that stale memory never holds the right answer."""
        return (torch.randn(64, 64, dtype=torch.float64, device="cuda").div(8).requires_grad_(),)

    results(compiled, new_args())
    _, ours = streams_used(lambda: results(compiled, new_args()))
    _, eagers = streams_used(lambda: results(plain, new_args()))
    switch, choose = torch.accelerator.set_stream, random.Random(0)

    def late(stream):
        switch(stream)
        torch.cuda._sleep(choose.choice([0, 0, 5_000_000]))

    monkeypatch.setattr(torch.accelerator, "set_stream", late)
    for args in (new_args() for _ in range(20)):
        assert_close(results(compiled, args), results(plain, args))
    assert ours > eagers
