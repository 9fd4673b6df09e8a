"""A profile's memory, against sizes that are known and against the allocators' own counts."""

import pytest
import torch

import jointscope as js
from jointscope.measure import memory
from programs.profiled import Stack, train

WIDTH = 256


def total(profile, role, module=None):
    return sum(
        each.nbytes for each in profile.allocations if each.role == role and module in (None, each.module)
    )


@pytest.mark.parametrize(
    "compile", [lambda model: model, lambda model: torch.compile(model, backend="aot_eager")]
)
def test_each_role_has_what_it_should(compile, device):
    model, x = Stack(WIDTH).to(device), torch.randn(4096 if device == "cuda" else 1024, WIDTH, device=device)
    weights = sum(each.nbytes for each in model.parameters())
    held = {}

    def pack(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        compile(model)(x).backward()
    model.zero_grad()
    profile = train(compile(model), x, steps=3)[0].profile
    assert profile.at_peak["parameter"] == weights
    assert profile.at_peak["optimizer"] == pytest.approx(2 * weights, rel=0.01)
    assert total(profile, "parameter", "layers.1.up") == sum(
        each.nbytes for each in model.layers[1].up.parameters()
    )
    # Those of the step before are freed, and new ones are made.
    assert total(profile, "gradient") == pytest.approx(2 * weights, rel=0.01)
    outside = {each.untyped_storage().data_ptr() for each in (x, *model.parameters())}
    assert total(profile, "saved") == pytest.approx(sum(held[at] for at in held.keys() - outside), rel=0.01)
    assert sum(profile.at_peak.values()) == profile.peak_bytes


def test_the_peak_on_the_cpu_is_the_state_and_what_the_step_adds():
    model, x = Stack(WIDTH), torch.randn(1024, WIDTH)
    unrelated = Stack(WIDTH), torch.ones(2**20)
    with memory.peak_on(x.device) as added:
        model(x).backward()
    model.zero_grad()
    profile = train(model, x, steps=3)[0].profile
    state = 3 * sum(each.nbytes for each in model.parameters()) + x.nbytes
    assert profile.peak_bytes == pytest.approx(state + added.nbytes, rel=0.001)
    assert unrelated


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_peak_on_a_gpu_is_the_allocators(mode, accumulate):
    model, x = Stack(1024).cuda(), torch.randn(8192, 1024, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    if mode and accumulate > 1:
        pytest.skip("a replay would overwrite the gradients")
    model = torch.compile(model, mode=mode)
    for _ in range(2):  # the first also benchmarks the device, which can leave a cuBLAS workspace
        profile = train(model, x, 7, accumulate, optimizer)[0].profile
    torch.cuda.reset_peak_memory_stats()
    train(model, x, 2, accumulate, optimizer, profile=False)
    assert profile.peak_bytes == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.02)


def test_an_output_that_the_loop_keeps_until_the_next_step_is_an_output(device):
    layer, x = torch.nn.Linear(16, 4096, device=device), torch.randn(256, 16, device=device)
    with js.watch(profile=1) as run:
        for _ in range(3):
            output = layer(x)
            output.sum().backward()
    assert run.profile.at_peak["output"] >= output.nbytes
    assert total(run.profile, "output", "Linear") == 2 * output.nbytes
