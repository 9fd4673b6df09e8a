import pytest
import torch

from browsing import chromium
from jointscope.measure import benchmarks
from jointscope.record.recorder import Recorder


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_cost_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(benchmarks, "cache_folder", lambda: tmp_path_factory.getbasetemp() / "costs")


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


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched
