import dataclasses
import functools
import types
from collections import namedtuple

import pytest
import torch
from torch import nn

import jointscope as js
from programs.small import Block, Net, codes, leaf, ops


def test_every_stage_is_there(backend, device):
    run = js.capture(Net().to(device), (torch.randn(4, 8, device=device),), backend=backend)
    (region,) = run.regions
    assert (region.name, region.backend, region.calls) == ("Net", backend, 1)
    assert [node.op for node in ops(region.dynamo)].count("linear") == 4
    assert {node.phase for node in ops(region.joint)} == {"forward", "backward"}
    assert "tanh" in region.forward.code
    assert "mm" in region.backward.code
    if backend == "inductor":
        assert "_forward" in region.forward_code
        assert "_backward" in region.backward_code
        assert region.code == f"{region.forward_code}\n\n{region.backward_code}"
    else:
        assert region.code is None
    assert (run.findings, run.unchecked) == ((), ())
    assert run.device.startswith(device)
    assert run.torch_version == torch.__version__


def test_dynamic_sizes_are_symbols_and_stay_dynamic(backend):
    compiled = torch.compile(lambda x: x.sin().cos(), backend=backend, dynamic=True)
    with js.watch() as run:
        for rows in (5, 6, 7):
            compiled(leaf(rows, 3)).sum().backward()
    (region,) = run.regions
    sin = region.joint.node("sin")
    assert all(isinstance(size, str) for size in sin.shape)
    assert sin.nbytes == 5 * 3 * 4
    assert region.calls == 3


def test_autocast_shows_its_dtypes():
    with torch.autocast("cpu", torch.bfloat16):
        (region,) = js.capture(Block(), (leaf(4, 8),), backend="aot_eager").regions
    assert {node.dtype for node in ops(region.joint) if "mm" in node.op} == {"bfloat16"}


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_inference_has_forward_only_and_says_so(context, backend):
    model = Block().requires_grad_(context is not torch.enable_grad)
    with context():
        run = js.capture(model, (torch.randn(4, 8),), backend=backend)
    (region,) = run.regions
    assert (region.joint, region.backward, region.saved) == (None, None, ())
    assert {node.module for node in ops(region.forward)} == {"Block", "up", "down"}
    assert (region.code is not None) == (backend == "inductor")
    assert not run.findings
    assert "inference" in run.unchecked[0]


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    extras: dict


Pair = namedtuple("Pair", "left right")


def test_nested_inputs_and_outputs_reach_backward():
    reached = []

    def fn(batch, *, scale):
        return Batch(batch.x.sin(), {"pair": Pair(batch.extras["bias"][0].exp() * scale, 3), "none": None})

    batch = Batch(leaf(3), {"bias": [leaf(3)]})
    batch.x.register_hook(lambda gradient: reached.append(gradient.clone()))
    batch.extras["bias"][0].register_hook(lambda gradient: reached.append(gradient.clone()))
    (region,) = js.capture(fn, (batch,), {"scale": torch.tensor(2.0)}, backend="aot_eager").regions
    assert {node.label for node in region.joint.nodes if node.label} == {
        "batch.x",
        "batch.extras['bias'][0]",
        "scale",
    }
    expected = [batch.x.cos(), 2 * batch.extras["bias"][0].exp()]
    assert all(any(torch.allclose(want, got) for got in reached) for want in expected)


@pytest.mark.parametrize(
    ("loss", "expected"), [(None, 2.0), (lambda output: output["other"].sum(), 5.0)], ids=["named", "given"]
)
def test_which_loss_is_differentiated(loss, expected):
    x, seen = leaf(1), []
    x.register_hook(lambda gradient: seen.append(gradient.item()))
    js.capture(lambda x: {"loss": (2 * x).sum(), "other": 5 * x}, (x,), backend="aot_eager", loss=loss)
    assert seen == [expected]


def test_steps_run_that_often():
    (region,) = js.capture(Block(), (leaf(4, 8),), backend="aot_eager", steps=3).regions
    assert region.calls == 3


