import copy

import pytest
import torch
import torchvision
import transformers
from functorch.compile import aot_module, make_boxed_func, nop
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import jointscope as js
from jointscope.internals import blas
from jointscope.passes.streams import branches, weight_gradients
from jointscope.runtime.compile import trial
from pictures import texts
from programs.small import Net
from programs.streams import Towers, streams_used


def lanes_of_products(build, *shape):
    with torch.device("meta"):
        graph = make_fx(build(), tracing_mode="real")(torch.empty(shape)).graph
    lanes = branches.lanes(graph)
    return [lanes[node] for node in graph.nodes if "mm" in node.name]


def test_each_tower_gets_a_lane():
    assert lanes_of_products(lambda: Towers(4, 3), 128, 512) == [0] * 3 + [1] * 3 + [2] * 3 + [3] * 3


def test_towers_that_only_feed_a_mutation_get_their_lanes():
    def build():
        model, cache = Towers(2, 3), torch.empty(128, 512)

        def fill(x):
            cache.copy_(model(x))

        return fill

    with torch.no_grad():
        assert lanes_of_products(build, 128, 512) == [0] * 3 + [1] * 3


def test_more_towers_than_lanes_share_them_evenly():
    lanes = lanes_of_products(lambda: Towers(16, 3), 128, 512)
    assert [lanes.count(lane) for lane in range(8)] == [6] * 8


def test_later_branches_reuse_the_lanes_of_earlier_ones():
    def build():
        return nn.Sequential(nn.Linear(512, 512), Towers(2, 3), nn.Linear(512, 512), Towers(2, 3))

    assert lanes_of_products(build, 128, 512) == [0, 0, 0, 0, 1, 1, 1] * 2


@pytest.mark.parametrize(
    ("build", "shape"),
    [(lambda: Towers(4, 3), (16384, 512)), (lambda: Towers(3, 1, 64), (128, 64)), (Net, (4, 8))],
    ids=["fills the device", "too short", "no branches"],
)
def test_what_would_not_pay_stays_on_the_callers_stream(build, shape):
    assert set(lanes_of_products(build, *shape)) == {0}


def test_each_branch_of_a_googlenet_block_gets_a_lane_with_its_pooling():
    with torch.device("meta"):
        block = torchvision.models.GoogLeNet(aux_logits=False, init_weights=False).inception3a
        stem = nn.Conv2d(3, 192, 1)
        graph = make_fx(lambda x: block(stem(x)))(torch.empty(1, 3, 28, 28)).graph
    lanes = branches.lanes(graph)
    found = [lanes[node] for node in graph.nodes if node.name.startswith(("convolution", "max_pool", "cat"))]
    assert found == [0, 0, 1, 1, 2, 2, 3, 3, 0]


def test_a_counter_gets_a_lane_of_its_own():
    with torch.device("meta"):
        model = Towers(2, 3)

        def step(x, calls):
            result = model(x)
            calls.copy_(calls + 1)
            return result

        graph = make_fx(step)(torch.empty(128, 512), torch.zeros(())).graph
    (write,) = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    assert branches.lanes(graph)[write.args[1]] == 2


@pytest.mark.parametrize(("rows", "share"), [(128, 0.25), (1024, 1.0)])
def test_a_lanes_products_take_their_share_or_what_they_can_fill(rows, share):
    graph = make_fx(torch.mm)(*(torch.empty(each, 512, device="meta") for each in (rows, 512))).graph
    assert branches.share_of_device(graph, 4) == share


def backward_of(model, x):
    """Its inputs are the parameters, the activations and the tangent."""
    found = []

    def keep(graph, examples):
        found.append(graph)
        return make_boxed_func(graph)

    aot_module(model, nop, keep)(x).sum().backward()
    return found[0]


def lanes_of_gradients(width, rows):
    with torch.device("meta"):
        graph = backward_of(Towers(1, 4, width), torch.empty(rows, width)).graph
    lanes = weight_gradients.lanes(graph, dict.fromkeys(graph.nodes, 0))
    products = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    return [
        [lanes.get(node, 0) for node in products if (node.meta["val"].shape[0] == rows) == is_of_input]
        for is_of_input in (True, False)
    ]


def test_a_chains_weights_get_their_gradients_on_two_other_lanes_and_the_last_on_its_own():
    assert lanes_of_gradients(512, 128) == [[0, 0, 0], [1, 2, 1, 0]]


def test_a_bias_gets_its_gradient_on_its_weights_lane():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
        graph = backward_of(model, torch.empty(2, 64, 512)).graph
    lanes = weight_gradients.lanes(graph, dict.fromkeys(graph.nodes, 0))
    assert [lanes.get(node, 0) for node in graph.output_node().args[0][:8]] == [0, 0, 1, 1, 2, 2, 1, 1]


def test_gradients_that_fill_the_device_stay():
    assert lanes_of_gradients(4096, 8192) == [[0] * 3, [0] * 4]


