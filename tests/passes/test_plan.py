"""js.compile(peak=...), against the allocator and against eager."""

import random

import pytest
import torch
import torch.nn.functional as F
import torchvision

import jointscope as js
from jointscope.fx.kernels import Kernels
from jointscope.measure import benchmarks
from jointscope.measure.costs import CostModel
from jointscope.passes.plan import collect, hoisting, solver
from options import share
from programs import real_models
from programs.partition import random_program, results
from programs.plans import MIB, allocators_peak, arguments, gradients, residual

pytestmark = pytest.mark.usefixtures("repeatable_plans")


def matmul_workspace(device):
    """What cuBLAS allocates for each call: nothing on torch 2.11, and up to 32 MiB on 2.16."""
    x = torch.ones(128, 128, device=device)
    return allocators_peak(lambda: x @ x, device) - x.nbytes


def assert_fits(mib, device, backend):
    mib += matmul_workspace(device) / MIB
    given, planned = arguments(device), js.compile(residual, backend=backend, peak=f"{mib}MiB")
    assert allocators_peak(lambda: gradients(planned, given), device) < mib * MIB
    torch.testing.assert_close(gradients(planned, given), gradients(residual, given))


def test_a_step_of_36_mib_fits_under_10(device, backend, repeatable_plans):
    """With real times and the solver's real clock. They decide which plan it is, but not whether it fits."""
    repeatable_plans.undo()
    assert_fits(10, device, backend)


@pytest.mark.parametrize(("seed", "mib"), [(70, 10), (2, 8.5), (5, 8.5)])
def test_it_fits_with_noisy_times_and_where_fusion_undoes_the_plan(backend, seed, mib, monkeypatch):
    """With seed 70, the lowest plan has 8.1 MiB, and 11.2 once Inductor has fused all that it can."""

    def noisy(self, what, measure):
        factor = 4 ** random.Random(f"{seed}{what}").uniform(-1, 1)
        return factor * 1e10 if what == "memory" else (factor * 1e-3, 0)

    monkeypatch.setattr(benchmarks.Benchmarks, "_cached", noisy)
    assert_fits(mib, "cpu", backend)


def test_attention_that_nothing_reads_is_not_recomputed(monkeypatch):
    def attend(x, weight):
        x = (x @ weight).sin()
        return F.scaled_dot_product_attention(x @ weight, x, x).sin().sum()

    def wasteful(problem, room, fastest=solver.fastest):
        found = fastest(problem, room)
        found.recomputed[-1] += (
            at for at, its in enumerate(problem.values) if "attention" in its.signature[1]
        )
        return found

    monkeypatch.setattr(solver, "fastest", wasteful)
    given = torch.randn(2, 2, 64, 16), torch.randn(16, 16, requires_grad=True)
    (region,) = js.capture(js.compile(attend, backend="aot_eager", peak=2**30), given).regions
    attention = [node.op for node in region.backward.nodes if "attention" in node.op]
    assert ["backward" in each for each in attention] == [True]


def test_with_room_for_all_nothing_is_recomputed():
    (region,) = js.capture(js.compile(residual, backend="aot_eager", peak=2**30), arguments()).regions
    assert {each.action for each in region.plan.choices} == {"keep"}
    assert (region.recomputed, region.plan.added_seconds) == ((), 0)


@pytest.mark.full
def test_swiglu_in_bfloat16_is_not_charged_for_float32_values_that_inductor_fuses_away(device):
    def gated(x, *weights):
        for gate, up, down in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
            x = x + (F.silu(x @ gate) * (x @ up)) @ down
        return x.float().square().mean()

    shapes = [(32, 128), (32, 128), (128, 32)] * 3
    weights = ((torch.randn(shape, device=device) / 16).bfloat16().requires_grad_() for shape in shapes)
    given, plain = (torch.randn(4096, 32, device=device).bfloat16(), *weights), torch.compile(gated)
    planned = js.compile(gated, peak=int(1.3 * allocators_peak(lambda: gradients(plain, given), device)))
    assert {each.action for each in js.capture(planned, given).regions[0].plan.choices} == {"keep"}
    for found, expected in zip(gradients(planned, given), gradients(gated, given), strict=True):
        assert torch.dist(found, expected) < 0.02 * expected.norm()


