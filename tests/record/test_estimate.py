"""The estimate on meta tensors, against what the same step really allocates."""

import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jointscope as js
from jointscope.measure import memory
from programs.triton_kernels import Cube


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(512, 64), nn.Linear(64, 512)
        self.blocks, self.checkpoints = nn.ModuleList([Block(), Block()]), checkpoints

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


class Wide(nn.Linear):
    """Its peak is in the optimizer, or where the gradients are."""

    def forward(self, tokens):
        return super().forward(tokens.float()).sum()


def training(device, make=Transformer, backend=None, autocast=False, batch=8, zeroes_first=False, **options):
    with torch.device(device):
        model, tokens = make(), torch.randint(512, (batch, 256))
    optimizer = torch.optim.AdamW(model.parameters(), **options or {"fused": True})
    forward = torch.compile(model, backend=backend) if backend else model

    @torch.compiler.disable
    def step():
        with torch.autocast("cpu" if device == "cpu" else "cuda", torch.bfloat16, enabled=autocast):
            loss = forward(tokens)
        if zeroes_first:
            optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if not zeroes_first:
            optimizer.zero_grad()

    return step, model, optimizer


def estimate(step):
    run = js.capture(lambda: step(), profile=True)
    run.assert_clean(ignore=["graph-break", "nothing-compiled"])
    return run.profile


def above_start(profile):
    return profile.peak_bytes - sum(each.nbytes for each in profile.allocations if not each.start)


def measured(step, device):
    step()
    with memory.peak_on(torch.device(device)) as peak:
        step()
    return peak.nbytes


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"make": lambda: Wide(256, 4096), "batch": 1},
        {"make": lambda: Wide(256, 4096), "batch": 1, "foreach": True},
        {"make": lambda: Transformer(checkpoints=True)},
        full({"backend": "aot_eager"}),
        full({"backend": "inductor"}),
        full({"backend": "inductor", "make": lambda: Transformer(checkpoints=True)}),
    ],
    ids=["eager", "fused", "foreach", "checkpoints", "aot_eager", "inductor", "inductor-checkpoints"],
)
def test_it_is_near_the_measured_peak(options, device):
    profile = estimate(training("meta", **options)[0])
    assert above_start(profile) == pytest.approx(measured(training(device, **options)[0], device), rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "inductor"])
def test_under_autocast_it_is_near_the_measured_peak(backend):
    profile = estimate(training("meta", backend=backend, autocast=True)[0])
    expected = measured(training("cuda", backend=backend, autocast=True)[0], "cuda")
    assert above_start(profile) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("named", ["cuda", "meta"])
def test_autocast_decides_the_dtypes(named):
    layer = nn.Linear(8, 8, device="meta")

    def step(x):
        with torch.autocast(named, torch.bfloat16):
            return layer(x), layer(x).softmax(-1)

    run = js.capture(step, (torch.ones(4, 8, device="meta"),), backend="aot_eager")
    dtypes = {node.op: node.dtype for node in run.regions[0].forward.nodes}
    assert (dtypes["aten.addmm.default"], dtypes["aten._softmax.default"]) == ("bfloat16", "float32")
    assert run.profile is None


def test_roles_modules_and_the_state_afterwards():
    step, model, optimizer = training("meta", zeroes_first=True)
    profile = estimate(step)
    nbytes = sum(each.nbytes for each in model.parameters())
    counters = 4 * len(list(model.parameters()))
    assert (profile.is_estimate, profile.spans) == (True, ())
    assert (profile.at_peak["parameter"], profile.at_peak["optimizer"]) == (nbytes, 2 * nbytes + counters)
    assert (
        sum(each.nbytes for each in profile.allocations if each.role == "gradient" and not each.start)
        == nbytes
    )
    saved = [each for each in profile.allocations if each.role == "saved" and each.module == "blocks.1.mlp.0"]
    assert [(each.nbytes, each.source.text) for each in saved] == [
        (8 * 256 * 256 * 4, "return x + self.mlp(x)")
    ]
    assert not optimizer.state
    assert all(each.grad is None for each in model.parameters())


def test_what_inductor_fuses_does_not_count_and_nothing_is_allocated(tmp_path):
    def step(x, weight):
        return (x.sin().cos().exp() @ weight).sum()

    x, weight = torch.ones(2**30, 256, device="meta"), torch.ones(256, 1, device="meta", requires_grad=True)
    run = js.capture(step, (x, weight), profile=True)
    assert run.profile.peak_bytes == pytest.approx(2 * x.nbytes, rel=0.01)
    (largest,) = (
        each for each in run.profile.allocations if each.role == "saved" and each.nbytes == x.nbytes
    )
    assert (largest.node, largest.graph.stage) == ("exp", "forward")
    assert "estimated peak" in str(run)
    run.save(tmp_path / "run.json.gz")
    assert js.load(tmp_path / "run.json.gz").profile.at_peak == run.profile.at_peak


def test_a_compiled_cross_entropy_has_its_gradient():
    logits, labels = torch.ones(4, 8, device="meta", requires_grad=True), torch.ones(4, device="meta").long()
    run = js.capture(nn.functional.cross_entropy, (logits, labels), backend="aot_eager", profile=True)
    assert "aten.nll_loss_backward.default" in [node.op for node in run.regions[0].backward.nodes]


@pytest.mark.parametrize("backend", ["aot_eager", full("inductor")])
def test_a_triton_kernel_is_not_launched(backend):
    x = torch.ones(2**30, device="meta", requires_grad=True)
    run = js.capture(lambda x: Cube.apply(x), (x,), backend=backend, profile=True)
    run.assert_clean()
    assert run.profile.at_peak["gradient"] == x.nbytes


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda x: x.cpu(), lambda x: x[x > 0]])
def test_reading_values_is_a_clear_error(read):
    with pytest.raises(RuntimeError, match=re.escape("reads a tensor's values at test_estimate.py:")):
        js.capture(read, (torch.ones(4, device="meta"),), backend="aot_eager", profile=True)


def test_a_compiled_optimizer_updates_in_place():
    model, x = nn.Linear(4096, 4096, bias=False, device="meta"), torch.ones(1, 4096, device="meta")
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    run = js.capture(step, profile=True)
    assert "Adam.step" in [region.name for region in run.regions]
    assert run.profile.peak_bytes == pytest.approx(4 * model.weight.nbytes, rel=0.01)


def test_check_refuses_meta_tensors():
    with pytest.raises(ValueError, match="meta tensors have none"):
        js.check(torch.sin, (torch.ones(4, device="meta"),))


def test_meta_tensors_are_as_before_afterwards():
    estimate(training("meta", make=lambda: Wide(256, 4))[0])
    q = torch.ones(1, 1, 4, 8, device="meta", requires_grad=True)
    assert "Attention" not in nn.functional.scaled_dot_product_attention(q, q, q).grad_fn.name()
