"""A region is named for the user's module or function, whatever wraps it."""

import functools
import re

import pytest
import torch
from torch import nn

import jointscope as js


def bare(fn):
    def wrapper(*args):
        return fn(*args) * 2

    return wrapper


def with_wraps(fn, after=torch.neg):
    @functools.wraps(fn)
    def call(self, x):
        return after(fn(self, x))

    return call


class AsClass:
    def __init__(self, fn):
        functools.update_wrapper(self, fn)

    def __call__(self, *args):
        return self.__wrapped__(*args) * 2


class Base(nn.Module):
    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()


BREAK = Base.forward.__code__.co_firstlineno + 2


def watched(*functions):
    with js.watch() as run:
        for fn in functions:
            torch.compile(fn, backend="eager")(torch.ones(2))
    return run


def names(run):
    return [region.name for region in run.regions]


def test_both_parts_are_named_for_the_subclass():
    run = watched(type("Net", (Base,), {})())
    assert names(run) == ["Net", f"Net after line {BREAK}"]
    assert {node.source.function for node in run.regions[1].dynamo.nodes if node.computes} == {"forward"}


@pytest.mark.parametrize("decorator", [bare, with_wraps, AsClass])
def test_a_decorator_with_ops_of_its_own_does_not_hide_the_module(decorator):
    net = type("Net", (Base,), {})()
    net.forward = functools.partial(decorator(Base.forward), net)
    run = watched(net)
    assert names(run)[:2] == ["Net", f"Net after line {BREAK}"]
    assert re.fullmatch(rf"Net after line \d+( of @{decorator.__name__})?", names(run)[2])
    assert [each.message.partition(" breaks")[0] for each in run.findings] == ["The graph of Net"]


@bare
@torch.no_grad()
def first(x):
    return x.sin()


@bare
def second(x):
    return x.cos()


def test_functions_under_one_decorator_keep_their_names_and_are_no_recompile():
    run = watched(first, second)
    assert [(each.name, each.source.text) for each in run.regions] == [
        ("first", "def first(x):"),
        ("second", "def second(x):"),
    ]
    assert run.findings == ()
    with js.watch() as run:
        torch.compile(second, backend="eager")(torch.ones(2, dtype=torch.float64))
    assert [each.message.partition(",")[0] for each in run.findings] == ["second was recompiled once"]


def test_two_built_in_modules_of_one_class_are_no_recompile():
    assert watched(nn.Linear(2, 3), nn.Linear(2, 4)).findings == ()


def test_a_recompile_limit_that_a_decorator_shares_is_explained():
    with torch._dynamo.config.patch(recompile_limit=1):
        (found,) = watched(first, second).findings
    assert found.message.startswith("second hit the recompile limit")
    assert "same decorator" in found.message
    assert "recompile_limit" in found.fix


def test_a_closure_is_no_decorator_and_a_lambda_has_its_line():
    activation = lambda x: x.tanh()  # noqa: E731

    def step(x):
        return activation(x).sum()

    line = activation.__code__.co_firstlineno
    assert names(watched(step, activation)) == ["step", f"lambda at test_region_names.py:{line}"]


def test_an_optimizer_is_named_for_its_own_class():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optimizer = type("Mine", (torch.optim.SGD,), {})([weight])
    with js.watch() as run:
        torch.compile(optimizer.step, backend="eager")()
    assert names(run) == ["Mine.step"]


@pytest.mark.full
def test_a_llama_with_a_break_in_a_layer():
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes)
    )
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *args: torch._dynamo.graph_break())
    with js.watch() as run:
        torch.compile(model, backend="eager")(torch.zeros(1, 4, dtype=torch.long))
    found = {re.sub(r"\d+", "N", name) for name in names(run)}
    assert found >= {
        "LlamaRotaryEmbedding",
        "LlamaMLP",
        "LlamaMLP after line N",
        "LlamaForCausalLM after line N",
    }
    assert not [name for name in found if re.search("wrap|inner|forward", name)]
    assert "recompile" not in [each.code for each in run.findings]