def test_the_error_names_a_peak_that_can_be_reached(device, backend):
    given = arguments(device, layers=3)
    with pytest.raises(
        js.PeakError, match=r"(?s)The lowest peak.*float32\[4096, 128\] at plans.py"
    ) as caught:
        js.compile(residual, backend=backend, peak="1MiB")(*given)
    lowest = caught.value.lowest_bytes
    planned = js.compile(residual, backend=backend, peak=lowest)
    assert MIB < allocators_peak(lambda: gradients(planned, given), device) <= 1.01 * lowest
    torch.testing.assert_close(gradients(planned, given), gradients(residual, given))


@pytest.mark.parametrize("seed", share(range(24), 4))
def test_a_random_program_keeps_its_results_under_the_lowest_peak(seed):
    """Views, mutation, dropout and checkpoints; every other one with dynamic shapes."""
    program, text = random_program(seed)
    options = {"backend": "aot_eager", "dynamic": bool(seed % 2)}
    with pytest.raises(js.PeakError) as caught:
        results(js.compile(program, peak=1024, **options), 64)
    planned = js.compile(program, peak=int(1.1 * caught.value.lowest_bytes), **options)
    for rows in (64, 24)[: 1 + seed % 2]:
        torch.testing.assert_close(
            results(planned, rows), results(program, rows), atol=1e-3, rtol=1e-3, msg=text
        )


@pytest.mark.parametrize("seed", [7, 12, 49, 80, 84])  # of the first 100, those in which something moves
def test_a_random_program_keeps_its_results_when_all_that_may_move_up_does(seed, monkeypatch):
    def hoist_as_if_fused(kernels):
        hoisting.hoist(Kernels(kernels.nodes[0][0].graph.owning_module, CostModel(torch.device("cpu")), True))

    monkeypatch.setattr(collect, "hoist", hoist_as_if_fused)
    monkeypatch.setattr(hoisting, "_saves_memory", lambda *_: True)
    program, text = random_program(seed)
    planned = js.compile(program, peak="1GiB", backend="aot_eager", dynamic=bool(seed % 2))
    torch.testing.assert_close(results(planned, 64), results(program, 64), atol=1e-3, rtol=1e-3, msg=text)


def chain(x, weight):
    for _ in range(3):
        x = (x @ weight).tanh()
    return x.sum()


def compile_at_lowest_peak(fn, *given):
    with pytest.raises(js.PeakError) as caught:
        js.compile(fn, backend="aot_eager", peak=1024)(*given)
    return js.compile(fn, backend="aot_eager", peak=1.05 * caught.value.lowest_bytes)


@pytest.mark.parametrize("rows", [1, 1024])
def test_the_caller_may_write_to_an_output_and_retain_the_graph(rows):
    def both(x, weight):
        shift = (x @ weight).view(-1, rows, 128).mean(0)
        return chain(x + shift, weight), shift.view(2, -1)

    def gradient(fn):
        loss, shift = fn(*given)
        shift.mul_(3)
        return [torch.autograd.grad(loss, given[1], retain_graph=each) for each in (True, False)]

    given = torch.randn(1024, 128), (torch.randn(128, 128) / 11).requires_grad_()
    torch.testing.assert_close(
        gradient(compile_at_lowest_peak(both, *given)), gradient(both), atol=1e-3, rtol=1e-3
    )


def test_hooks_around_the_call_still_see_every_step():
    seen, given = [], (torch.randn(64, 8), torch.randn(8, 8, requires_grad=True))
    planned = js.compile(chain, backend="aot_eager", peak="1GiB")
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: seen.append(1) or t.detach().numpy(), torch.from_numpy
    ):
        torch.testing.assert_close(gradients(planned, given), gradients(chain, given))
        seen.clear()
        planned(*given)
    assert seen


