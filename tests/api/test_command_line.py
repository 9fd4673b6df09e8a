import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import jointscope as js
from jointscope.__main__ import main
from options import share
from programs.ranks import torchrun

RECORDED = Path(__file__).parents[2] / "notebooks/recorded"
CLEAN, RACY = (str(RECORDED / f"{name}.json.gz") for name in ("healthy", "fan_out"))
SCRIPT = """
import os, signal, sys, time, torch, sibling
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(3, requires_grad=True)).sum().backward()
os.chdir("/")
print(__name__, sys.argv[1:], flush=True)
exec(sys.argv[1])
"""
TWO_RANKS = """
import torch, torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 32), torch.nn.Linear(32, 8)

    def forward(self, x):
        hidden = self.up(x).tanh()
        if RANK == 1:
            print("planted")
        return self.down(hidden).sum(), all_reduce(hidden.detach().mean(), "sum", dist.group.WORLD) / 2

dist.init_process_group("gloo")
RANK = dist.get_rank()
model = torch.compile(torch.nn.parallel.DistributedDataParallel(Model()), backend="aot_eager")
for _ in range(2):
    model(torch.ones(4, 8))[0].backward()
dist.destroy_process_group()
"""


def recording(folder, then, through=("-m", "jointscope", "record", "-o", "run.gz")):
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code/sibling.py").touch()
    (folder / "code/train.py").write_text(SCRIPT)
    command = [sys.executable, *through, "code/train.py", then, "-o", "--help"]
    return subprocess.Popen(command, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


@pytest.mark.parametrize(
    ("then", "status"),
    share(
        [
            ("pass", 0),
            ("import atexit, pickle; f = type('f', (), {}); atexit.register(pickle.dumps, f)", 0),
            ("1 / 0", 1),
            ("sys.exit(7)", 7),
        ],
        2,
    ),
)
def test_record_runs_a_script_as_python_does_and_keeps_the_run(tmp_path, then, status):
    process = recording(tmp_path, then)
    out, errors = process.communicate()
    assert (out, process.returncode) == (f"__main__ [{then!r}, '-o', '--help']\n", status)
    assert ("Error" in errors) == (status == 1)
    assert js.load(tmp_path / "run.gz").regions[0].backward


@pytest.mark.parametrize("number", share([signal.SIGINT, signal.SIGTERM], 1))
def test_record_keeps_the_run_of_a_script_that_is_stopped(tmp_path, number):
    def status(**how):
        process = recording(tmp_path, "time.sleep(100)", **how)
        process.stdout.readline()
        process.send_signal(number)
        process.communicate()
        return process.returncode

    # With tabulate installed, torch's exit hook makes Python forget an interrupt and exit with 1.
    assert status() == status(through=()) != 0
    assert js.load(tmp_path / "run.gz").regions[0].calls == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["record", "-o", "no/such/folder/run.gz", __file__], "a folder that exists"),
        (["record", "-o", "run.gz", "missing.py"], "no script missing.py"),
        (["record", "-o", "run.gz", "-m", "no_such_module"], "no script no_such_module"),
        (["record", "-o", "train", "train"], "Will not save a run over"),
        (["record", "-o", "train.py", __file__], "Will not save a run over"),
        (["show", __file__], "not a jointscope run file"),
        (["show", CLEAN, "-o", "run.json.gz"], "ends in .html"),
        (["check", CLEAN, "--ignore", "graph-brake"], "Did you mean 'graph-break'"),
        (["diff", CLEAN, "missing.gz"], "missing.gz"),
    ],
)
def test_bad_arguments_get_one_line(arguments, cause, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert main(arguments) == 2
    assert cause in capsys.readouterr().err


def test_check_and_diff_answer_with_their_status(capsys):
    assert main(["check", CLEAN]) == 0
    assert main(["check", CLEAN, RACY]) == 1
    assert "[stream-race]" in capsys.readouterr().out
    assert main(["check", RACY, "--ignore", "stream-race", "--ignore", "stream-ignored"]) == 0
    assert [main(["diff", CLEAN, each, "--exit-code"]) for each in (CLEAN, RACY)] == [0, 1]


def test_reading_commands_import_no_torch(tmp_path):
    page = str(tmp_path / "run.html")
    calls = [["show", RACY], ["show", RACY, "-o", page], ["diff", CLEAN, RACY], ["check", CLEAN]]
    script = "import sys; from jointscope.__main__ import main\n"
    script += f"sys.exit(sum(map(main, {calls})) or 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(repr(js.load(RACY)))
    assert "<main>" in Path(page).read_text()


@pytest.mark.full
def test_diff_finds_a_break_on_one_of_two_ranks(tmp_path, capsys):
    (tmp_path / "train.py").write_text(TWO_RANKS)
    command = [sys.executable, *torchrun(2), "-m", "jointscope", "record", "-o", "run.json.gz", "train.py"]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300
    )
    files = [str(tmp_path / f"run.rank{rank}.json.gz") for rank in (0, 1)]
    first, second = map(js.load, files)
    assert (first.rank, second.rank) == (0, 1)

    found = js.diff(first, second)
    assert [(each.code, each.source.text) for each in found.new_findings] == [
        ("graph-break", 'print("planted")')
    ]
    assert not found.gone_findings
    assert [each.a is None for each in found.regions] == [False, True]
    assert main(["diff", *files]) == 0
    assert 'print("planted")' in capsys.readouterr().out

    for graph in (first.regions[0].dynamo, first.regions[0].forward):
        assert {node.op.split(".")[1] for node in graph.nodes if node.is_collective} >= {"all_reduce"}
        assert "octagon" in graph.to_dot()


@pytest.mark.full
def test_ranks_that_no_torchrun_started_keep_their_own_files(tmp_path):
    script = "import sys, torch.distributed as dist\n"
    script += (
        f"dist.init_process_group('gloo', 'file://{tmp_path}/store', rank=int(sys.argv[1]), world_size=2)\n"
    )
    (tmp_path / "train.py").write_text(script + "dist.barrier()\ndist.destroy_process_group()")
    command = [sys.executable, "-m", "jointscope", "record", "-o", "run.gz", "train.py"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank], cwd=tmp_path, env=env) for rank in "01"]
    assert [each.wait(timeout=120) for each in ranks] == [0, 0]
    assert {path.name: js.load(path).rank for path in tmp_path.glob("*.gz")} == {
        "run.gz": 0,
        "run.rank1.gz": 1,
    }


@pytest.mark.parametrize(
    ("argument", "is_kept"), share([("--typo", True), ("--help", True), ("--skip", False)], 1)
)
def test_a_script_that_stops_before_it_compiles_leaves_the_earlier_run(tmp_path, argument, is_kept):
    script = "import argparse\nparser = argparse.ArgumentParser()\n"
    script += "parser.add_argument('--skip', action='store_true')\nparser.parse_args()"
    (tmp_path / "train.py").write_text(script)
    (output := tmp_path / "run.gz").write_bytes(Path(CLEAN).read_bytes())
    command = [sys.executable, "-m", "jointscope", "record", "-o", "run.gz", "train.py", argument]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 * (argument == "--typo")
    assert bool(js.load(output).regions) == ("jointscope: kept" in done.stderr) == is_kept
