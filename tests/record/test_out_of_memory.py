"""A step that runs out of memory leaves a finding. On the CPU it asks for more than can be addressed."""

import gc
import re
import subprocess
import sys
import weakref
from contextlib import contextmanager
from subprocess import PIPE

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jointscope as js
from jointscope.model.text import byte_size

MIB = 2**20
HUGE = 2**24


def finding_of(run):
    (found,) = (each for each in run.findings if each.code != "graph-break")
    assert found.code == "out-of-memory"
    return found


def outer_product(x):
    column = x.sin()[:1].expand(HUGE)
    table = torch.outer(column, column)
    return table.cos()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_capture_names_the_size(backend, tmp_path):
    run = js.capture(lambda x: outer_product(x), (torch.ones(4, requires_grad=True),), backend=backend)
    found = finding_of(run)
    assert found.severity == "error"
    assert f"on cpu in forward, asking for {byte_size(4 * HUGE**2)}" in found.message
    assert "in chunks" in found.fix
    assert len(run.regions) == 1
    run.save(tmp_path / "run.json.gz")
    assert js.load(tmp_path / "run.json.gz").findings == run.findings


def test_the_line_is_found_inside_compiled_code():
    def step(x):
        column = x[:1].expand(HUGE, 1)
        return column @ column.T

    found = finding_of(js.capture(step, (torch.ones(4, 1),), backend="aot_eager"))
    assert found.source.text == "return column @ column.T"


def test_watch_splits_what_is_alive_and_lets_the_error_go_on():
    def alive():
        with pytest.raises(RuntimeError, match="can't allocate"), js.watch() as run:
            torch.empty(HUGE**2)
        found = finding_of(run)
        assert found.source.text == "torch.empty(HUGE**2)"
        return found.message

    def mebibytes(message, role):
        return float((re.search(rf"{role} ([\d.]+) MiB", message) or (None, 0))[1])

    gc.collect()
    before = alive()  # other tests may have left models behind
    model = nn.Linear(2048, 2048, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2048)).sum().backward()
    optimizer.step()
    logits = torch.empty(6, 4096, 4096)
    _views = [logits[0], logits[1]]
    after = alive()
    assert f"`logits` (f32[6, 4096, 4096]) {byte_size(logits.nbytes)}" in after
    assert "_views" not in after
    for role, expected in {"parameters": 16, "gradients": 16, "optimizer state": 32}.items():
        assert mebibytes(after, role) - mebibytes(before, role) == pytest.approx(expected, abs=1.1)


class Greedy(torch.optim.SGD):
    def step(self):
        torch.empty(HUGE**2)


@pytest.mark.parametrize("phase", ["backward", "the optimizer"])
def test_the_phase(phase):
    x = torch.ones(4, requires_grad=True)
    if phase == "backward":
        x.register_hook(lambda gradient: torch.empty(HUGE**2))
    with pytest.raises(RuntimeError), js.watch() as run:
        x.sum().backward() if phase == "backward" else Greedy([x]).step()
    assert f"in {phase}," in finding_of(run).message


def test_capture_restores_the_state_and_frees_the_tensors():
    model, made = nn.Linear(4, 4), []
    optimizer, before = torch.optim.Adam(model.parameters()), model.weight.clone()

    @torch.compiler.disable
    def rest(hidden):
        made.append(weakref.ref(hidden))
        hidden.sum().backward()
        optimizer.step()
        torch.empty(HUGE**2)

    gc.disable()
    try:
        run = js.capture(lambda x: rest(model(x)), (torch.ones(4),), backend="aot_eager")
        assert made[0]() is None
    finally:
        gc.enable()
    assert "optimizer state" in finding_of(run).message
    assert model.weight.equal(before)
    assert model.weight.grad is None
    assert not optimizer.state


def test_looking_at_a_running_frame_does_not_keep_its_tensors():
    held = torch.ones(4)
    reference = weakref.ref(held)
    run = js.capture(outer_product, (torch.ones(4),), backend="eager")
    del held
    assert reference() is None
    assert finding_of(run)


@pytest.mark.parametrize("only_in_eager", [False, True])
def test_check_stops(only_in_eager):
    def step(x):
        return x.sin() if only_in_eager and torch.compiler.is_compiling() else outer_product(x)

    run = js.check(step, (torch.ones(4, requires_grad=True),), backend="aot_eager")
    assert finding_of(run).severity == "error"
    assert "The gradients were not checked: the step ran out of memory." in run.unchecked


@contextmanager
def room_for(nbytes):
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.get_per_process_memory_fraction()
    limit = torch.cuda.memory_reserved() + nbytes
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before)


def blocks(count, width):
    layers = (
        nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)) for _ in range(count)
    )
    model = nn.Sequential(*layers).cuda()
    model(torch.ones(8, width, device="cuda")).sum().backward()  # allocates cuBLAS's workspaces
    model.zero_grad()
    return model