def test_a_split_convolution_gives_the_same_gradients():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 6, 3, groups=2), nn.Conv2d(6, 2, 1, bias=False)
    )
    module = backward_of(model, torch.randn(2, 3, 8, 8))
    inputs = [torch.randn(each.meta["val"].shape) for each in module.graph.find_nodes(op="placeholder")]
    expected = module(*inputs)
    weight_gradients.split_convolutions(module.graph)
    module.graph.lint()
    module.recompile()
    masks = [node.args[-1][:2] for node in module.graph.nodes if "convolution_backward" in node.name]
    assert sorted(masks) == [[False, True]] * 3 + [[True, False]] * 2
    torch.testing.assert_close(module(*inputs), expected)


def test_the_cpu_has_nothing_to_spread_over():
    run = js.capture(js.compile(Towers(2, 3, 8), backend="aot_eager", streams="auto"), (torch.ones(2, 8),))
    assert run.regions[0].schedule is None
    with pytest.raises(ValueError, match="no lanes"):
        run.streams.show()


@pytest.mark.gpu
@pytest.mark.parametrize("training", [True, False])
def test_towers_overlap_on_the_gpu(backend, training, streams_win):
    model, x = Towers(4, 3).cuda(), torch.randn(128, 512, device="cuda")
    with torch.set_grad_enabled(training):
        run = js.capture(js.compile(model, backend=backend, streams="auto"), (x,))
    assert not run.findings
    lanes = range(1, 8 if training else 4)  # each tower's weights get their gradients on another
    assert {each.stream for each in run.streams.kernels} == {
        "the caller's stream",
        *(f"auto {each}" for each in lanes),
    }
    assert run.streams.overlap >= 1
    assert torch._C._get_sm_carveout_experimental() is None
    drawn = texts(run.streams.show())
    assert [drawn.count(f"auto {lane}") for lane in (1, 2, 3)] == [2] * 3  # as planned, and as measured
    assert any(text.startswith(f"the step's {len(run.streams.kernels)} kernels") for text in drawn)


@pytest.mark.gpu
def test_a_model_with_nothing_to_overlap_gets_inductors_own_code():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).cuda(), torch.randn(4, 8, device="cuda")
    ours, plain = (js.capture(fn, (x,)).regions[0] for fn in (js.compile(model, streams="auto"), model))
    assert [node.kernels for node in ours.joint.nodes] == [node.kernels for node in plain.joint.nodes]


class Inception(nn.Module):
    """Branches with batch statistics, which a trial must leave alone."""

    def __init__(self):
        super().__init__()

        def unit(inputs, size):
            return nn.Sequential(
                nn.Conv2d(inputs, 64, size, padding=size // 2, bias=False), nn.BatchNorm2d(64), nn.Tanh()
            )

        self.stem = unit(8, 3)
        self.branches = nn.ModuleList(nn.Sequential(unit(64, 1), unit(64, size)) for size in (1, 3, 5))

    def forward(self, x):
        x = self.stem(x)
        return torch.cat([each(x) for each in self.branches], 1).square().mean()


def trained(model, forward, memory_format, steps=4):
    model.to(memory_format=memory_format)
    torch.manual_seed(1)
    losses = []
    for _ in range(steps):
        model.zero_grad()
        losses.append(
            forward(torch.randn(4, 8, 16, 16, device="cuda").to(memory_format=memory_format)).item()
        )
    return losses, model.state_dict(), [each.grad for each in model.parameters()]


def with_backward(forward):
    def step(x):
        (loss := forward(x)).backward()
        return loss

    return step


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["from Python", "js.graphed", "reduce-overhead", "channels first"])
def test_branches_and_weight_gradients_train_as_eager_does(how, streams_win):
    layout = torch.contiguous_format if how == "channels first" else torch.channels_last
    plain = Inception().cuda()
    model = copy.deepcopy(plain)
    step = with_backward(js.compile(model, streams="auto", mode=how if how == "reduce-overhead" else None))
    with js.watch() as run:
        found = trained(model, js.graphed(step) if how == "js.graphed" else step, layout)
    torch.testing.assert_close(found, trained(plain, with_backward(plain), layout), atol=2e-3, rtol=1e-2)
    assert not run.findings
    assert [each.phase for each in run.streams.choices] == ["forward"] * 2 + ["backward"] * 2
    assert all("streams" in each.way for each in run.streams.choices)
    if how in ("js.graphed", "reduce-overhead"):
        assert run.cudagraphs.events[-1].kind == "replay"


@pytest.mark.gpu
def test_streams_add_no_kernel_but_the_join_and_a_constant_for_each(streams_win):
    model = Inception().cuda().to(torch.bfloat16, memory_format=torch.channels_last)
    x = torch.randn(4, 8, 16, 16, device="cuda").to(torch.bfloat16, memory_format=torch.channels_last)
    ours, plain = (js.capture(fn, (x,), profile=1) for fn in (js.compile(model, streams="auto"), model))
    assert len({span.stream for span in ours.profile.spans}) >= 4
    assert len(ours.profile.spans) <= len(plain.profile.spans) + 2 * len(model.branches)


