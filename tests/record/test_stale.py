"""Hooks and methods that a compiled graph lacks. Whether a hook really ran is the oracle."""

import gc
from contextlib import ExitStack

import pytest
import torch
from torch import nn

import jointscope as js


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        self.direct = nn.Tanh()

    def forward(self, x):
        x = self.body(x)
        return self.direct.forward(x)


X = torch.ones(2, 4)
ADD = {
    "forward": lambda net, hook: net.body[1].register_forward_hook(hook),
    "pre": lambda net, hook: net.body[1].register_forward_pre_hook(hook),
    "backward": lambda net, hook: net.body[1].register_full_backward_hook(hook),
    "global": lambda net, hook: nn.modules.module.register_module_forward_hook(hook),
    "root": lambda net, hook: net.register_forward_hook(hook),
}


def stale(run):
    return [each for each in run.findings if each.code == "stale-graph"]


def ignore(*args):
    pass


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize(
    ("kind", "fix"),
    [
        *((kind, None) for kind in ADD),
        ("forward", "guards"),
        ("forward", "reset"),
        ("global", "reset"),
    ],
)
def test_a_late_hook_is_reported_exactly_if_it_does_not_run(kind, fix):
    net, ran = Net(), []

    def hook(module, *args):
        if type(module) is nn.ReLU or kind == "root":
            ran.append(1)

    compiled = torch.compile(net, backend="eager")
    guards = torch._dynamo.config.patch(skip_nnmodule_hook_guards=fix != "guards")
    with ExitStack() as hooks, guards, js.watch() as run:
        compiled(X).sum().backward()
        hooks.enter_context(ADD[kind](net, hook))
        if fix == "reset":
            torch.compiler.reset()
        compiled(X).sum().backward()
    assert bool(ran) == (fix is not None or kind == "root")
    assert [each.source.text for each in stale(run)] == ["def hook(module, *args):"] * (not ran)


@pytest.mark.parametrize("guarded", [False, True])
def test_a_late_hook_that_is_removed_after_its_step(guarded):
    net, ran = Net(), []
    compiled = torch.compile(net, backend="eager")
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=not guarded), js.watch() as run:
        compiled(X)
        net.body[0].register_forward_hook(ignore).remove()  # no call misses this one
        with net.body[1].register_forward_hook(lambda *args: ran.append(1)):
            compiled(X)
        compiled(X)
    assert bool(ran) == guarded
    assert ["added to body.1," in each.message for each in stale(run)] == [True] * (not ran)


@pytest.mark.parametrize("fix", [None, "guards", pytest.param("reset", marks=pytest.mark.full)])
def test_an_unfrozen_parameter_is_reported_exactly_if_it_gets_no_gradient(fix):
    net = Net()
    weight = net.body[0].weight.requires_grad_(False)
    compiled = torch.compile(net, backend="aot_eager")
    with torch._dynamo.config.patch(skip_tensor_guards_with_matching_dict_tags=fix != "guards"):
        with js.watch() as run:
            compiled(X)
            weight.requires_grad_(True)
            if fix == "reset":
                torch.compiler.reset()
            compiled(X).sum().backward()
        captured = js.capture(compiled, (X,))
    assert weight.grad is not None or not fix
    for found in map(stale, (run, captured)):
        assert ["for body.0.weight," in each.message for each in found] == [True] * (weight.grad is None)


@pytest.mark.parametrize("runs_again", [False, True])
def test_an_unfrozen_layer_that_shares_its_graph(runs_again):
    layers, x = nn.Sequential(Net(), Net()).requires_grad_(False), X.clone().requires_grad_()
    for layer in layers:
        layer.compile(backend="aot_eager")
    with js.watch() as run:
        layers(x * 1)
        layers[0].requires_grad_(True)
        layers[1](x * 1)
        if runs_again:
            layers(x * 1).sum().backward()
        layers[1].requires_grad_(True)  # after the last call
    is_stale = runs_again and layers[0].body[0].weight.grad is None
    assert ["0.body.0.weight" in each.message for each in stale(run)] == [True] * is_stale


def test_hooks_that_no_compiled_call_has_missed_are_not_reported():
    net = Net()
    net.body[0].register_forward_hook(ignore)  # before compiling
    net.direct.register_forward_hook(ignore)  # eager does not run it either
    with js.watch() as run:
        torch.compile(net, backend="eager")(X)
        net.body[1].register_forward_hook(ignore)  # after the last call
        net(X)
    assert run.findings == ()


def test_a_graph_from_before_the_run_and_a_model_that_is_gone_by_its_end():
    net = Net()
    compiled = torch.compile(net, backend="eager")
    compiled(X)
    net.body[1].register_forward_hook(ignore)
    assert "added to body.1" in stale(js.capture(compiled, (X,)))[0].message
    assert js.capture(net, (X,), backend="eager").findings == ()
    with js.watch() as run:
        compiled(X)
        del net, compiled
        gc.collect()
    assert "added to body.1" in stale(run)[0].message


@pytest.mark.parametrize("hooked", [[0], [1], [0, 1]])
def test_layers_that_share_one_graph(hooked):
    layers, ran = nn.Sequential(Net(), Net()), []
    for at in hooked:
        layers[at].body[0].register_forward_hook(lambda *args: ran.append(1))
    for layer in layers:
        layer.compile(backend="eager")
    with js.watch() as run:
        for _ in range(2):
            ran.clear()
            layers(X.clone().requires_grad_() * 1)
    assert len(ran) == (2 if len(hooked) == 2 else 0)
    assert [f"added to {hooked[0]}.body.0" in each.message for each in stale(run)] == [True] * (not ran)


@pytest.mark.parametrize("resets", [False, True])
def test_a_class_that_is_patched_after_compiling(resets, monkeypatch):
    net = Net()
    step = torch.compile(lambda x: net(x), backend="eager")
    with js.watch() as run:
        step(X)
        monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x - 9)
        if resets:
            torch.compiler.reset()
        is_stale = not torch.equal(step(X), net(X))
    assert ["x - 9" in each.source.text for each in stale(run)] == [True] * is_stale


@pytest.mark.full
def test_transformers_own_hooks_are_no_alarm_and_one_of_the_users_is():
    from programs import real_models

    model, args, _ = real_models.llama("cpu", layers=1, width=64, batch=1, length=8)
    compiled = torch.compile(model, backend="eager")
    with js.watch() as run:
        for wanted in (False, True, False):
            compiled(*args, output_hidden_states=wanted)
        model.model.layers[0].mlp.register_forward_hook(ignore)
        compiled(*args, output_hidden_states=False)
    (found,) = stale(run)
    assert "ignore was added to model.layers.0.mlp," in found.message