@pytest.mark.gpu
def test_checkpointing_mends_a_step_whose_activations_dominate(backend):
    model, x = blocks(24, 256), torch.ones(32 * 1024, 256, device="cuda")  # 48 activations of 32 MiB

    def checkpointed(x):
        for at in range(0, len(model), 4):
            x = checkpoint(model[at : at + 4], x, use_reentrant=False)
        return x

    with room_for(1000 * MIB):
        allocated = torch.cuda.memory_allocated()
        found = finding_of(js.capture(model, (x,), backend=backend))
        assert torch.cuda.memory_allocated() < allocated + 16 * MIB
        assert found.severity == "error"
        assert "in forward, asking for 32.0 MiB" in found.message
        assert "activation checkpointing" in found.fix
        js.capture(checkpointed, (x,), backend=backend).assert_clean()


@pytest.mark.gpu
def test_storing_numbers_mends_a_loop_that_keeps_its_graphs():
    model, x = blocks(1, 256), torch.ones(32 * 1024, 256, device="cuda")  # an activation is 32 MiB

    def evaluate(keep):
        losses = []
        for _ in range(40):
            losses.append(keep(model(x).sum()))

    with room_for(500 * MIB):
        with pytest.raises(torch.OutOfMemoryError), js.watch() as run:
            evaluate(lambda loss: loss)
        assert "store .item()" in finding_of(run).fix
        gc.collect()
        evaluate(lambda loss: loss.item())


@pytest.mark.gpu
def test_fused_adam_mends_a_step_whose_optimizer_dominates():
    model, x = blocks(2, 4096), torch.ones(8, 4096, device="cuda")  # 256 MiB

    def train(**options):
        model.zero_grad()
        optimizer = torch.optim.Adam(model.parameters(), **options)
        model(x).sum().backward()
        optimizer.step()

    with room_for(900 * MIB):
        with pytest.raises(torch.OutOfMemoryError), js.watch() as run:
            train()
        found = finding_of(run)
        assert "in the optimizer" in found.message
        assert "optimizer state 512." in found.message
        assert found.source.text == "optimizer.step()"
        assert "fused=True" in found.fix
        gc.collect()
        train(fused=True)


FRAGMENTS = """
import contextlib, torch, jointscope as js

def mebibytes(count):
    return torch.empty(count * 2**20, dtype=torch.uint8, device="cuda")

torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
with contextlib.suppress(torch.OutOfMemoryError), js.watch() as run:
    kept = []
    for _ in range(16):
        mebibytes(60)
        kept.append(mebibytes(32))  # splits the block that was just freed
    mebibytes(200)
print([each.fix for each in run.findings if each.code == "out-of-memory"])
"""


@pytest.mark.gpu
def test_expandable_segments_mend_fragmentation(monkeypatch):
    def fixes():
        return subprocess.check_output([sys.executable, "-c", FRAGMENTS], text=True).strip()

    name, value = re.search(r"Set (\w+)=(\S+) before", fixes()).groups()
    monkeypatch.setenv(name, value)
    assert fixes() == "[]"


@pytest.mark.gpu
def test_ending_another_process_mends_a_full_gpu():
    half = torch.cuda.mem_get_info()[1] // 2
    holds = f"import torch; x = torch.empty({half + MIB}, dtype=torch.uint8, device=0); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", holds], stdin=PIPE, stdout=PIPE) as other:
        assert other.stdout.readline()
        with pytest.raises(torch.OutOfMemoryError), js.watch() as run:
            torch.empty(half, dtype=torch.uint8, device="cuda")
        other.communicate(b"\n")
    assert "by other processes" in finding_of(run).fix
    torch.empty(half, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_error_that_the_loop_catches(phase):
    table = torch.ones(1, device="cuda", requires_grad=True)

    def step(size):
        hidden = torch.ones(16 * MIB, device="cuda")
        row = table.expand(size)
        (row.sin() if phase == "forward" else row[:1] + hidden[:1]).sum().backward()

    with room_for(512 * MIB), js.watch() as run:
        allocated = torch.cuda.memory_allocated()
        for size in (2**30, 4):
            try:
                step(size)
            except torch.OutOfMemoryError:
                continue
        assert torch.cuda.memory_allocated() < allocated + MIB
    found = finding_of(run)
    assert found.severity == "warning"
    assert f"in {phase}, asking for 4.00 GiB" in found.message
    assert "`hidden`" in found.message
    assert "backward()" in found.source.text


@pytest.mark.gpu
def test_no_finding_for_the_errors_that_cudnn_catches():
    conv, x = nn.Conv2d(64, 64, 5).cuda(), torch.ones(32, 64, 125, 125, device="cuda")
    failures = torch.cuda.memory_stats()["num_ooms"]
    with room_for(300 * MIB), torch.backends.cudnn.flags(enabled=True, benchmark=True), js.watch() as run:
        conv(x)
    assert torch.cuda.memory_stats()["num_ooms"] > failures, "cuDNN's search asked for no large workspace"
    assert "out-of-memory" not in [each.code for each in run.findings]
