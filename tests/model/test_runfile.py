import gzip
import json
import os
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

import jointscope as js
from programs.small import FusedLoss, Net, leaf
from programs.triton_kernels import Cube

SAMPLES = Path(__file__).parents[1] / "samples"
ATTRIBUTES = "regions functions cudagraphs findings unchecked peak_bytes torch_version device"


@pytest.fixture(scope="module")
def run():
    model = Net()
    return js.capture(
        lambda x: FusedLoss.apply(Cube.apply(model(x))), (leaf(4, 8),), backend="aot_eager", dynamic=True
    )


@pytest.fixture
def saved(run, tmp_path):
    run.save(tmp_path / "step.json.gz")
    return tmp_path / "step.json.gz"


def rewrite(path, change):
    document = json.loads(gzip.decompress(path.read_bytes()))
    change(document)
    path.write_bytes(gzip.compress(json.dumps(document).encode()))


def test_a_run_comes_back_whole(run, saved):
    loaded = js.load(saved)
    assert run.functions[0].kernels
    assert run.findings
    for name in ATTRIBUTES.split():
        assert getattr(loaded, name) == getattr(run, name)
    assert loaded.regions[0].joint.to_dot() == run.regions[0].joint.to_dot()


def test_no_tensor_data_is_saved(tmp_path):
    x = torch.full((3,), 1234.5, requires_grad=True)
    js.capture(torch.sin, (x,), backend="aot_eager").save(tmp_path / "run")
    assert b"1234.5" not in gzip.decompress((tmp_path / "run").read_bytes())


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*.json.gz")), ids=lambda path: path.name)
def test_a_sample_of_each_format_version_opens_whole(sample, tmp_path):
    run = js.load(sample)
    assert all(getattr(run, name) for name in ATTRIBUTES.split())
    assert run.regions[0].joint.to_svg()
    assert run.cudagraphs.nodes
    run.save(tmp_path / "again")
    old, new = (
        json.loads(gzip.decompress(path.read_bytes()))["run"] for path in (sample, tmp_path / "again")
    )
    assert new == old


def test_the_current_format_version_has_a_sample(saved):
    version = json.loads(gzip.decompress(saved.read_bytes()))["version"]
    assert (SAMPLES / f"version-{version}.json.gz").exists()


def test_loading_and_drawing_do_not_import_torch(saved):
    script = (
        "import sys, jointscope as js; run = js.load(sys.argv[1]); repr(run); run._repr_html_();"
        "run.regions[0].joint.show(); run.cudagraphs.show(); assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script, saved]).returncode == 0


def test_a_failed_save_keeps_the_old_file(run, saved, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    saved.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        run.save(saved)
    assert [(path, path.read_bytes()) for path in saved.parent.iterdir()] == [(saved, b"earlier")]


@pytest.mark.parametrize("target", ["missing/run.gz", "."])
def test_saving_nowhere_says_so(run, tmp_path, target):
    with pytest.raises(OSError, match="a folder that exists"):
        run.save(tmp_path / target)


@pytest.mark.parametrize("kept", [0.001, 0.5, 0.9999])
def test_a_truncated_file(saved, kept):
    data = saved.read_bytes()
    saved.write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(js.RunFileError, match="truncated"):
        js.load(saved)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"{}",
        b"PK\3\4",
        *map(gzip.compress, [b"\xff\xfe\0", b"[1]", b'{"traceEvents": []}', b"[" * 100_000]),
    ],
    ids=lambda data: str(len(data)),
)
def test_a_foreign_file(saved, data):
    saved.write_bytes(data)
    with pytest.raises(js.RunFileError, match="not a jointscope run file"):
        js.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.update(version=99), "version 99.*Upgrade"),
        (lambda file: file.update(version="one"), "damaged"),
        (lambda file: file["run"].pop("device"), "damaged.*device"),
        (lambda file: file["run"].update(surprise=1), "damaged"),
        (lambda file: file["run"]["regions"][0].update(calls="often"), "damaged.*often"),
        (lambda file: file["run"]["findings"][0].update(severity="<b>"), "damaged"),
    ],
)
def test_a_newer_or_damaged_file(saved, change, message):
    rewrite(saved, change)
    with pytest.raises(js.RunFileError, match=message):
        js.load(saved)


def test_a_file_that_unpacks_past_the_limit_is_refused(saved):
    with pytest.raises(js.RunFileError, match=r"1,000 bytes.*max_bytes"):
        js.load(saved, max_bytes=1000)
    saved.write_bytes(gzip.compress(bytes(2**24)) * 1024)  # 16 GiB
    with pytest.raises(js.RunFileError, match="268,435,456 bytes"):
        js.load(saved)


@pytest.mark.parametrize("write", [js.Run.save, js.Run.to_html])
def test_saving_keeps_a_files_mode(run, saved, write):
    saved.chmod(0o600)
    write(run, saved)
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600


def test_saving_writes_into_a_fifo_and_leaves_it_one(run, saved, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    run.save(fifo)
    assert fifo.is_fifo()
    assert os.read(reader, 2**16) == saved.read_bytes()
    os.close(reader)


def show_within(path, kib, *options):
    command = [sys.executable, "-m", "jointscope", "show", str(path), *options]
    limited = ["sh", "-c", f'ulimit -v {kib} && exec "$@"', "sh", *command]
    return subprocess.run(limited, capture_output=True, text=True)


def test_a_small_run_opens_in_little_memory(saved):
    assert show_within(saved, 250_000).returncode == 0


@pytest.mark.parametrize(
    ("item", "options", "cause"),
    [
        (b"{},", [], "mostly brackets"),
        (b"[],", [], "mostly brackets"),
        (b'"ab",', ["--max-bytes", "9000000"], "more than the limit"),
        (b'"ab",', [], "not enough memory"),
    ],
)
def test_a_file_that_would_exhaust_memory_gets_one_line_and_status_2(item, options, cause, tmp_path):
    (path := tmp_path / "run.gz").write_bytes(gzip.compress(b"[" + item * 10_000_000 + b"0]", 1))
    done = show_within(path, 250_000, *options)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr


@pytest.mark.parametrize("item", ['{{"{:06x}":0}},', '[["{:018x}"]],', '"\u0100",', "1.5,"])
def test_the_worst_files_within_the_limits_take_under_30_times_their_size(item, tmp_path):
    text = f"[{''.join(map(item.format, range(200_000)))}0]".encode()
    (path := tmp_path / "run.gz").write_bytes(gzip.compress(text, 1))
    tracemalloc.start()
    with pytest.raises(js.RunFileError, match="Open a file that"):
        js.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * len(text)
