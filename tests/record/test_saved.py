import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jointscope as js
from options import share
from programs.small import Block, leaf, probe_saved_bytes

LAYERS = [
    lambda x, w: x @ w,
    lambda x, w: x.tanh() * x,
    lambda x, w: x.softmax(-1),
    lambda x, w: nn.functional.dropout(x, 0.2),
    lambda x, w: nn.functional.layer_norm(x, (16,)),
    lambda x, w: x.t() @ x,
    lambda x, w: x[:, :8] @ (x @ w)[:8],
    lambda x, w: x[:1].exp().expand(16, 16) @ x,
    lambda x, w: checkpoint(lambda x: (x @ w).sin(), x, use_reentrant=False),
]


@pytest.mark.parametrize(
    ("seed", "backend"),
    share([(seed, "aot_eager") for seed in range(12)], 4)
    + share([(seed, "inductor") for seed in range(4)], 1),
)
def test_activation_bytes_are_what_autograd_is_handed(seed, backend, device):
    layers = random.Random(seed).choices(LAYERS, k=6)

    def fn(x, w):
        for layer in layers:
            x = layer(x, w)
        return x.sum()

    args = leaf(16, 16, device=device), leaf(16, 16, device=device)
    (region,) = js.capture(fn, args, backend=backend).regions
    compiled = torch.compile(fn, backend=backend)
    assert region.activation_bytes == probe_saved_bytes(lambda: compiled(*args), args)


def test_saved_tensors_have_the_users_names(backend):
    (region,) = js.capture(Block(), (leaf(4, 8),), backend=backend).regions
    kinds = {saved.name: saved.kind for saved in region.saved}
    assert kinds == {"x": "input", "up.weight": "parameter", "down.weight": "parameter", "tanh": "activation"}
    (hidden,) = [saved for saved in region.saved if saved.kind == "activation"]
    assert (hidden.shape, hidden.stride, hidden.dtype, hidden.nbytes) == ((4, 32), (32, 1), "float32", 512)
    assert (hidden.module, hidden.source.text) == ("Block", "hidden = self.up(x).tanh()")
    assert region.backward.node(hidden.node).kind == "saved"
    assert region.recomputed == ()


def test_views_of_one_storage_count_once():
    def fn(x, w):
        left, right = (x @ w).chunk(2)
        return left @ right.t()

    (region,) = js.capture(fn, (leaf(8, 8), leaf(8, 8)), backend="aot_eager").regions
    first, second = [saved for saved in region.saved if saved.kind == "activation"]
    assert (first.nbytes, second.nbytes, second.shares) == (8 * 8 * 4, 0, first.node)


def test_a_checkpoint_trades_saved_for_recomputed(backend):
    model = Block()
    (region,) = js.capture(
        lambda x: checkpoint(model, x, use_reentrant=False), (leaf(4, 8),), backend=backend
    ).regions
    assert region.activation_bytes == 0
    assert [saved.name for saved in region.recomputed] == ["addmm", "tanh"]
    assert region.joint.node("tanh").fate == "recomputed"


def test_channels_last_copies_of_weights_count_as_activations(device):
    model = nn.Sequential(nn.Conv2d(128, 128, 3), nn.ReLU(), nn.Conv2d(128, 128, 3)).to(device)
    x = leaf(2, 128, 8, 8, device=device)
    (region,) = js.capture(model, (x,)).regions
    compiled = torch.compile(model)
    assert "copy of 0.weight" in [saved.name for saved in region.saved]
    assert region.activation_bytes == probe_saved_bytes(lambda: compiled(x), [x, *model.parameters()])


def test_each_call_of_a_nested_region_counts():
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    block = torch.compiler.nested_compile_region(lambda layer, x: layer(x).sin())

    def fn(x):
        for layer in layers:
            x = block(layer, x)
        return x

    x = leaf(4, 8)
    run = js.capture(fn, (x,), backend="aot_eager")
    (region,), compiled = run.regions, torch.compile(fn, backend="aot_eager")
    assert region.activation_bytes == probe_saved_bytes(lambda: compiled(x), [x, *layers.parameters()])
    assert {saved.name for saved in region.saved if saved.kind == "parameter"} == {
        f"layers.{at}.weight" for at in range(3)
    }
    assert "inside invoke_subgraph" in run.unchecked[0]
