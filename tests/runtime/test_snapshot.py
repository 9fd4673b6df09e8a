"""Which changes js.graphed notices. That takes no GPU."""

import types

import pytest
import torch
from torch import nn

import jointscope as js
from jointscope.runtime.graphed.snapshot import Snapshot

TABLE = torch.ones(4)


class Trainer:
    def __init__(self):
        self.model = torch.compile(
            nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), backend="eager"
        )
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.config = types.SimpleNamespace(temperature=1.0, log_every=10)
        self.scale, self.epoch, self.history = torch.tensor(2.0), 0, []

    def loss(self, x):
        return (self.model(x) * TABLE).sum() / self.config.temperature * self.scale

    def step(self, x):
        self.loss(x).backward()
        self.optimizer.step()


@pytest.fixture
def trainer():
    trainer = Trainer()
    trainer.step(torch.randn(3, 4))
    return trainer


def layer(trainer, at=0):
    return trainer.model._orig_mod[at]


NOTICED = {
    "self.model.0.weight": lambda each: setattr(layer(each).weight, "data", torch.ones(4, 4)),
    "self.model.0.bias": lambda each: setattr(layer(each), "bias", nn.Parameter(torch.ones(4))),
    "self.model.1.weight": lambda each: layer(each, 1).weight.requires_grad_(False),
    "self.model.1.running_var": lambda each: setattr(layer(each, 1), "running_var", torch.ones(4)),
    "self.model.2.training": lambda each: layer(each, 2).eval(),
    "self.model.2.p": lambda each: setattr(layer(each, 2), "p", 0.1),
    "the number of members of self.model": lambda each: each.model._orig_mod.append(nn.ReLU()),
    "self.optimizer.param_groups[0]['lr']": lambda each: each.optimizer.param_groups[0].update(lr=0.5),
    "self.optimizer.state": lambda each: each.optimizer.load_state_dict(each.optimizer.state_dict()),
    "self.config.temperature": lambda each: setattr(each.config, "temperature", 2.0),
    "self.scale": lambda each: each.scale.add_(1),
}


@pytest.mark.parametrize("name", NOTICED)
def test_a_change_is_noticed_and_named(trainer, name):
    snapshot = Snapshot([("", trainer.step)])
    assert snapshot.is_valid()
    NOTICED[name](trainer)
    assert not snapshot.is_valid()
    assert name in [each.what for each in snapshot.differences()]


def test_variables_of_the_closure_and_globals_are_noticed(monkeypatch):
    weight = first = torch.ones(4)
    snapshot = Snapshot([("", lambda x: x * weight * TABLE)])
    weight = torch.ones(4)
    assert [(each.cause, each.what) for each in snapshot.differences()] == [("moved", "weight")]
    weight = first
    assert snapshot.is_valid()
    monkeypatch.setitem(globals(), "TABLE", torch.ones(4))
    assert not snapshot.is_valid()


step = loss = 0


def test_a_loops_variables_are_not_taken_for_attributes(trainer, monkeypatch):
    snapshot = Snapshot([("", lambda x: (trainer.model(x).loss, trainer.optimizer.step()))])
    monkeypatch.setitem(globals(), "step", 1)
    monkeypatch.setitem(globals(), "loss", torch.ones(1))
    assert snapshot.is_valid()


def test_a_method_leads_to_its_globals(trainer, monkeypatch):
    snapshot = Snapshot([("", trainer.step)])
    monkeypatch.setitem(globals(), "TABLE", torch.ones(4))
    assert [each.what for each in snapshot.differences()] == ["TABLE"]


def test_an_attribute_that_only_a_later_function_reads():
    config = types.SimpleNamespace(strength=1.0)

    def weigh(x, settings):
        return x * settings.strength

    snapshot = Snapshot([("", lambda x: weigh(x, config))])
    config.strength = 2.0
    assert not snapshot.is_valid()


def test_what_the_step_itself_changes_is_named():
    state = types.SimpleNamespace(hidden=(torch.ones(1),), calls=0)

    def fn():
        state.hidden, state.calls = (state.hidden[0] + 1,), state.calls + 1

    snapshot, before = Snapshot([("", fn)]), state.hidden
    fn()
    assert snapshot.undo_step() == (["state.hidden"], ["state.calls"])
    assert state.hidden is before


def test_what_the_step_cannot_depend_on_changes_freely(trainer):
    snapshot = Snapshot([("", trainer.step)])
    trainer.epoch += 1
    trainer.config.log_every = 1
    trainer.config.temperature = float("1.0")
    trainer.history.append(torch.ones(1))
    trainer.optimizer.zero_grad()
    layer(trainer).weight.data.mul_(2)
    assert snapshot.is_valid()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"train_step": None}, TypeError, "must be a function"),
        ({"max_graphs": 0}, ValueError, "from 1 up"),
        ({"static": ["weight"]}, TypeError, "the object itself"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        js.graphed(**{"train_step": torch.sin} | arguments)


def test_without_cuda_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="CUDA is not available"):
        js.graphed(torch.sin)
