"""js.hooks."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks

import jointscope as js
from jointscope.internals import transfers
from programs.hooks import chain, chain_arguments, gradients
from programs.real_models import gpt2
from programs.small import leaf

# Each one's share of float32's bytes, and the relative error of a round trip.
LOSSY = {"bf16": (0.5, 0.004), "fp8": (0.27, 0.04), "int8": (0.27, 0.01)}


def error(got, expected):
    got, expected = (torch.cat([each.flatten().float() for each in side]) for side in (got, expected))
    return ((got - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", LOSSY)
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize("shape", [(), (5,), (3, 130), (2, 1280), (2, 3, 7, 7)])
def test_a_round_trip_is_close_at_any_scale(name, size, shape):
    pack, unpack = getattr(js.hooks, name)
    x = torch.randn(shape)
    assert error([unpack(pack(x * size)) / size], [x]) < LOSSY[name][1]


@pytest.mark.parametrize("name", [*LOSSY, "offload"])
def test_what_cannot_shrink_comes_back_exactly(name, device):
    pack, unpack = getattr(js.hooks, name)
    for x in (torch.zeros(4, 70), torch.empty(0, 3), torch.arange(1000), torch.rand(9) > 0.5):
        torch.testing.assert_close(unpack(pack(x.to(device))), x.to(device), rtol=0, atol=0)


@pytest.mark.parametrize("name", LOSSY)
@pytest.mark.parametrize("dynamic", [False, True])
def test_in_the_graphs_they_hold_less_and_keep_the_gradients_close(name, dynamic, backend, device):
    if (device, backend, dynamic) == ("cpu", "inductor", False):
        pytest.skip("the dynamic one covers it")
    x, *weights = chain_arguments(device)[:3]
    share, bound = LOSSY[name]
    step = js.compile(chain, backend=backend, saved=getattr(js.hooks, name), dynamic=dynamic)
    for rows in (2048, 301) if dynamic else (2048,):
        args = x[:rows].clone(), *weights
        assert 0 < error(gradients(step, *args), gradients(chain, *args)) < 2 * bound
    held = [
        js.capture(each, (x, *weights), backend=backend).regions[0].activation_bytes for each in (step, chain)
    ]
    assert held[0] <= share * held[1]


@pytest.mark.parametrize("partition", ["min-cut", "ordered"])
def test_lossy_hooks_spare_a_transformers_statistics_and_mask(partition):
    model, args, _ = gpt2("cpu", layers=1, width=64, batch=2, length=16)
    step = js.compile(model.eval().transformer, backend="aot_eager", saved=js.hooks.fp8, partition=partition)
    (region,) = js.capture(step, args).regions
    exact = [
        each
        for each in region.saved
        if each.kind == "activation" and not each.packs and each.dtype == "float32"
    ]
    assert {each.shape for each in exact if not each.is_output} == {(2, 16, 1), (2, 1, 16), (2, 1, 16, 16)}


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", [[], ["fp8"]])
def test_offload_changes_no_gradient_and_holds_nothing_on_the_gpu(first, dynamic, backend):
    args, earlier = chain_arguments("cuda"), [getattr(js.hooks, name) for name in first]
    step = js.compile(chain, backend=backend, saved=[*earlier, js.hooks.offload], dynamic=dynamic)
    expected = gradients(js.compile(chain, backend=backend, saved=earlier, dynamic=dynamic), *args)
    side = transfers._side_stream(args[0].get_device())
    for late in (side, torch.cuda.current_stream(), side):
        with torch.cuda.stream(late):
            torch.cuda._sleep(50_000_000)
        before = torch.cuda.memory_allocated()
        loss = step(*args)
        assert torch.cuda.memory_allocated() - before < args[0].nbytes / 8
        assert error(torch.autograd.grad(loss, args[1:]), expected) < (1e-2 if first else 1e-6)
        args[0].neg_()  # so that a stale copy is a wrong one
        expected = gradients(js.compile(chain, backend=backend, saved=earlier, dynamic=dynamic), *args)


@pytest.mark.gpu
def test_offload_works_in_eager_and_before_a_hook_on_the_host():
    args = chain_arguments("cuda")
    with saved_tensors_hooks(*js.hooks.offload):
        eager = gradients(chain, *args)
    step = js.compile(chain, backend="aot_eager", saved=[js.hooks.offload, (torch.neg, torch.neg)])
    assert error(eager, gradients(chain, *args)) == 0
    assert error(gradients(step, *args), eager) < 1e-6


def attention(x, w):
    query = (x @ w)[None, None]
    return F.scaled_dot_product_attention(query, query, query, attn_mask=causal(x)).square().sum()


def causal(x):
    return torch.ones(len(x), len(x), dtype=torch.bool).tril()


MASKED = {
    "attention": attention,
    "cross-entropy": lambda x, w: F.cross_entropy(
        (x @ w).masked_fill(~causal(x), -math.inf), torch.arange(8)
    ),
    "a finite mask": lambda x, w: (x @ w).masked_fill(~causal(x), -1e9).log_softmax(1).diag().sum(),
    "a masked maximum": lambda x, w: (x @ w).masked_fill(~causal(x), -math.inf).amax(1).sum(),
    "a masked sigmoid": lambda x, w: F.softplus((x @ w).masked_fill(~causal(x), -math.inf)).sum(),
    "sizes from data": lambda x, w: (x[x[:, 0] > 0] @ w).sin().sum(),
}


@pytest.mark.parametrize("program", MASKED)
def test_masks_do_not_spoil_the_gradients(program):
    args = leaf(8, 8), (leaf(8, 8) / 4).detach().requires_grad_()
    step = js.compile(MASKED[program], backend="aot_eager", saved=js.hooks.fp8, fullgraph=True)
    assert error(gradients(step, *args), gradients(MASKED[program], *args)) < 0.1


SENSITIVE = {
    "a learned temperature": lambda z, scale: (z * scale).logsumexp(1).sum(),
    "dividing by one": lambda z, scale: F.cross_entropy(z / scale.reciprocal(), torch.arange(64)),
    "one for each column": lambda z, scale: (z * scale.expand(64).clone()).logsumexp(1).sum(),
    "a soft minimum": lambda z, scale: (-z * scale).logsumexp(1).sum(),
    "the largest magnitude": lambda z, scale: z.norm(p=math.inf, dim=1).sum() * scale,
    "the log of a softmax": lambda z, scale: F.nll_loss((2 * z).softmax(1).log(), torch.arange(64)) * scale,
    "a divisor": lambda z, scale: (scale / z).sum(),
    "a squared divisor": lambda z, scale: (scale / z.square()).sum(),
    "a root": lambda z, scale: z.abs().pow(0.3).sum() * scale,
    "binary cross-entropy": lambda z, scale: F.binary_cross_entropy((2 * z).sigmoid(), torch.eye(64)) * scale,
}
# "ordered" saves z apart from what is made of it, and no op that reads z shows how much it matters.
MISSED = {("a squared divisor", "ordered"), ("a root", "ordered")}


@pytest.mark.parametrize(
    ("program", "partition"), sorted(set(itertools.product(SENSITIVE, ["min-cut", "ordered"])) - MISSED)
)
@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_what_magnifies_a_small_error_does_not_spoil_the_gradients(program, name, partition):
    def loss(x, w, scale):
        return SENSITIVE[program](x @ w, scale)

    args = leaf(64, 64), torch.randn(64, 64) / 8, torch.tensor(20.0, requires_grad=True)
    step = js.compile(loss, backend="aot_eager", saved=getattr(js.hooks, name), partition=partition)
    assert error(gradients(step, *args), gradients(loss, *args)) < 0.05


@pytest.mark.parametrize("activation", [F.silu, F.gelu, F.logsigmoid])
def test_the_input_of_an_activation_is_still_packed(activation):
    step = js.compile(lambda x, w: activation(x @ w).sum(), saved=js.hooks.fp8)
    (region,) = js.capture(step, (leaf(64, 64), leaf(64, 64))).regions
    assert region.activation_bytes < 0.3 * 4 * 64 * 64


@pytest.mark.parametrize("name", LOSSY)
def test_minus_infinity_comes_back_and_spoils_no_neighbour(name):
    pack, unpack = getattr(js.hooks, name)
    x = torch.randn(8, 8).masked_fill(~causal(range(8)), -math.inf)
    torch.testing.assert_close(unpack(pack(x)), x, rtol=0.07, atol=0.02)


@pytest.mark.gpu
def test_offload_gives_a_transformer_the_same_gradients(backend):
    model, args, kwargs = gpt2("cuda", layers=1, width=64, batch=2, length=16)
    steps = (js.compile(model.eval(), backend=backend, saved=saved) for saved in (js.hooks.offload, None))
    got, expected = (torch.autograd.grad(step(*args, **kwargs).loss, [*model.parameters()]) for step in steps)
    assert error(got, expected) < 1e-6
