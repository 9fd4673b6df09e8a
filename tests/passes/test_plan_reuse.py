"""When a plan is used again, and when it is not: in another process, and for other sizes."""

import pytest
import torch

import jointscope as js
from jointscope.measure import benchmarks
from jointscope.passes.plan import solver
from programs.plans import MIB, allocators_peak, arguments, gradients, residual

pytestmark = pytest.mark.usefixtures("repeatable_plans")


@pytest.fixture
def solves(tmp_path, monkeypatch):
    """Compiles from scratch, with a cache folder of its own, and returns the solutions that this took."""
    monkeypatch.setattr(benchmarks, "cache_folder", lambda: tmp_path)
    found, fastest = [], solver.fastest
    monkeypatch.setattr(solver, "fastest", lambda *given: found.append(fastest(*given)) or found[-1])

    def compile_again(backend="aot_eager", peak=10 * MIB):
        torch.compiler.reset()
        found.clear()
        given = arguments(layers=3)
        planned = js.compile(residual, backend=backend, peak=peak)
        assert allocators_peak(lambda: gradients(planned, given), "cpu") <= peak
        return list(found)

    return compile_again


def test_a_plan_on_disk_is_neither_solved_nor_compiled_again(solves, backend):
    assert solves(backend)
    counts = torch._dynamo.utils.counters["inductor"]
    counts.clear()
    assert not solves(backend)
    assert (counts["fxgraph_cache_hit"], counts["fxgraph_cache_miss"]) == (2 * (backend == "inductor"), 0)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"K", b"J")]
)
def test_a_damaged_plan_is_a_miss_and_the_same_plan_comes_again(solves, tmp_path, damage):
    first = solves()
    (file,) = tmp_path.glob("*.plan")
    file.write_bytes(damage(file.read_bytes()))
    assert solves() == first


def test_a_plan_for_other_costs_or_another_limit_is_a_miss(solves, monkeypatch):
    solves()
    assert solves(peak=11 * MIB)
    monkeypatch.setattr(benchmarks.Benchmarks, "memory_bandwidth", lambda self: 1e9)
    assert solves()


@pytest.mark.parametrize("library", ["mkldnn", "cudnn"])
def test_a_plan_for_another_librarys_kernels_is_a_miss(solves, monkeypatch, library):
    solves()
    monkeypatch.setattr(getattr(torch.backends, library), "enabled", False)
    assert solves()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize(("lengths", "compiles"), [((128, 32, 127, 60), 2), ((32, 40, 128, 100), 3)])
def test_the_limit_holds_for_lengths_in_any_order(backend, lengths, compiles):
    planned = js.compile(residual, backend=backend, peak=10 * MIB)
    weights = arguments(layers=4)[1:]
    torch._dynamo.utils.counters.clear()
    for length in lengths:
        given = torch.randn(32 * length, 32), *weights
        assert allocators_peak(lambda: gradients(planned, given), "cpu") <= 10 * MIB  # noqa: B023
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == compiles


def test_a_refused_size_does_not_bar_smaller_ones():
    planned = js.compile(residual, backend="aot_eager", peak=MIB, dynamic=True)
    with pytest.raises(js.PeakError):
        planned(*arguments(layers=1))
    given = arguments(layers=1, rows=64)
    torch.testing.assert_close(gradients(planned, given), gradients(residual, given))


def test_the_recompile_limit_is_announced_before_it_drops_the_plan():
    planned = js.compile(residual, backend="aot_eager", peak="1GiB", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        planned(*arguments(layers=1, rows=8))
        with pytest.warns(UserWarning, match="will run eagerly, and peak= will not hold"):
            planned(*arguments(layers=1, rows=9))
