"""Random numbers that backward draws anew. For `x * mask` at ones, the right gradient equals the output."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import jointscope as js


def dropout(x):
    return F.dropout(x, 0.5)


def redrawn(run):
    return [each for each in run.findings if each.code == "rng-redrawn"]


def watch(step):
    """The findings, and whether the gradient is wrong."""
    x = torch.ones(256, requires_grad=True)
    with js.watch() as run:
        output = step(x)
        output.sum().backward()
    return redrawn(run), not torch.allclose(x.grad, output)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("budget", "step"),
    [(0.0, dropout), (1.0, lambda x: checkpoint(dropout, x, use_reentrant=False))],
    ids=["budget", "checkpoint"],
)
def test_the_partitioner_redraws_under_a_low_budget(budget, step, backend):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        found, is_wrong = watch(torch.compile(step, backend=backend))
    assert [each.source.text for each in found] == ["return F.dropout(x, 0.5)"] * is_wrong
    assert not (budget and is_wrong)


def test_recomputed_attention_without_dropout_draws_nothing():
    x = torch.randn(1, 2, 8, 8, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        run = js.capture(lambda x: F.scaled_dot_product_attention(x, x, x).sin(), (x,), backend="aot_eager")
    assert any("attention" in node.op for node in run.regions[0].backward.nodes if node.fate == "recomputed")
    assert redrawn(run) == []


GENERATOR = torch.Generator()
# A function, its other arguments, whether the state is preserved, and whether its gradient is wrong.
CHECKPOINTED = {
    "not preserved": (dropout, (), False, True),
    "preserved": (dropout, (), True, False),
    "nothing random": (lambda x: x * torch.arange(256), (), False, False),
    "global generator": (lambda x: x * torch.rand(256, generator=GENERATOR), (), True, True),
    "passed generator": (lambda x, own: x * torch.rand(256, generator=own), (torch.Generator(),), True, True),
    "seeds itself": (lambda x: x * torch.rand(256, generator=GENERATOR.manual_seed(7)), (), True, False),
    "drawn outside": (torch.mul, (torch.rand(256, generator=GENERATOR),), True, False),
    "python": (lambda x: x * torch.tensor(random.random()), (), True, True),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("case", CHECKPOINTED)
def test_an_eager_checkpoint_is_reported_exactly_if_its_gradient_is_wrong(case, reentrant):
    fn, args, preserve, expected = CHECKPOINTED[case]
    found, is_wrong = watch(
        lambda x: checkpoint(fn, x, *args, use_reentrant=reentrant, preserve_rng_state=preserve)
    )
    assert is_wrong == expected
    assert ["checkpoint(fn" in each.source.text for each in found] == [True] * is_wrong


def test_it_is_found_on_each_device(device):
    x = torch.ones(256, device=device, requires_grad=True)
    for preserve in (False, True):
        with js.watch() as run:
            checkpoint(dropout, x, use_reentrant=False, preserve_rng_state=preserve).sum().backward()
        assert len(redrawn(run)) == (not preserve)


def test_check_finds_it_where_the_compiler_absorbs_the_checkpoint():
    def step(x):
        return checkpoint(dropout, x, use_reentrant=False, preserve_rng_state=False)

    (found,) = redrawn(js.check(step, (torch.ones(256, requires_grad=True),), backend="aot_eager"))
    assert "preserve_rng_state=True" in found.fix
