"""watch(profile=True) finds the steps of a loop by itself, and changes nothing about it."""

import gc
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers

import jointscope as js
from jointscope.internals import profiling
from jointscope.record.profile import profiler
from programs.profiled import Stack, flops_by, train


def compiled():
    return torch.compile(Stack(), backend="aot_eager")


def passes(run):
    """How many forward passes the profile has."""
    return sum(span.flops > 0 and span.phase == "forward" for span in run.profile.spans) / 6


@pytest.mark.parametrize("accumulate", [1, 7])
def test_a_step_has_all_its_micro_batches_and_one_optimizer_step(accumulate):
    run, _ = train(Stack(), torch.randn(8, 32), steps=6, accumulate=accumulate)
    assert passes(run) == accumulate
    assert sum(span.op == "aten.addcdiv_" for span in run.profile.spans) == 12
    assert run.profile.timed_steps == 3


def test_a_step_with_two_optimizers_has_both():
    model, x = Stack(), torch.randn(8, 32)
    both = [torch.optim.AdamW(layer.parameters()) for layer in model.layers[:2]]
    with js.watch(profile=1) as run:
        for _ in range(4):
            for each in both:
                model(x).backward()
                each.step()
    assert passes(run) == 2
    assert sum(span.op == "aten.addcdiv_" for span in run.profile.spans) == 8


@pytest.mark.parametrize("backward", [True, False])
def test_a_loop_without_an_optimizer_has_steps_too(backward):
    model, x = compiled(), torch.randn(8, 32)
    with js.watch(profile=2) as run, torch.set_grad_enabled(backward):
        for _ in range(6):
            loss = model(x)
            if backward:
                loss.backward()
    assert passes(run) == 1
    assert ("backward" in run.profile.by("phase")) == backward
    assert run.profile.timed_steps == 2


@pytest.mark.parametrize("unusual", ["evaluates", "is skipped"])
def test_an_unusual_step_is_not_the_profile(unusual):
    model, x = compiled(), torch.randn(8, 32)
    optimizer = torch.optim.SGD(model.parameters())
    with js.watch(profile=1) as run:
        for step in range(7):
            model(x).backward()
            if (step, unusual) == (2, "evaluates"):
                model(x)
            if (step, unusual) != (2, "is skipped"):
                optimizer.step()
    assert passes(run) == 1


def test_a_closure_has_its_phases_and_a_subclass_steps_once():
    class Logged(torch.optim.SGD):
        def step(self, closure):
            return super().step(closure)

    model, x, lazy = Stack(), torch.randn(8, 32), nn.LazyLinear(1)
    optimizer = Logged(torch.optim.SGD(model.parameters()).param_groups)
    with js.watch(profile=1) as run:
        for _ in range(3):
            optimizer.step(lambda: model(x).backward())
    assert flops_by(run.profile, lambda span: span.phase).keys() == {"forward", "backward"}
    assert passes(run) == 1
    assert lazy.has_uninitialized_params()


def test_steps_that_compile_are_skipped():
    model = compiled()
    with js.watch(profile=1) as run:
        for rows in (4, 8, 16, 16, 16):
            model(torch.randn(rows, 32)).backward()
    assert set(run.profile.by("region")) - {None} == {"0/1"}
    assert flops_by(run.profile, lambda span: span.phase)["forward"] == 6 * 2 * 16 * 32 * 64


def test_a_compiled_optimizer_is_the_optimizer_and_compiles_no_more_often():
    def regions(profile):
        torch.compiler.reset()
        model = nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, foreach=True)
        optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        return train(model, torch.randn(1, 4), optimizer=optimizer, profile=profile)[0]

    run = regions(True)
    assert {span.phase for span in run.profile.spans if span.region} == {"optimizer"}
    assert run.profile.at_peak["optimizer"] == run.profile.at_peak["parameter"] == 5 * 4
    plain = regions(False)
    assert len(run.regions) == len(plain.regions)
    assert [each.message for each in run.findings] == [each.message for each in plain.findings]


def test_the_losses_are_the_same_bit_for_bit(device):
    def losses(profile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(), Stack()).to(device)
        return train(
            torch.compile(model, backend="aot_eager"), torch.randn(8, 32).to(device), profile=profile
        )[1]

    assert torch.equal(torch.stack(losses(True)), torch.stack(losses(False)))


