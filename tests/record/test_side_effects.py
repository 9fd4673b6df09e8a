"""After capture or check, training and torch's compiler go on as if nobody had looked."""

import inspect
import threading

import pytest
import torch
from torch import nn
from torch._dynamo import pgo

import jointscope as js
from programs import triton_kernels
from programs.plans import arguments, residual
from programs.small import leaf

OPTIMIZERS = [
    each
    for each in vars(torch.optim).values()
    if inspect.isclass(each) and issubclass(each, torch.optim.Optimizer) and each is not torch.optim.Optimizer
]


def train(kind, tools):
    torch.manual_seed(0)
    model = nn.Embedding(6, 4, sparse=kind is torch.optim.SparseAdam)
    options = {torch.optim.SGD: {"momentum": 0.9}, torch.optim.LBFGS: {"max_iter": 2}}.get(kind, {})
    optimizer = kind(model.parameters(), lr=0.1, **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)

    def closure():
        optimizer.zero_grad()
        loss = (model(torch.arange(5)) + torch.rand(5, 4)).sin().exp().mean()
        loss.backward()
        return loss

    def step():
        loss = optimizer.step(closure)
        schedule.step()
        return loss.detach()

    losses = []
    for number in range(4):
        if number in tools:
            tools[number](step, backend="eager")
        losses.append(step())
    return losses, model.weight


@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_training_with_each_optimizer_goes_on_bit_for_bit(kind):
    """Once before the optimizer has any state, and once after. A check begins with a capture."""
    torch.testing.assert_close(train(kind, {0: js.capture, 2: js.check}), train(kind, {}), rtol=0, atol=0)


def test_captures_on_two_threads_take_turns():
    first_is_inside, second_is_inside, first_is_done = (threading.Event() for _ in range(3))
    runs, x = [], leaf(4)

    def first_loss(output):
        first_is_inside.set()
        second_is_inside.wait(2)  # in vain, unless they overlap
        return (output * torch.rand(4)).sum()

    def second_loss(output):
        second_is_inside.set()
        first_is_done.wait()
        return output.sum()

    def second():
        first_is_inside.wait()
        runs.append(js.capture(torch.cos, (x,), backend="aot_eager", loss=second_loss))

    def state():
        return (
            torch._functorch.config.enable_autograd_cache,
            id(pgo._CODE_STATE),
            torch.get_rng_state().tolist(),
        )

    torch.compile(lambda x: x + 1, backend="eager")(x)
    before = state()
    (thread := threading.Thread(target=second)).start()
    runs.append(js.capture(torch.sin, (x,), backend="aot_eager", loss=first_loss))
    first_is_done.set()
    thread.join()
    assert state() == before
    assert [len(run.regions) for run in runs] == [1, 1]


@pytest.mark.parametrize("captures", [66, pytest.param(300, marks=pytest.mark.full)])
def test_any_number_of_captures_leaves_the_users_code_compiled_and_compilable(captures):
    compiles = []

    def backend(module, inputs):
        compiles.append(module)
        return module.forward

    def fn(x):
        return x.sin()

    compiled = torch.compile(fn, backend=backend)
    compiled(torch.ones(4))
    with torch._dynamo.config.patch(accumulated_recompile_limit=256):
        assert all(js.capture(fn, (torch.ones(4),), backend="eager").regions for _ in range(captures))
        compiled(torch.ones(4))
        assert len(compiles) == 1
        compiled(torch.ones(4).double())
        assert len(compiles) == 2


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_launch_on_the_cpu_leaves_no_choice_in_the_autotune_cache(on_disk, monkeypatch):
    tuner = triton_kernels.slope_kernel
    monkeypatch.setattr(tuner, "cache", {})
    monkeypatch.setattr(tuner, "cache_results", on_disk)
    run = js.capture(lambda x: triton_kernels.Cube.apply(x), (leaf(64),), backend="aot_eager")
    assert not run.findings
    assert (tuner.cache, tuner.cache_results) == ({}, on_disk)


@pytest.mark.gpu
def test_the_users_peak_counter_is_not_reset(tmp_path, monkeypatch):
    monkeypatch.setattr("jointscope.measure.benchmarks.cache_folder", lambda: tmp_path)
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    highest = torch.cuda.max_memory_allocated()
    run = js.capture(js.compile(residual, backend="aot_eager", peak="1GiB"), arguments("cuda", layers=1))
    assert torch.cuda.max_memory_allocated() == highest > run.peak_bytes > 0


@pytest.mark.gpu
def test_under_the_users_profiler_the_run_says_that_the_counter_was_reset():
    with torch.profiler.profile():
        run = js.capture(torch.sin, (leaf(1024, device="cuda"),), backend="aot_eager")
    assert run.peak_bytes >= 4096
    assert any("max_memory_allocated, which was reset" in line for line in run.unchecked)
