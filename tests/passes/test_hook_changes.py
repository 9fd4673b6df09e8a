"""A hook that reads a changed value gets a new graph, and no other does."""

import array
from collections import ChainMap, UserDict, UserList, deque

import numpy
import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import jointscope as js
from programs.hooks import HALVED, factor, squared

SETTINGS = {"factor": 2}


def test_a_value_that_a_hook_reads_may_change():
    class Scaler:
        number = None

        def pack(self, x):
            calls.append(1)
            return x * self.number * SETTINGS["factor"] * tensor

    scaler, calls, tensor = Scaler(), [], torch.ones(())
    step, seen = js.compile(squared, backend="aot_eager", saved=(scaler.pack, lambda x: x)), []
    for scaler.number, SETTINGS["factor"] in ((1, 2), (1, 2), (3, 2), (3, 5)):
        seen.append(factor(step))
    tensor.fill_(2)
    assert ([*seen, factor(step)], len(calls)) == ([2, 2, 6, 15, 30], 4)


class Table:
    def __init__(self, rows):
        self.rows = rows

    def __getitem__(self, index):
        return self.rows[index]

    def __setitem__(self, index, value):
        self.rows[index] = value


class Tagged(dict):
    number = 2


@pytest.mark.parametrize(
    "box",
    [
        deque([2]),
        UserList([2]),
        UserDict({0: 2}),
        ChainMap({0: 2}),
        bytearray([2]),
        array.array("f", [2]),
        numpy.array([2.0]),
        Table([2]),
    ],
    ids=lambda box: type(box).__name__,
)
def test_an_item_that_a_hook_reads_may_change(box):
    step, seen = js.compile(squared, backend="aot_eager", saved=(lambda x: x * int(box[0]), torch.clone)), []
    with js.watch() as run:
        for box[0] in (2, 2, 3, 2):
            seen.append(factor(step))
    assert (seen, len(run.regions)) == ([2, 2, 3, 2], 2)


def test_past_torchs_recompile_limit_a_reset_brings_the_hooks_back():
    def scaled(number):
        return factor(js.compile(squared, backend="aot_eager", saved=(lambda x: x * number, torch.clone)))

    assert [scaled(number) for number in range(2, 11)] == [*range(2, 10), 1]
    torch.compiler.reset()
    assert scaled(10) == 10


def test_a_set_that_a_policy_reads_may_change():
    kinds = set()
    step = js.compile(squared, backend="aot_eager", saved=lambda each: HALVED if each.kind in kinds else None)
    before = factor(step)
    kinds.add("activation")
    assert (before, factor(step)) == (1, 0.5)


def test_an_attribute_of_a_container_may_change():
    box, seen = Tagged(), []
    step = js.compile(squared, backend="aot_eager", saved=(lambda x: x * box.number, torch.clone))
    for box.number in (2, 3):
        seen.append(factor(step))
    assert seen == [2, 3]


class Scaler:
    def pack(self, x):
        return x * self.number

    def unpack(self, x):
        return x * self.other


class Overriding(Scaler):
    def pack(self, x):
        return super().pack(x)


class Renaming(Scaler):
    def restore(self, x):
        return super().unpack(x)


class Mixin:
    def pack(self, x):
        return super().pack(x)


class Mixed(Mixin, Scaler):
    pass


@pytest.mark.parametrize(
    ("kind", "unpack", "name"),
    [(Overriding, "unpack", "number"), (Mixed, "unpack", "number"), (Renaming, "restore", "other")],
)
def test_a_value_that_a_hook_reads_through_super_may_change(kind, unpack, name):
    hooks, seen = kind(), []
    hooks.number = hooks.other = 1
    step = js.compile(squared, backend="aot_eager", saved=(hooks.pack, getattr(hooks, unpack)))
    with js.watch() as run:
        for value in (2, 2, 3, 2):
            setattr(hooks, name, value)
            seen.append(factor(step))
    assert (seen, len(run.regions)) == ([2, 2, 3, 2], 2)


def test_a_value_that_a_class_method_reads_through_super_may_change():
    class Base:
        @classmethod
        def pack(cls, x):
            return x * cls.number

    class Child(Base):
        number = 2

        @classmethod
        def pack(cls, x):
            return super().pack(x)

    step = js.compile(squared, backend="aot_eager", saved=(Child.pack, torch.clone))
    assert [factor(step) for Child.number in (2, 3)] == [2, 3]


@pytest.mark.parametrize(
    ("method", "body", "pack"),
    [
        ("__rmul__", lambda self, one: one * self.number, lambda x, box: x * (1 * box)),
        ("__float__", lambda self: float(self.number), lambda x, box: x * float(box)),
        ("__len__", lambda self: self.number, lambda x, box: x * len(box)),
        ("__bool__", lambda self: self.number == 2, lambda x, box: x * (2 if box else 3)),
        ("__getattr__", lambda self, name: {"scale": self.number}.get(name), lambda x, box: x * box.scale),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_value_that_a_special_method_reads_may_change(method, body, pack):
    box = type("Box", (), {method: body})()
    step = js.compile(squared, backend="aot_eager", saved=(lambda x: pack(x, box), torch.clone))
    assert [factor(step) for box.number in (2, 3)] == [2, 3]


def test_a_hooks_own_set_and_array_cause_no_recompile():
    seen, count = set(), numpy.zeros(1)

    def pack(x):
        seen.add(len(seen))
        count[0] += 1
        return x

    step = js.compile(squared, backend="aot_eager")
    with js.watch() as run:
        factors = [factor(step, saved_tensors_hooks(pack, lambda x: x)) for _ in range(3)]
    assert (factors, len(run.regions)) == ([1, 1, 1], 1)


class Settings:
    number = 2


def scaled_by(settings, x):
    return x * settings.number


def test_a_change_is_noticed_through_classes_and_helpers_and_an_unread_one_is_not(monkeypatch):
    class Trainer:
        def pack(self, x):
            return self.scaled(x.data)

        def scaled(self, x):
            return scaled_by(Settings, x)

    trainer, step, seen = Trainer(), js.compile(squared, backend="aot_eager"), []
    with js.watch() as run:
        for trainer.step, number in enumerate((2, 2, 2, 3)):
            monkeypatch.setattr(Settings, "number", number)
            monkeypatch.setitem(globals(), "data", object())
            seen.append(factor(step, saved_tensors_hooks(trainer.pack, lambda x: x)))
    assert (seen, len(run.regions)) == ([2, 2, 2, 3], 2)


def test_equal_hooks_share_a_graph_between_calls_of_js_compile():
    def compiled(number):
        return js.compile(squared, backend="aot_eager", saved=(lambda x: x * number, lambda x: x))

    with js.watch() as run:
        assert [factor(compiled(number)) for number in (2, 2, 3, 2)] == [2, 2, 3, 2]
    assert len(run.regions) == 2