@pytest.mark.gpu
def test_from_python_it_stays_on_one_stream_if_that_is_faster(monkeypatch):
    times = iter([trial.Times(3e-3, 5e-3), trial.Times(2e-3, 9e-3), trial.Times(1e-3, 9e-3)])
    monkeypatch.setattr(trial, "measure", lambda *_: next(times))
    model, x = Towers(4, 3).cuda().requires_grad_(False), torch.randn(128, 512, device="cuda")
    compiled = js.compile(model, streams="auto")
    with js.watch() as run:
        compiled(x)
    assert streams_used(lambda: compiled(x))[1] == 1
    assert [(each.is_replayed, each.way) for each in run.streams.choices] == [
        (True, "on 4 streams that share the SMs"),
        (False, "on one stream"),
    ]
    assert "from Python: 5.000 ms on one stream; 9.000 ms on 4 streams" in repr(run.streams)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_the_trial_draws_none_of_the_callers_random_numbers(mode):
    model, x = Towers(4, 3).cuda(), torch.randn(128, 512, device="cuda")
    compiled = js.compile(lambda x: model(nn.functional.dropout(x)), streams="auto", mode=mode)
    sums = []
    with js.watch() as run:
        for _ in range(4):
            torch.manual_seed(0)
            model.zero_grad()
            (total := compiled(x).sum()).backward()
            sums.append(total.item())
    assert len(run.streams.choices) == 4
    assert not run.findings
    assert sums == pytest.approx([sums[0]] * 4, rel=1e-3)


@pytest.mark.gpu
def test_a_graph_that_waits_for_the_gpu_is_timed_without_a_capture():
    model, x = Towers(4, 3).cuda(), torch.randn(128, 512, device="cuda")
    found = js.compile(lambda x: model(x).cpu(), backend="aot_eager", streams="auto")(x)
    torch.testing.assert_close(found, model(x).cpu(), atol=1e-3, rtol=1e-3)
    assert torch.randn(2, device="cuda").isfinite().all()


def public_model(name):
    """The model, what makes an input, and the loss."""
    if name == "GoogLeNet":
        model = torchvision.models.googlenet(aux_logits=False, init_weights=False, dropout=0.0)
        return model, lambda: torch.randn(2, 3, 224, 224), lambda output: output.square().mean()
    config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    model = transformers.GPT2Model._from_config(config, attn_implementation="eager")
    return model, lambda: torch.randperm(50_000)[None, :64], lambda output: output[0].sin().mean()


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("name", ["GoogLeNet", "GPT-2"])
def test_a_thousand_steps_with_each_stream_delayed_in_turn(name, streams_win, monkeypatch):
    """With aot_eager both have the same kernels, so only a race can make them differ."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(blas, "with_sm_limit", lambda share, device, call: call)
    with torch.device("cuda"):
        plain, new_input, loss = public_model(name)
        x = new_input()
    model = copy.deepcopy(plain)

    def stepper(which, forward):
        def step():
            gradients = torch.autograd.grad(loss(forward(x)), list(which.parameters()))
            return torch.cat([each.flatten().float() for each in (*gradients, *which.buffers())])

        return step

    ours = stepper(model, js.compile(model, backend="aot_eager", streams="auto"))
    one = stepper(plain, torch.compile(plain, backend="aot_eager"))
    with js.watch() as run, torch.cuda.stream(warm_up := torch.cuda.Stream()):
        warm_up.wait_stream(torch.cuda.default_stream())
        ours(), one()
    torch.cuda.synchronize()
    assert "stream-race" not in {each.code for each in run.findings}
    count = len({each.stream for each in run.regions[0].schedule.compiled if each.action == "run"})
    assert count >= 3
    with torch.cuda.graph(on_one := torch.cuda.CUDAGraph(), stream=warm_up):
        expected = one()
    switch, worst = torch.accelerator.set_stream, torch.zeros((), device="cuda")
    graphs = []
    for lane in range(count):
        seen = {}

        def late(stream, lane=lane, seen=seen):
            switch(stream)
            if seen.setdefault(stream, len(seen)) == lane:
                torch.cuda._sleep(200_000)

        monkeypatch.setattr(torch.accelerator, "set_stream", late)
        graphs.append(graph := torch.cuda.CUDAGraph())  # freeing one frees cuBLAS's workspaces
        with torch.cuda.graph(graph, stream=warm_up):
            found = ours()
        for _ in range(-(-1000 // count)):
            with torch.device("cuda"):
                x.copy_(new_input())
            graph.replay(), on_one.replay()
            worst = worst.maximum((found - expected).abs().max())
    assert worst.item() == 0
