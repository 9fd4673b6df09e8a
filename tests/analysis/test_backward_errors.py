"""Backward calls that raise only when compiled. Eager says which errors are the user's own."""

from contextlib import nullcontext, suppress

import pytest
import torch
from torch import nn

import jointscope as js
from programs.small import Block, codes, finding, leaf


def compiled(fn):
    return torch.compile(fn, backend="aot_eager")


def watched(loop, *args):
    with js.watch() as run, suppress(RuntimeError):
        loop(*args)
    return run


def penalty(critic, x, stance="default"):
    with torch.compiler.set_stance(stance) if stance != "default" else nullcontext():
        score = critic(x).sum()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    return score + slope.square().sum()


@pytest.mark.parametrize("after_plain_step", [False, True])
def test_double_backward_is_blamed_on_create_graph(after_plain_step, device):
    critic, x = compiled(Block().to(device)), leaf(2, 8, device=device)

    def loop(stance):
        if after_plain_step:  # torch then complains of donated buffers instead
            critic(x).sum().backward()
        penalty(critic, x, stance).backward()

    (found,) = watched(loop, "default").findings
    assert (found.code, found.severity) == ("backward-error", "error")
    assert "create_graph=True" in found.source.text
    assert "force_eager" in found.fix
    with js.watch() as mended:
        loop("force_eager")
    assert "backward-error" not in codes(mended)


@pytest.mark.parametrize("record", [js.capture, pytest.param(js.check, marks=pytest.mark.full)])
def test_double_backward_under_capture_and_check(record):
    block = Block()
    run = record(lambda x: penalty(block, x), (leaf(2, 8),), backend="aot_eager")
    assert "create_graph=True" in finding(run, "backward-error").source.text
    assert "compile-error" not in codes(run)


def test_a_penalty_that_silently_has_no_gradient():
    def gradient(critic):
        penalty(critic, x := torch.ones(3, 3, requires_grad=True)).backward()
        return x.grad

    def critic(x):
        return (x @ torch.ones(3, 3)).sin()

    with js.watch() as run, suppress(RuntimeError):  # newer torches raise
        assert not torch.allclose(gradient(compiled(critic)), gradient(critic))
    assert "create_graph=True" in finding(run, "backward-error").source.text


class Tracking(nn.Module):
    def __init__(self, keeps=lambda x: x, feeds_back=False):
        super().__init__()
        self.layer, self.keeps, self.feeds_back = nn.Linear(4, 4), keeps, feeds_back
        self.total = torch.zeros(())

    def forward(self, x):
        loss = self.layer(x).tanh().sum()
        self.total = self.keeps(self.total + loss)
        return self.total if self.feeds_back else loss


def three_steps(model, device="cpu"):
    for _ in range(3):
        model(torch.ones(2, 4, device=device)).backward()


@pytest.mark.parametrize("feeds_back", [False, True])
def test_a_carried_graph_is_named_and_compared_with_eager(feeds_back):
    with pytest.raises(RuntimeError, match="second time") if feeds_back else nullcontext():
        three_steps(Tracking(feeds_back=feeds_back))
    run = watched(three_steps, compiled(Tracking(feeds_back=feeds_back)))
    assert sorted(codes(run)) == ["backward-error", "recompile"]
    for found in run.findings:
        assert (found.source.text[:12], ".detach()" in found.fix) == ("self.total =", True)
        assert "earlier step" in found.message
    message = finding(run, "backward-error").message
    assert "total` carries" in message
    assert ("raises as well" in message, "Eager does not" in message) == (feeds_back, not feeds_back)


def test_detaching_ends_both_findings():
    with js.watch() as run:
        three_steps(compiled(Tracking(lambda x: x.detach())))
    assert codes(run) == []


@pytest.mark.gpu
def test_a_carried_graph_on_autograds_worker_thread():
    model = Tracking().cuda()
    model.total = model.total.cuda()
    assert (
        "Eager does not" in finding(watched(three_steps, compiled(model), "cuda"), "backward-error").message
    )


@pytest.mark.full
def test_a_carried_graph_under_capture():
    model = Tracking()
    whole = js.capture(lambda x: model(x).backward(), (torch.ones(2, 4),), backend="aot_eager", steps=2)
    assert "Eager does not" in finding(whole, "backward-error").message
    # capture's own backward stops at an earlier step's graph, and so does not raise.
    forward = js.capture(model, (torch.ones(2, 4),), backend="aot_eager", steps=2)
    assert ".detach()" in finding(forward, "recompile").fix


def test_a_step_that_has_called_backward_itself_may_return_its_loss():
    def step(x):
        loss = x.sin().sum()
        loss.backward()
        return loss * loss

    assert "backward-error" not in codes(js.capture(step, (leaf(3),), backend="aot_eager"))


def apart(x, y):
    return x.sin(), y.cos()


def trunk(x, y):
    hidden = (x * y).tanh()
    return hidden.sin(), hidden.cos()


def one_by_one(fn):
    first, second = fn(leaf(3), leaf(3))
    first.sum().backward()
    second.sum().backward()


def twice(fn):
    loss = fn(leaf(3), leaf(3))[0].sum()
    loss.backward()
    loss.backward()


def test_branches_that_eager_frees_one_by_one():
    one_by_one(apart)
    assert (
        finding(watched(one_by_one, compiled(apart)), "backward-error").source.text
        == "second.sum().backward()"
    )
    with js.watch() as mended:
        sum(compiled(apart)(leaf(3), leaf(3))).sum().backward()
        one_by_one(lambda x, y: (compiled(lambda x: x.sin())(x), compiled(lambda y: y.cos())(y)))
    assert codes(mended) == []


def overwrite(fn, target=lambda x: x):
    loss = fn(x := leaf(3) * 1).sum()
    target(x).add_(1)
    loss.backward()


def shifted(x):
    return (x + 1).sin()


def test_a_write_to_what_only_the_compiled_graph_saves():
    overwrite(shifted)
    (found,) = watched(overwrite, compiled(shifted)).findings
    assert (found.code, "saves `x`" in found.message) == ("backward-error", True)
    with js.watch() as mended:
        overwrite(compiled(shifted), torch.clone)
    torch.compiler.reset()
    with js.watch() as ordered:
        overwrite(js.compile(shifted, backend="aot_eager", partition="ordered"))
    assert codes(mended) == codes(ordered) == []


@pytest.mark.parametrize(
    ("loop", "fn"), [(one_by_one, trunk), (twice, apart), (overwrite, lambda x: x.sin())]
)
def test_what_eager_raises_too_is_no_finding(loop, fn):
    with pytest.raises(RuntimeError):
        loop(fn)
    with pytest.raises(RuntimeError), js.watch() as run:
        loop(compiled(fn))
    assert codes(run) == []


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_a_backward_that_fails_to_compile_is_seen_if_the_loop_catches_it():
    def refuse(graph, examples):
        raise NotImplementedError("no kernels today")

    backend = torch._dynamo.backends.common.aot_autograd(
        fw_compiler=lambda graph, _: graph, bw_compiler=refuse
    )
    run = watched(lambda: torch.compile(shifted, backend=backend)(leaf(3)).sum().backward())
    assert "no kernels today" in finding(run, "compile-error").message