@pytest.mark.parametrize("how", ["module", "in place", "function"])
def test_a_compiled_fn_keeps_its_settings(how):
    model = Block()
    if how == "in place":
        model.compile(backend="aot_eager", dynamic=True)
    elif how == "module":
        model = torch.compile(model, backend="aot_eager", dynamic=True)
    else:
        model = torch.compile(model.forward, backend="aot_eager", dynamic=True)
    run = js.capture(model, (leaf(4, 8),), dynamic=False)
    (region,) = run.regions
    assert region.backend == "aot_eager"
    assert isinstance(region.joint.node("tanh").shape[0], str)
    assert "kept its settings" in run.unchecked[0]


@pytest.mark.parametrize("outer", [torch.nn.Sequential, lambda inner: lambda x: inner(x) * 2])
def test_a_capture_around_js_compile_says_that_its_settings_are_lost(outer):
    step, x = outer(js.compile(Block(), backend="aot_eager", peak="1GiB")), leaf(4, 8)
    run = js.capture(step, (x,), backend="aot_eager")
    assert not any(region.plan for region in run.regions)
    (gap,) = run.unchecked
    assert "Torch inlines Block" in gap
    plain = Block()
    plain.unused = step
    assert not js.capture(outer(plain), (x,), backend="aot_eager").unchecked
    with js.watch() as watched:
        step(x).sum().backward()
    assert watched.regions[0].plan
    assert not watched.unchecked


def test_a_backend_without_aot_autograd_says_what_is_missing():
    run = js.capture(Block(), (leaf(4, 8),), backend="eager")
    assert run.regions[0].joint is None
    assert "Dynamo graph only" in run.unchecked[0]


def test_a_whole_training_step_can_be_captured():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train(x):
        loss = model(x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    run = js.capture(train, (torch.randn(4, 8),), backend="aot_eager")
    assert run.regions[0].backward
    assert set(codes(run)) == {"graph-break"}
    assert [(found.source.text, found.severity) for found in run.findings] == [
        ("loss.backward()", "warning"),
        ("optimizer.step()", "info"),
        ("optimizer.zero_grad()", "info"),
    ]


def test_peak_is_that_of_the_step(device, backend):
    mebibyte = 2**20

    def fn(x):
        return (x.exp() @ x).sum()

    x = leaf(1024, 1024, device=device)
    torch.compile(fn, backend=backend)(x).backward()  # cuBLAS takes its workspaces once
    x.grad = None
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        torch.compile(fn, backend=backend)(x).backward()
    x.grad = None
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    assert peak >= 12 * mebibyte
    assert js.capture(fn, (x,), backend=backend).peak_bytes == pytest.approx(peak, rel=0.02)


def test_under_a_profiler_the_cpu_peak_is_declared_missing():
    with torch.profiler.profile():
        run = js.capture(nn.Tanh(), (leaf(3),), backend="eager")
    assert run.peak_bytes is None
    assert any("peak_bytes" in gap for gap in run.unchecked)


def test_jagged_tensors():
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=torch.jagged)
    model = Block()
    run = js.capture(lambda x: model(x).values(), (x,), backend="aot_eager")
    assert run.regions[0].activation_bytes >= 5 * 32 * 4


class Scaler:
    def __call__(self, x, by=2):
        return x * by


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (Scaler(), "Scaler.__call__"),
        (functools.partial(Scaler(), by=3), "Scaler.__call__"),
        (torch.sin, "sin"),
    ],
)
def test_any_callable_has_its_own_name(fn, name):
    (region,) = js.capture(fn, (leaf(3),), backend="eager").regions
    assert (region.name, region.source.file) == (name, __file__)


def test_tensors_on_a_plain_output_object_reach_backward():
    x, seen = leaf(1), []
    x.register_hook(lambda gradient: seen.append(gradient.item()))
    js.capture(lambda x: types.SimpleNamespace(logits=3 * x), (x,), backend="aot_eager")
    assert seen == [3]
