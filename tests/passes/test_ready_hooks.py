"""js.hooks."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks

import jointscope as js
from jointscope.internals import transfers
from programs.hooks import chain, chain_arguments, error, gradients
from programs.real_models import gpt2

# Each one's share of float32's bytes, and the relative error of a round trip.
LOSSY = {"bf16": (0.5, 0.004), "fp8": (0.27, 0.04), "int8": (0.27, 0.01)}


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


def gelu_chain(x, *weights):
    for w in weights:
        x = F.gelu(x @ w)
    return x.sum()


@pytest.mark.parametrize("name", LOSSY)
@pytest.mark.parametrize("dynamic", [False, True])
def test_in_the_graphs_they_hold_less_and_keep_the_gradients_close(name, dynamic, backend, device):
    if (device, backend, dynamic) == ("cpu", "inductor", False):
        pytest.skip("the dynamic one covers it")
    x, *weights = chain_arguments(device)[:3]
    share, bound = LOSSY[name]
    step = js.compile(gelu_chain, backend=backend, saved=getattr(js.hooks, name), dynamic=dynamic)
    for rows in (2048, 301) if dynamic else (2048,):
        args = x[:rows].clone(), *weights
        assert 0 < error(gradients(step, *args), gradients(gelu_chain, *args)) < 2 * bound
    held = [
        js.capture(each, (x, *weights), backend=backend).regions[0].activation_bytes
        for each in (step, gelu_chain)
    ]
    assert held[0] <= share * held[1]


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


@pytest.mark.parametrize("name", LOSSY)
def test_minus_infinity_comes_back_and_spoils_no_neighbour(name):
    pack, unpack = getattr(js.hooks, name)
    x = torch.randn(8, 8).masked_fill(torch.ones(8, 8, dtype=torch.bool).triu(1), -math.inf)
    torch.testing.assert_close(unpack(pack(x)), x, rtol=0.07, atol=0.02)


@pytest.mark.gpu
def test_offload_gives_a_transformer_the_same_gradients(backend):
    model, args, kwargs = gpt2("cuda", layers=1, width=64, batch=2, length=16)
    steps = (js.compile(model.eval(), backend=backend, saved=saved) for saved in (js.hooks.offload, None))
    got, expected = (torch.autograd.grad(step(*args, **kwargs).loss, [*model.parameters()]) for step in steps)
    assert error(got, expected) < 1e-6


@pytest.mark.gpu
def test_a_copy_that_is_abandoned_is_over_before_its_memory_is_reused():
    source, device = torch.ones(2**20).pin_memory(), torch.device("cuda", 0)
    transfers.finish_move(transfers.start_move(source, device), source)
    with torch.cuda.stream(transfers._side_stream(0)):
        torch.cuda._sleep(2_000_000_000)
    address = transfers.start_move(source, device).data_ptr()
    reused = torch.zeros(2**20, device=device)
    torch.cuda.synchronize()
    assert reused.data_ptr() == address
    assert not reused.any()


@pytest.mark.gpu
def test_pinning_most_of_the_hosts_memory_brings_a_warning(monkeypatch):
    args, sysconf = chain_arguments("cuda"), os.sysconf
    monkeypatch.setattr(
        os,
        "sysconf",
        lambda name: 2**23 // sysconf("SC_PAGE_SIZE") if name == "SC_PHYS_PAGES" else sysconf(name),
    )
    with pytest.warns(UserWarning, match="Offloading will pin 7.5 MiB of this host's 8.0 MiB"):
        js.compile(chain, backend="aot_eager", saved=js.hooks.offload)(*args)
