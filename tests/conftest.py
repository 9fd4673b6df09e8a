import functools
from types import SimpleNamespace

import pytest
import torch
from torch import distributed
from torch.utils.flop_counter import FlopCounterMode

from browsing import chromium, jupyterlab
from jointscope.measure import benchmarks
from jointscope.passes.plan import program
from jointscope.record.recorder import Recorder
from jointscope.runtime.compile import trial


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    # Dynamo times each frame's guards for its log, and flushes the CPU's caches for that: 25 ms a compile.
    monkeypatch.setattr("torch._dynamo.guards.profile_guard_manager", lambda *args: 0.0, raising=False)
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_cost_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(benchmarks, "cache_folder", lambda: tmp_path_factory.getbasetemp() / "costs")


@pytest.fixture
def repeatable_plans(_own_cost_cache, tmp_path_factory):
    """Whatever the host's load, the planner gets the same times, and the solver stops at its first answer."""
    flops_per_second = {"cpu": 1e11, "cuda": 5e13}
    bytes_per_second = {("cpu", "cpu"): 5e9, ("cuda", "cuda"): 1e12, ("cuda", "cpu"): 5e10}

    def seconds(work, device, rounds):
        with FlopCounterMode(display=False) as counter:
            work()
        return [2e-6 + counter.get_total_flops() / flops_per_second[device.type]]

    def copy_rate(self, to):
        return bytes_per_second[self._device.type, to.type]

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(benchmarks, "cache_folder", lambda: tmp_path_factory.getbasetemp() / "estimates")
        patches.setattr(benchmarks, "timer", SimpleNamespace(seconds=seconds))
        patches.setattr(benchmarks.Benchmarks, "_copy_rate", copy_rate)
        patches.setattr(program, "WORK", 0)
        yield patches


@pytest.fixture
def streams_win(monkeypatch):
    """Whatever the GPU's load, streams="auto" finds its streams faster, also when Python launches them."""

    def measure(way, given, device):
        way(given.restored())
        way = way.way if isinstance(way, trial.WithStrides) else way
        seconds = 1.0 - way.args[0] / 2 if isinstance(way, functools.partial) else 2.0
        return trial.Times(seconds, seconds)

    monkeypatch.setattr(trial, "measure", measure)


@pytest.fixture(autouse=True)
def recorder_faults(monkeypatch):
    """The recorder forgives its own faults. No test may pass thanks to that."""
    faults, note = [], Recorder.note

    def spy(recorder, text):
        if "bug in jointscope" in text:
            faults.append(text)
        note(recorder, text)

    monkeypatch.setattr(Recorder, "note", spy)
    yield faults
    assert not faults


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["aot_eager", "inductor"])
def backend(request):
    return request.param


@pytest.fixture
def group(request, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    library = getattr(request, "param", "gloo")
    distributed.init_process_group(library, f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def address(folder):
    """Of a JupyterLab in the `folder` that the test's module provides."""
    with jupyterlab(folder) as found:
        yield found
