"""Findings name the line that matters where a likelier-looking one is near, and spare what is by design."""

import pytest
import torch
from torch import nn

import jointscope as js


def compiled(fn):
    return torch.compile(fn, backend="aot_eager")


def findings(code, step, steps=2):
    with js.watch() as run:
        for _ in range(steps):
            step()
    return [each for each in run.findings if each.code == code]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.calls = nn.ModuleList([nn.Linear(4, 4)]), 0

    def reset(self):
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls

    def encode(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def sizes(self):
        return [block.in_features for block in self.blocks]


def test_a_counter_is_blamed_on_the_line_that_runs():
    model = compiled(Counting())
    assert [each.source.text for each in findings("recompile", lambda: model(torch.ones(4)))] == [
        "self.calls += 1"
    ]


def test_a_method_that_loops_over_layers_bypasses_forward_only_if_it_calls_them():
    model = compiled(Counting())
    (found,) = findings(
        "nothing-compiled", lambda: (model(torch.ones(4)), model.sizes(), model.encode(torch.ones(4))), 1
    )
    assert found.message.startswith("Counting.encode bypasses")


def test_an_optimizers_first_step_is_no_warning():
    weight = nn.Parameter(torch.ones(4))
    weight.grad = torch.ones(4)
    step = compiled(torch.optim.SGD([weight], momentum=0.9).step)
    assert {each.severity for each in findings("recompile", step, 3)} <= {"info"}


def test_a_removed_hook_is_named():
    model = nn.Sequential(nn.Linear(4, 4))
    handle, fast = model[0].register_forward_hook(lambda module, args, output: 2 * output), compiled(model)
    (found,) = findings("recompile", lambda: (fast(torch.ones(4)), handle.remove()))
    assert "A hook was added or removed" in found.message


def test_a_graph_that_is_carried_into_torchs_own_module_gets_the_users_line():
    cell, hidden = compiled(nn.GRUCell(4, 4)), torch.zeros(1, 4)
    with js.watch() as run:
        (hidden := cell(torch.ones(1, 4), hidden)).sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            cell(torch.ones(1, 4), hidden).sum().backward()
    assert [each.source.file for each in run.findings if each.code == "backward-error"] == [__file__]