def test_a_size_from_data_brings_a_warning_and_a_complex_scalar_no_crash():
    given = torch.randn(64, 8), torch.randn(8, 8, requires_grad=True)
    planned = js.compile(
        lambda x, w: (chain(x[x[:, 0] > -9], w) * 1j).abs(), backend="aot_eager", peak="1MiB", fullgraph=True
    )
    with pytest.warns(UserWarning, match="depends on the values"):
        assert js.capture(planned, given).regions[0].plan


def test_recomputed_dropout_draws_the_same_numbers(device):
    def dropped(x, *weights):
        for weight in weights:
            x = F.dropout(x @ weight, 0.2).tanh()
        return x.sum()

    given = (
        torch.randn(4096, 64, device=device),
        *(torch.randn(64, 64, device=device, requires_grad=True) for _ in range(5)),
    )
    found = []
    for peak in (None, 7 * MIB + matmul_workspace(device)):
        torch.manual_seed(0)
        found.append(gradients(js.compile(dropped, peak=peak), given))
    torch.testing.assert_close(*found, atol=1e-2, rtol=1e-3)


def test_compression_is_a_choice_only_when_it_is_asked_for():
    def costly(x, *weights):
        for weight in weights:
            x = (x @ weight).tanh_()
        return x.sum()

    given = torch.randn(1024, 512), *((torch.randn(512, 512) / 22).requires_grad_() for _ in range(2))
    given = (*given, *given[1:] * 5)

    def actions(**options):
        run = js.capture(js.compile(costly, backend="aot_eager", peak="24MiB", **options), given)
        assert run.regions[0].plan.measured_bytes <= 24 * MIB
        return {each.action for each in run.regions[0].plan.choices}

    assert actions() == {"keep", "recompute"}
    assert "compress" in actions(saved=js.hooks.bf16)


@pytest.mark.gpu
def test_what_is_slow_to_recompute_is_offloaded_also_in_a_cuda_graph():
    def costly(x, weight):
        for _ in range(8):
            x = (x @ weight).tanh()
        return x.sum()

    given = (
        torch.randn(1024, 8192, device="cuda"),
        (torch.randn(8192, 8192, device="cuda") / 90).requires_grad_(),
    )
    planned = js.compile(costly, peak="1GiB")
    planned = js.compile(
        costly, peak=int(js.capture(planned, given).regions[0].plan.predicted_bytes - 64 * MIB)
    )
    plan = js.capture(planned, given).regions[0].plan
    assert "offload" in {each.action for each in plan.choices}
    assert plan.measured_bytes <= 1.03 * plan.limit_bytes
    graphed = js.graphed(lambda: gradients(planned, given))
    for step in [lambda: gradients(planned, given), *[graphed] * 4]:
        given[0].normal_()
        torch.testing.assert_close(step(), gradients(costly, given), atol=1e-2, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_a_real_model_fits_with_gradients_as_close_as_inductors(name):
    model, given, _ = (
        real_models.gpt2("cuda", 3, 256, 16, 512)
        if name == "gpt2"
        else (torchvision.models.resnet18().cuda(), None, None)
    )
    model, given = (
        (model.transformer.eval(), given)
        if name == "gpt2"
        else (model, (torch.randn(64, 3, 128, 128).cuda(),))
    )

    def step(forward):
        output = forward(*given)
        output = getattr(output, "last_hidden_state", output)
        return torch.autograd.grad(output[..., ::2].sin().sum(), list(model.parameters()))

    def error(forward):
        return torch.dist(
            *(torch.cat([each.flatten() for each in step(fn)]) for fn in (forward, model))
        ).item()

    plain = torch.compile(model)
    limit = int(0.75 * allocators_peak(lambda: step(plain), "cuda"))
    planned = js.compile(model, peak=limit)
    assert allocators_peak(lambda: step(planned), "cuda") <= 1.03 * limit
    assert error(planned) <= 2 * error(plain)
