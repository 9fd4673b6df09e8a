"""Each kernel of a profiled step gets its phase, module and line. FLOPs test that exactly."""

import gc

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import jointscope as js
from programs.profiled import Stack, flops_by, train

ROWS, WIDTH = 64, 32
MATMUL = 2 * ROWS * WIDTH * 2 * WIDTH
LINEARS = [f"layers.{at}.{name}" for at in range(3) for name in ("up", "down")]


def rows(device="cpu", count=ROWS, width=WIDTH):
    return torch.randn(count, width, device=device, requires_grad=True)


def whole(model, **options):
    return torch.compile(model, **options)


def by_block(model, **options):
    for layer in model.layers:
        layer.compile(**options)
    return model


def by_function(model, **options):
    model.call = torch.compile(model.call, **options)
    return model


def with_breaks(model, **options):
    model.layers[1].register_forward_hook(torch.compiler.disable(lambda *args: None))
    return torch.compile(model, **options)


def assert_each_linear_has_its_matmuls(profile, recomputed=()):
    expected = {(name, "forward", False): MATMUL for name in LINEARS}
    expected |= {(name, "backward", False): 2 * MATMUL for name in LINEARS}
    expected |= {(name, "backward", True): MATMUL for name in recomputed}
    found = flops_by(profile, lambda span: (span.module, span.phase, span.recomputed))
    assert found == pytest.approx(expected, rel=1e-3)
    for span in (each for each in profile.spans if each.flops):
        assert f"self.{span.module.rpartition('.')[2]}(" in span.source.text


@pytest.mark.parametrize(
    ("compile", "backend"),
    [
        (whole, "eager"),
        (whole, "aot_eager"),
        (by_block, "aot_eager"),
        (by_block, "inductor"),
        (by_function, "aot_eager"),
        (with_breaks, "aot_eager"),
        (lambda model, backend: model, None),
        pytest.param(whole, "inductor", marks=pytest.mark.full),
    ],
)
def test_each_matmul_goes_to_its_own_layer_and_line(compile, backend, device):
    run, _ = train(compile(Stack().to(device), backend=backend), rows(device), steps=4)
    assert_each_linear_has_its_matmuls(run.profile)
    assert not [each for each in run.unchecked if "profil" in each]
    for span in run.profile.spans:
        assert span.source
        assert span.module or span.phase in ("optimizer", "other")
        if span.nodes:
            region = run.regions[span.graph.index]
            assert region.compile_id == span.region
            assert set(span.nodes) <= {node.name for node in getattr(region, span.graph.stage).nodes}
    squares = {span.module for span in run.profile.spans if span.source.text == "squared = hidden * hidden"}
    assert squares >= {f"layers.{at}" for at in range(3)} or backend == "inductor"


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [whole, by_block, with_breaks])
def test_each_matmul_of_a_replayed_tree_goes_to_its_own_layer(compile):
    model = compile(Stack().cuda(), mode="reduce-overhead")

    def step(x):
        torch.compiler.cudagraph_mark_step_begin()
        return model(x.clone())

    x = rows("cuda")
    run, _ = train(step, x, steps=7, optimizer=torch.optim.AdamW([x, *model.parameters()]))
    assert_each_linear_has_its_matmuls(run.profile)
    assert run.profile.pool_bytes > 0
    assert not [each for each in run.unchecked if "replay" in each]


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [whole, by_block, lambda model: model])
def test_each_matmul_of_a_graphed_step_goes_to_its_own_layer(compile):
    model, x = compile(Stack().cuda()), rows("cuda").detach()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)

    @js.graphed
    def step(x):
        model(x.clone().requires_grad_()).backward()
        optimizer.step()
        optimizer.zero_grad()

    with js.watch(profile=True) as run:
        for _ in range(9):
            step(x)
    assert_each_linear_has_its_matmuls(run.profile)
    assert run.profile.by("phase")["optimizer"] > 0
    assert run.profile.timed_steps == 3


@pytest.mark.gpu
def test_a_graphed_step_that_was_recorded_earlier_has_steps():
    step, x = js.graphed(lambda x: x.sin().cos()), rows("cuda").detach()
    for _ in range(3):
        step(x)
    with js.watch(profile=1) as run:
        for _ in range(6):
            step(x)
    assert sum("sin_kernel" in span.name for span in run.profile.spans) == 1


@pytest.mark.gpu
def test_a_graph_that_was_captured_earlier_is_timed_and_said_to_be_opaque():
    model, x = torch.compile(Stack().cuda(), mode="reduce-overhead"), rows("cuda").detach()
    train(model, x, profile=False)
    run, _ = train(model, x)
    assert len([span for span in run.profile.spans if span.phase == "backward"]) > 10
    assert any("captured before profiling began" in each for each in run.unchecked)


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {"backend": "aot_eager"}),
        pytest.param("cpu", {}, marks=pytest.mark.full),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"mode": "reduce-overhead"}, marks=pytest.mark.gpu),
    ],
)
def test_the_layer_with_more_work_comes_first(device, options):
    width, count = (128, 64) if device == "cpu" else (1024, 1024)
    model = torch.compile(Stack(width, heavy=1, factor=32).to(device), **options)
    run, _ = train(model, rows(device, count, width).detach(), steps=5)
    assert next(name for name in run.profile.by("module") if name).startswith("layers.1")
    assert sum(run.profile.by("module").values()) == pytest.approx(
        sum(each.seconds for each in run.profile.spans)
    )


