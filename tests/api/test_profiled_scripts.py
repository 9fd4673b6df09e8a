"""`jointscope record --profile` on unchanged training scripts."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import jointscope as js
from programs.profiled import flops_by
from programs.ranks import torchrun
from programs.train_on_ranks import WIDTH, Net

PROGRAMS = Path(__file__).parents[1] / "programs"
WEIGHTS = sum(each.nbytes for each in Net().parameters())
LINEARS = [f"layers.{at}.{name}" for at in range(2) for name in ("up", "down")]


def record(folder, script, *arguments, ranks=0):
    launcher = torchrun(ranks) if ranks else []
    command = ["-m", "jointscope", "record", "--profile", "-o", folder / "run.json.gz", PROGRAMS / script]
    subprocess.run(
        [sys.executable, *launcher, *command, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=300,
    )
    return [js.load(each) for each in sorted(folder.glob("run*.json.gz"))]


def sent(profile):
    totals = Counter()
    for each in profile.collectives:
        totals[each.op, each.phase] += each.nbytes
    return totals


@pytest.mark.full
@pytest.mark.parametrize("how", ["ddp", "fsdp", "tp"])
def test_two_gloo_ranks(how, tmp_path):
    runs = record(tmp_path, "train_on_ranks.py", how, ranks=2)
    assert [run.rank for run in runs] == [0, 1]
    activations = 512 * WIDTH * 4
    expected = {
        "ddp": {("all_reduce", "backward"): WEIGHTS},
        "fsdp": dict.fromkeys(
            [("all_gather", "forward"), ("all_gather", "backward"), ("reduce_scatter", "backward")], WEIGHTS
        ),
        "tp": dict.fromkeys([("all_reduce", "forward"), ("all_reduce", "backward")], 2 * activations),
    }
    for run in runs:
        profile = run.profile
        assert not run.unchecked
        assert sent(profile) == expected[how]
        assert all(0 <= each.exposed_seconds <= each.seconds and each.seconds for each in profile.collectives)
        flops = flops_by(profile, lambda span: span.module.removeprefix("module."))
        assert flops == dict.fromkeys(LINEARS, 3 * 2 * 512 * 4 * WIDTH**2 // (2 if how == "tp" else 1))
        assert profile.at_peak["optimizer"] == pytest.approx(
            2 * WEIGHTS / (1 if how == "ddp" else 2), rel=0.01
        )
        assert profile.at_peak["other"] < 0.05 * profile.peak_bytes


@pytest.mark.gpu
def test_nccl_on_one_rank(tmp_path):
    (run,) = record(tmp_path, "train_on_ranks.py", "ddp", "cuda", ranks=1)
    assert sent(run.profile) == {("all_reduce", "backward"): WEIGHTS}


@pytest.mark.full
def test_trainer_with_lora_and_accumulation(tmp_path):
    (run,) = record(tmp_path, "train_with_trainer.py", tmp_path, "aot_eager")
    profile = run.profile
    forward = Counter(span.module for span in profile.spans if span.flops and span.phase == "forward")
    assert {count > 0 and count % 3 for count in forward.values()} == {0}
    assert any("layers.1.self_attn.q_proj.lora_A" in name for name in forward)
    assert profile.by("phase")["optimizer"] > 0
    assert profile.timed_steps == 3
    adapters = 2 * 2 * 2 * 8 * 64 * 4
    assert 2 * adapters <= profile.at_peak["optimizer"] < 2.5 * adapters
    assert "unused-output" in {each.code for each in run.findings}
