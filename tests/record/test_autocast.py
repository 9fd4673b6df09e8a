"""A backward that was traced under autocast. Eager's gradient is the oracle."""

import pytest
import torch

import jointscope as js


def mismatches(run):
    return [each for each in run.findings if each.code == "gradient-mismatch"]


def island(x, w):
    hidden = x @ w.detach()
    with torch.autocast("cpu", enabled=False):
        return (hidden.float() @ w).square().sum()


def ordinary(x, w):
    hidden = x @ w
    with torch.autocast("cpu", enabled=False):
        table = x.T @ x  # needs no gradient, like a rotary embedding's
    hidden = torch.nn.functional.scaled_dot_product_attention(x * 0, x * 0, hidden)
    return hidden.float().sum() + table.sum()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("fn", "setting"), [(island, "same_as_forward"), (island, "off"), (ordinary, "same_as_forward")]
)
def test_watch_warns_exactly_if_the_gradient_overflows(fn, setting, backend):
    x, w = torch.full((4, 8), 200.0), torch.ones(8, 8, requires_grad=True)
    with js.watch() as run, torch._functorch.config.patch(backward_pass_autocast=setting):
        with torch.autocast("cpu", torch.float16):
            losses = fn(x, w), torch.compile(fn, backend=backend)(x, w)
        differs = not torch.allclose(*(torch.autograd.grad(loss, w)[0] for loss in losses))
    assert differs == (fn is island and setting != "off")
    assert ["hidden.float() @ w" in each.source.text for each in mismatches(run)] == [True] * differs
    assert all("backward_pass_autocast = 'off'" in each.fix for each in mismatches(run))


@pytest.mark.full
@pytest.mark.parametrize("name", ["gpt2", "llama", "small_resnet"])
def test_real_models_under_autocast_are_no_alarm(name):
    from programs import real_models

    sizes = {} if name == "small_resnet" else {"layers": 1, "width": 64, "batch": 2, "length": 8}
    model, args, kwargs = getattr(real_models, name)("cpu", **sizes)
    with js.watch() as run, torch.autocast("cpu", torch.bfloat16):
        torch.compile(model, backend="aot_eager")(*args, **kwargs)
    assert any(node.dtype == "bfloat16" for region in run.regions for node in region.backward.nodes)
    assert mismatches(run) == []