@pytest.mark.parametrize("how", ["compiled", "eager", "reentrant", "around compiled blocks"])
def test_recomputation_is_told_from_backward(how, device):
    def call(layer, x):
        return checkpoint(layer, x, use_reentrant=how == "reentrant")

    model = Stack(call=call).to(device)
    compile = {"compiled": whole, "around compiled blocks": by_block}.get(how, lambda model, backend: model)
    run, _ = train(compile(model, backend="aot_eager"), rows(device), steps=3)
    # Eager stops once it has what backward reads, and that is not a block's result.
    recomputed = LINEARS[::2] if how == "eager" else LINEARS
    if how == "compiled":
        recomputed = [
            node.module for node in run.regions[0].backward.nodes if node.op.startswith("aten.addmm")
        ]
    assert_each_linear_has_its_matmuls(run.profile, recomputed)


def test_blocks_without_a_parent_are_numbered():
    layers = list(by_block(Stack(), backend="aot_eager").layers)
    gc.collect()
    optimizer = torch.optim.SGD([each for layer in layers for each in layer.parameters()])
    run, _ = train(lambda x: layers[2](layers[1](layers[0](x))).sum(), rows(), 3, optimizer=optimizer)
    names = [f"Block[{at}].{name}" for at in range(3) for name in ("up", "down")]
    assert flops_by(run.profile, lambda span: span.module) == dict.fromkeys(names, 3 * MATMUL)


def test_flops_of_convolutions_equal_torchs_count(device):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.Conv2d(8, 8, (3, 5), dilation=2),
        nn.ConvTranspose2d(8, 4, 2, stride=2),
    ).to(device)
    x = torch.randn(2, 3, 32, 32, device=device)
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    run = js.capture(model, (x,), backend="aot_eager", profile=1)
    assert sum(span.flops for span in run.profile.spans) == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_attention_has_its_flops_and_other_ops_their_bytes(device):
    def attend(q):
        return functional.scaled_dot_product_attention(q, q, q).sin()

    q = torch.randn(2, 4, 32, 16, device=device, dtype=torch.bfloat16, requires_grad=True)
    profile = js.capture(attend, (q,), backend="aot_eager", profile=1).profile
    forward = 2 * 2 * (2 * 4 * 32 * 32 * 16)
    expected = {"forward": forward, "backward": 2.5 * forward}
    assert flops_by(profile, lambda span: span.phase) == pytest.approx(expected, rel=1e-3)
    assert [span.nbytes for span in profile.spans if span.op == "aten.sin"] == [2 * q.nbytes]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_the_spans_are_the_kernels_that_torchs_profiler_sees(mode):
    model, x = torch.compile(Stack().cuda(), mode=mode), rows("cuda").detach()
    optimizer = torch.optim.AdamW(model.parameters())
    run, _ = train(model, x, optimizer=optimizer)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as theirs:
        train(model, x, steps=1, optimizer=optimizer, profile=False)
        torch.cuda.synchronize()
    kernels = [
        each.name
        for each in theirs.events()
        if each.device_type.name == "CUDA" and not each.is_user_annotation
    ]
    assert len(run.profile.spans) == len(kernels)
    assert {span.name for span in run.profile.spans if "triton" in span.name} == {
        each for each in kernels if "triton" in each
    }
    assert all(span.nbytes for span in run.profile.spans if "triton" in span.name)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [torch.compile, lambda fn: fn])
def test_a_users_triton_kernel_has_its_line(compile):
    from programs.triton_kernels import Cube

    x = rows("cuda")
    run, _ = train(compile(lambda x: Cube.apply(x).sum()), x, optimizer=torch.optim.SGD([x]))
    launches = [span for span in run.profile.spans if span.name.startswith(("cube_kernel", "slope_kernel"))]
    assert [span.phase for span in launches] == ["forward", "backward"]
    assert all("_kernel[" in span.source.text or "Cube.apply" in span.source.text for span in launches)


def test_compile_time_is_given_by_region_and_only_in_the_run_that_compiled():
    model = with_breaks(Stack(), backend="aot_eager")
    first, second = (train(model, rows(), steps=3)[0] for _ in range(2))
    assert all(first.profile.compile_seconds_by_region[region.compile_id] > 0 for region in first.regions)
    assert second.profile.compile_seconds == 0
    assert_each_linear_has_its_matmuls(second.profile)


def test_a_kernel_that_reads_a_constant_of_the_graph_is_recorded():
    def shifted(x):
        return (x * torch.tensor([float(each) for each in range(64)])).sin()

    run = js.capture(shifted, (torch.randn(4, 64, requires_grad=True),), backend="inductor")
    assert "_tensor_constant0" in run.regions[0].forward_code
    assert not run.unchecked
