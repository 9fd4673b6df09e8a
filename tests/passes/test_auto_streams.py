import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import jointscope as js
from jointscope.passes.streams import branches
from pictures import texts
from programs.small import Net
from programs.streams import Towers


def lanes_of_products(build, *shape):
    with torch.device("meta"):
        graph = make_fx(build(), tracing_mode="real")(torch.empty(shape)).graph
    lanes = branches.lanes(graph)
    return [lanes[node] for node in graph.nodes if "mm" in node.name]


def test_each_tower_gets_a_lane():
    assert lanes_of_products(lambda: Towers(4, 3), 128, 512) == [0] * 3 + [1] * 3 + [2] * 3 + [3] * 3


def test_more_towers_than_lanes_share_them_evenly():
    lanes = lanes_of_products(lambda: Towers(16, 3), 128, 512)
    assert [lanes.count(lane) for lane in range(8)] == [6] * 8


def test_later_branches_reuse_the_lanes_of_earlier_ones():
    def build():
        return nn.Sequential(nn.Linear(512, 512), Towers(2, 3), nn.Linear(512, 512), Towers(2, 3))

    assert lanes_of_products(build, 128, 512) == [0, 0, 0, 0, 1, 1, 1] * 2


@pytest.mark.parametrize(
    ("build", "shape"),
    [(lambda: Towers(4, 3), (16384, 512)), (lambda: Towers(3, 1), (128, 512)), (Net, (4, 8))],
    ids=["fills the device", "too short", "no branches"],
)
def test_what_would_not_pay_stays_on_the_callers_stream(build, shape):
    assert set(lanes_of_products(build, *shape)) == {0}


@pytest.mark.parametrize(("rows", "share"), [(128, 0.25), (1024, 1.0)])
def test_a_lanes_products_take_their_share_or_what_they_can_fill(rows, share):
    graph = make_fx(torch.mm)(*(torch.empty(each, 512, device="meta") for each in (rows, 512))).graph
    assert branches.share_of_device(graph, 4) == share


def test_the_cpu_has_nothing_to_spread_over():
    run = js.capture(js.compile(Towers(2, 3, 8), backend="aot_eager", streams="auto"), (torch.ones(2, 8),))
    assert run.regions[0].schedule is None
    with pytest.raises(ValueError, match="no lanes"):
        run.streams.show()


@pytest.mark.gpu
@pytest.mark.parametrize("training", [True, False])
def test_towers_overlap_on_the_gpu(backend, training):
    model, x = Towers(4, 3).cuda(), torch.randn(128, 512, device="cuda")
    with torch.set_grad_enabled(training):
        run = js.capture(js.compile(model, backend=backend, streams="auto"), (x,))
    assert not run.findings
    assert {kernel.stream for kernel in run.streams.kernels} == {
        "the caller's stream",
        "auto 1",
        "auto 2",
        "auto 3",
    }
    assert run.streams.overlap >= 1
    assert torch._C._get_sm_carveout_experimental() is None
    drawn = texts(run.streams.show())
    assert [drawn.count(f"auto {lane}") for lane in (1, 2, 3)] == [2] * 3  # as planned, and as measured
    assert any(text.startswith(f"the step's {len(run.streams.kernels)} kernels") for text in drawn)


@pytest.mark.gpu
def test_a_model_without_branches_gets_inductors_own_code():
    model, x = Net().cuda(), torch.randn(4, 8, device="cuda")
    ours, plain = (js.capture(fn, (x,)).regions[0] for fn in (js.compile(model, streams="auto"), model))
    assert [node.kernels for node in ours.joint.nodes] == [node.kernels for node in plain.joint.nodes]
