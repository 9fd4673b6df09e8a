"""What js.compile(peak=...) tells its user: the plan, warnings and errors."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import jointscope as js
from jointscope.measure import benchmarks
from jointscope.runtime.compile import planner
from programs.plans import MIB, arguments, gradients, residual

pytestmark = pytest.mark.usefixtures("repeatable_plans")


def test_the_plan_can_be_read_and_saved(tmp_path):
    run = js.capture(js.compile(residual, backend="aot_eager", peak="20MiB"), arguments())
    (region,) = run.regions
    plan = region.plan
    assert plan.measured_bytes == pytest.approx(plan.predicted_bytes, rel=0.01)
    assert plan.measured_seconds > 0
    assert all(each.reason.startswith("the plan keeps") for each in region.saved if each.nbytes > MIB)
    assert all(each.reason.startswith("the plan recomputes") for each in region.recomputed)
    assert region.activation_bytes == sum(each.nbytes for each in plan.choices if each.action == "keep")
    assert "The plan for 20.0 MiB keeps" in repr(region.saved_table())
    run.save(tmp_path / "run.gz")
    assert js.load(tmp_path / "run.gz").regions[0].plan == plan


def test_a_second_try_leaves_one_region_with_the_users_names(backend, monkeypatch):
    monkeypatch.setattr(planner, "_MARGIN", -0.3)  # so that the first try is over the limit
    monkeypatch.setattr(planner, "_TRIES", 1)
    given, planned = arguments(layers=3), js.compile(residual, backend=backend, peak="12MiB")
    with js.watch() as run:
        torch.testing.assert_close(gradients(planned, given), gradients(residual, given))
    (region,) = run.regions
    assert region.plan.compiles == 2
    assert "weights[0]" in {node.label for node in region.joint.nodes}


def test_it_says_that_the_limit_is_for_each_region():
    def broken(x, *weights):
        x = F.gelu(x @ weights[0])
        torch._dynamo.graph_break()
        return F.gelu(x @ weights[1]).sum()

    with pytest.warns(UserWarning, match="limits each by itself"):
        run = js.capture(
            js.compile(broken, backend="aot_eager", peak="1GiB", dynamic=True), arguments(layers=1)
        )
    assert [each.partition(" ")[2][:9] for each in run.unchecked] == ["limits ea"]


def test_a_recompile_and_inference_bring_no_warning():
    planned = js.compile(residual, backend="aot_eager", peak="1GiB")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This step has several")
        for given in (arguments(layers=1), arguments(layers=1, rows=8)):
            torch.testing.assert_close(gradients(planned, given), gradients(residual, given))
        torch.compiler.reset()
        planned(*given)
        with torch.no_grad():
            torch.testing.assert_close(planned(*given), residual(*given))


def test_an_op_is_measured_once_and_a_damaged_cache_is_measured_again(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmarks, "cache_folder", lambda: tmp_path)

    def files():
        js.capture(js.compile(residual, backend="aot_eager", peak="1GiB"), arguments(layers=2))
        return {path: path.read_text() for path in tmp_path.glob("*.json")}

    first = files()
    assert len(first) > 2
    assert files() == first
    for path in first:
        path.write_text("{")
    assert "{" not in files().values()


def test_an_op_that_cannot_be_timed_for_lack_of_memory_brings_a_warning(tmp_path, monkeypatch):
    def full(layout):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(benchmarks, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(benchmarks._Layout, "make", full)
    given, planned = arguments(layers=1), js.compile(residual, backend="aot_eager", peak="1GiB")
    with pytest.warns(UserWarning, match="no memory to time aten.mm"):
        torch.testing.assert_close(gradients(planned, given), gradients(residual, given))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"peak": "1.2 gigs"}, "1.2GiB"),
        ({"peak": 0.5}, "number of bytes"),
        ({"peak": True}, "number of bytes"),
        ({"peak": "1GiB", "partition": "ordered"}, "chooses the partition"),
        ({"peak": "1GiB", "saved": lambda each: None}, "policy"),
        ({"peak": "1GiB", "streams": "auto"}, "streams="),
        ({"peak": "1GiB", "mode": "reduce-overhead"}, "cudagraph trees"),
    ],
)
def test_bad_options_name_the_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        js.compile(residual, **options)


def test_a_run_with_a_plan_has_one_measured_peak(device):
    calls, planned = [], js.compile(residual, backend="aot_eager", peak="1GiB")

    def loss(output):
        """Its first call allocates more, as cuBLAS does for its workspace."""
        torch.empty(0 if calls else 64 * MIB, dtype=torch.uint8, device=device)
        calls.append(1)
        return output

    run = js.capture(planned, arguments(device, layers=1), loss=loss)
    assert run.peak_bytes == run.memory.measured_bytes == run.regions[0].plan.measured_bytes < 64 * MIB
