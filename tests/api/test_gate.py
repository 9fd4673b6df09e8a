"""assert_no_worse, `check --baseline`, and what `ignore` accepts."""

from dataclasses import replace

import pytest
import torch

import jointscope as js
from jointscope.__main__ import main
from jointscope.model.profile import Allocation, Profile, Span
from jointscope.model.records import Finding, Run, Source

OWN = Source("/project/transformers_demo/src/model.py", 12, "forward", "print(x)")
CALL = Source("/project/transformers_demo/src/train.py", 30, "step", "model(x)")
LIBRARY = Source("/project/.venv/lib/site-packages/transformers/models/moe.py", 7, "forward", "x.item()")


def finding(code="graph-break", severity="warning", source=OWN, inside=None):
    return Finding(code, severity, "", source, "", inside=inside)


def run(*findings, device="cpu", **fields):
    record = Run("2.11", device, findings=findings, **fields)
    return js.Run(lambda: record)


def profile(seconds=1.0, nbytes=100):
    return Profile(seconds, spans=(Span("mm", 0.0, seconds),), allocations=(Allocation(nbytes, "saved"),))


def is_worse(now, baseline, **options):
    try:
        now.assert_no_worse(baseline, **options)
    except AssertionError:
        return True
    return False


def capture(fn):
    return js.capture(fn, (torch.randn(64, 64, requires_grad=True),), backend="aot_eager")


def whole(x):
    return x.sin().cos().sum()


def broken(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y.cos().sum()


def eager_loop(x):
    for _ in range(2):
        x = torch.compiler.disable(torch.sin)(x)
    return x.sum()


def test_a_new_break_fails_and_mending_one_passes(tmp_path, capsys):
    good, bad = capture(whole), capture(broken)
    with pytest.raises(
        AssertionError, match=r"(?s)new: warning \[graph-break\].*2 regions, and the baseline 1"
    ):
        bad.assert_no_worse(good, tolerance=1)
    assert not is_worse(good, bad, tolerance=1)
    assert not is_worse(bad, bad)
    assert not is_worse(bad, good, tolerance=1, ignore="test_gate.py")
    assert not is_worse(good, capture(eager_loop), tolerance=1)  # it has more regions
    good.save(files := tmp_path / "good")
    bad.save(tmp_path / "bad")
    assert is_worse(bad, files)
    assert main(["check", str(tmp_path / "bad"), "--baseline", str(files)]) == 1
    assert main(["check", str(tmp_path / "bad"), "--baseline", str(tmp_path / "bad")]) == 0
    assert "bad: no worse than" in capsys.readouterr().out
    assert main(["check", str(files), "--time"]) == main(["check", str(files), "--baseline", "missing"]) == 2


def test_more_regions_fail_without_a_finding():
    (region,) = capture(whole)._current().regions
    assert is_worse(run(regions=(region, region)), run(regions=(region,)))


@pytest.mark.parametrize(
    ("now", "before", "expected"),
    [
        ([finding(source=replace(OWN, line=99))], [finding()], False),
        ([finding(), finding()], [finding()], True),
        ([finding(source=replace(OWN, text="print(y)"))], [finding()], True),
        ([finding("recompile", "error")], [finding("recompile")], True),
        ([finding("recompile")], [finding("recompile", "error")], False),
        ([finding(severity="info")], [], False),
        ([finding("host-bound")], [], False),
        ([finding("dense-mask")], [finding("dense-mask", "info")], False),
        ([finding("dense-mask")], [], True),
    ],
)
def test_which_findings_are_worse(now, before, expected):
    assert is_worse(run(*now, profile=profile()), run(*before, profile=profile())) == expected


def test_the_peak_may_rise_by_the_tolerance():
    assert [is_worse(run(peak_bytes=each), run(peak_bytes=100)) for each in (50, 102, 103)] == [
        False,
        False,
        True,
    ]
    assert not is_worse(run(peak_bytes=109), run(peak_bytes=100), tolerance=0.1)
    assert is_worse(run(profile=profile(nbytes=103)), run(profile=profile()))
    for now in (run(), run(peak_bytes=500, device="cuda:0 (H200)")):
        with pytest.warns(UserWarning, match="Peak memory was not compared"):
            now.assert_no_worse(run(peak_bytes=100))


def test_time_counts_only_when_it_is_asked_for():
    slow, fast = run(profile=profile(2.0)), run(profile=profile())
    assert [is_worse(slow, fast), is_worse(slow, fast, time=True), is_worse(fast, slow, time=True)] == [
        False,
        True,
        False,
    ]
    with pytest.raises(ValueError, match="profile=True"):
        slow.assert_no_worse(run(), time=True)


@pytest.mark.parametrize(
    ("ignore", "own", "librarys"),
    [
        ("graph-break", True, True),
        ("transformers", False, True),
        ("transformers.models", False, True),
        ("graph-break:transformers", False, True),
        ("recompile:transformers", False, False),
        ("model.py", True, False),
        ("del.py", False, False),
        ("src/model.py:12", True, False),
        ("model.py:13", False, False),
        ("graph-break:model.py:12", True, False),
        ("train.py:30", False, True),
        ("moe.py", False, True),
        ("src/", True, True),
        ("pytest", False, False),
    ],
)
def test_what_ignore_accepts(ignore, own, librarys):
    found = finding(), finding(source=CALL, inside=LIBRARY)
    assert [not is_worse(run(each), run(), ignore=ignore) for each in found] == [own, librarys]


@pytest.mark.parametrize("ignore", ["graph_brake", "recompil", "graph-brake:model.py"])
def test_a_misspelt_code_is_no_place(ignore):
    with pytest.raises(ValueError, match="Did you mean"):
        run(finding()).assert_clean(ignore)


def test_bad_arguments():
    with pytest.raises(TypeError, match="a run or the path"):
        run().assert_no_worse(None)
    with pytest.raises(ValueError, match="tolerance must be"):
        run().assert_no_worse(run(), tolerance="2%")