def test_nothing_is_left_running_or_patched_once_it_has_measured():
    model, x = Stack(), torch.randn(8, 32)
    optimizer, replay = torch.optim.SGD(model.parameters()), torch.cuda.CUDAGraph.replay
    with js.watch(profile=1) as run:
        for _ in range(3):
            model(x).backward()
            optimizer.step()
        assert run.profile.timed_steps == 1
        assert not profiling.is_running()
        assert torch.cuda.CUDAGraph.replay is replay
    assert not optimizers._global_optimizer_post_hooks


def test_a_loop_that_is_too_short_says_so():
    run, _ = train(Stack(), torch.randn(8, 32), steps=2)
    assert run.profile is None
    assert any("no warm step" in each for each in run.unchecked)
    assert not profiling.is_running()


def test_an_error_in_the_traced_step_stops_the_profiler():
    model = Stack()

    def loop():
        with js.watch(profile=True):
            for width in (32, 32, 33):
                model(torch.randn(8, width)).backward()

    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        loop()
    assert not profiling.is_running()


@pytest.mark.parametrize("how", ["watch", "capture"])
def test_the_users_profiler_goes_on_working(how, device):
    model, x = Stack().to(device), torch.randn(8, 32, device=device)
    with torch.profiler.profile() as theirs:
        run = train(model, x)[0] if how == "watch" else js.capture(model, (x,), backend="eager", profile=True)
        torch.ones(1).erfc()
    assert run.profile is None
    assert any("another profiler was running" in each for each in run.unchecked)
    assert {"aten::addmm", "aten::erfc"} <= {each.name for each in theirs.events()}


@pytest.mark.parametrize("wait", [0, 1])
def test_a_profiler_that_starts_inside_the_traced_step_gets_its_steps(wait, device):
    model, x = Stack().to(device), torch.randn(8, 32, device=device)
    optimizer = torch.optim.SGD(model.parameters())
    schedule = torch.profiler.schedule(wait=wait, warmup=2, active=1, repeat=1)
    with torch.profiler.profile(schedule=schedule) as theirs, js.watch(profile=1) as run:
        for _ in range(7):
            model(x).backward()
            optimizer.step()
            theirs.step()
    assert sum(each.name == "aten::addmm" for each in theirs.events()) == 6
    assert passes(run) == 1


@pytest.mark.parametrize("other", ["a nested run", "the user's"])
def test_steps_under_another_profiler_are_not_timed(other, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(profiler, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    model, x = Stack(), torch.randn(8, 32)

    def steps(count):
        for _ in range(count):
            clock[0] += 9 if profiling.is_running() else 1
            model(x).backward()

    with js.watch(profile=2) as run:
        if other == "a nested run":
            with js.watch(profile=2) as inner:
                steps(9)
            assert inner.profile.seconds == 1
        else:
            steps(3)  # the last is traced
            with torch.profiler.profile():
                steps(3)
            steps(3)
    assert (run.profile.seconds, run.profile.timed_steps) == (1, 2)


def test_capture_restores_the_state_after_its_timed_steps():
    model, x = Stack(), torch.randn(8, 32)
    optimizer = torch.optim.AdamW(model.parameters())
    before = [each.clone() for each in model.parameters()]

    def step(x):
        model(x).backward()
        torch.compiler.disable(optimizer.step)()

    run = js.capture(step, (x,), backend="eager", profile=2)
    assert run.profile.timed_steps == 2
    assert set(run.profile.by("phase")) >= {"forward", "backward", "optimizer"}
    assert all(map(torch.equal, model.parameters(), before))
    assert not optimizer.state


@pytest.mark.parametrize("profile", [-1, "yes", 1.5])
def test_a_bad_number_of_steps_is_refused(profile):
    with (
        pytest.raises(ValueError, match="profile must be True, False or how many"),
        js.watch(profile=profile),
    ):
        pass


def test_a_step_that_makes_and_frees_code_is_profiled():
    model = Stack()

    def with_eval(x):
        for at in range(300):
            eval(compile(f"(lambda: {at})()", f"{'é' * 20}{at}", "eval"))
        gc.collect()
        return model(x)

    run, _ = train(with_eval, torch.randn(8, 32), steps=4, optimizer=torch.optim.SGD(model.parameters()))
    assert run.profile.spans
