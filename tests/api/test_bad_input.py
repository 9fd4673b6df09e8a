import re
from pathlib import Path

import pytest
import torch

import jointscope as js
from jointscope.model.records import FINDING_CODES
from programs.small import Block, leaf


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: js.capture(leaf(3), ()), TypeError, "function or an nn.Module, not Tensor"),
        (lambda: js.capture(Block, ()), TypeError, "Pass an instance"),
        (lambda: js.capture(torch.sin, leaf(3)), TypeError, r"\(x,\)"),
        (lambda: js.capture(torch.sin, {"input": leaf(3)}), TypeError, "kwargs"),
        (lambda: js.capture(torch.sin, (), (leaf(3),)), TypeError, "kwargs must be a dict"),
        (lambda: js.capture(torch.sin, (leaf(3),), steps=0), ValueError, "from 1 up"),
        (lambda: js.capture(torch.sin, (leaf(3),), loss="sum"), TypeError, "loss must be a function"),
        (lambda: js.capture(torch.sin, (leaf(3),), backend="eager", loss=abs), ValueError, r"shape \(3,\)"),
        (lambda: js.capture(torch.sin, (leaf(3),), backend="inducter"), Exception, "inducter"),
        (lambda: js.capture(torch.sin, (leaf(3),), mode="fast"), RuntimeError, "reduce-overhead"),
        (lambda: js.capture(torch.sin, (leaf(3),), dynamic="yes"), TypeError, "True, False or None"),
        (lambda: js.compile(torch.sin, dynamic="yes"), TypeError, "True, False or None"),
        (lambda: js.Graph("g", (), "").to_dot("red"), ValueError, "'stream', 'phase'"),
        (lambda: js.Graph("g", (), "").node("add"), KeyError, "no node 'add'"),
    ],
)
def test_the_error_gives_cause_and_fix(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_old_torch_is_refused(monkeypatch):
    x = leaf(3)
    js.capture(torch.sin, (x,), backend="eager")
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    for use in (lambda: js.capture(torch.sin, (x,), backend="eager"), js.watch().__enter__):
        with pytest.raises(RuntimeError, match=r"torch 2\.9\.1.*Install a torch from 2\.11"):
            use()


def test_a_newer_torch_is_tried_and_declared_untested(monkeypatch):
    monkeypatch.setattr("jointscope.internals.support.NEWEST_TESTED", (2, 10))
    assert "untested" in js.capture(torch.sin, (leaf(3),), backend="aot_eager").unchecked[0]


def test_a_misspelt_code_is_not_ignored():
    run = js.capture(torch.sin, (leaf(3),), backend="eager")
    run.assert_clean(ignore=["graph-break:Fused", "recompile"])
    for ignore in ("graph-brake", ["recompile", "graph-brake:Fused"]):
        with pytest.raises(ValueError, match=r"'graph-brake' to ignore.* Did you mean 'graph-break'"):
            run.assert_clean(ignore=ignore)


def test_the_codes_that_can_be_ignored_are_those_of_the_source_and_of_the_manual():
    root = Path(__file__).parents[2]
    source = "".join(path.read_text() for path in root.glob("toolkit/jointscope/analysis/findings/*.py"))
    assert set(re.findall(r'Finding\(\s*"([\w-]+)"', source)) == set(FINDING_CODES)
    manual = (root / "docs/findings.md").read_text()
    assert re.findall(r"(?m)^\| `([\w-]+)` \| (?:error|warning)", manual) == list(FINDING_CODES)


@pytest.mark.parametrize("tool", [js.capture, js.check])
def test_args_may_be_left_out(tool):
    assert tool(Block(), kwargs={"x": leaf(2, 8)}, backend="eager").regions
