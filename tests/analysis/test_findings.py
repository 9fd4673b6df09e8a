import inspect

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import jointscope as js
from programs.small import Block, FusedLoss, codes, finding, leaf


class MendedLoss(FusedLoss):
    @staticmethod
    def backward(ctx, scale):
        return ctx.saved_tensors[0] * scale


def test_a_branch_in_backward_is_blamed_on_that_line(backend):
    run = js.capture(lambda x: FusedLoss.apply(x.sin()) / 4, (leaf(4),), backend=backend)
    (found,) = run.findings
    assert (found.code, found.source.text, found.source.file) == (
        "graph-break",
        "if scale == 1:",
        inspect.getfile(FusedLoss),
    )
    assert found.message.startswith("FusedLoss is not captured, because its backward branches on a tensor")
    assert "backward runs eagerly" in found.message
    assert "always" in found.fix
    assert [(function.name, function.captured) for function in run.functions] == [("FusedLoss", False)]

    run.assert_clean(ignore=["graph-break:FusedLoss"])
    run.assert_clean(ignore="graph-break")
    with pytest.raises(AssertionError, match=r"(?s)graph-break.*small.py:\d+.*fix"):
        run.assert_clean(ignore=["graph-break:Other", "recompile"])

    mended = js.capture(lambda x: MendedLoss.apply(x.sin()) / 4, (leaf(4),), backend=backend)
    assert (mended.findings, len(mended.regions)) == ((), 1)


def test_a_side_effect_under_checkpoint_in_a_loop_stops_everything():
    norms = {}

    def leaky(x):
        norms["last"] = x.detach().norm()
        return x.sin()

    def fn(x):
        for _ in range(2):
            x = checkpoint(leaky, x, use_reentrant=False)
        return x

    run = js.capture(fn, (leaf(4),))
    assert (codes(run), run.regions) == (["nothing-compiled", "graph-break"], ())
    for found in run.findings:
        assert found.source.text == 'norms["last"] = x.detach().norm()'
        assert "checkpoint" in found.message
        assert found.fix.startswith("Return the value")
    assert "loop" in finding(run, "graph-break").message

    def mended(x):
        for _ in range(2):
            x, norms["last"] = checkpoint(lambda x: (x.sin(), x.detach().norm()), x, use_reentrant=False)
        return x

    assert js.capture(mended, (leaf(4),), backend="aot_eager").findings == ()


def prints(x):
    print(x.shape, end="\r")


def reads(x):
    x.mul(x.sum().item())


def selects(x):
    x.nonzero()


def branches(x):
    return 1 if x.sum() > 0 else 2


def asks(x):
    torch._dynamo.graph_break()


def excludes(x):
    return _excluded(x)


_excluded = torch.compiler.disable(lambda x: x)


@pytest.mark.parametrize(
    ("culprit", "cause"),
    [
        (prints, "prints"),
        (reads, "reads a tensor's value"),
        (selects, "shape depends"),
        (branches, "branches"),
        (asks, "asks for"),
        (excludes, "excluded"),
    ],
)
def test_one_break_is_one_finding_at_its_own_line(culprit, cause):
    def fn(x):
        x = x.sin()
        culprit(x)
        return x.cos()

    (found,) = js.capture(fn, (leaf(4),), backend="eager").findings
    assert (found.code, found.source.line) == ("graph-break", culprit.__code__.co_firstlineno + 1)
    assert cause in found.message


def test_nothing_compiled_when_the_original_is_called():
    model = Block()
    torch.compile(model)
    with js.watch() as run:
        model(leaf(4, 8))
    assert finding(run, "nothing-compiled").source.text == "with js.watch() as run:"


def test_nothing_compiled_when_there_is_no_tensor_work():
    assert codes(js.capture(lambda a: a + 1, (1,))) == ["nothing-compiled"]


@pytest.mark.parametrize(
    ("second_call", "guard", "fix"),
    [
        (lambda: (leaf(5), 2.0), "size mismatch", "mark_dynamic"),
        (lambda: (leaf(4).detach(), 2.0), "requires_grad", ".requires_grad_()"),
        (lambda: (leaf(4), 3.0), "rate == 2.0", "as a tensor"),
    ],
)
def test_a_recompile_names_its_guard(second_call, guard, fix):
    def fn(x, rate):
        return x * rate

    compiled = torch.compile(fn, backend="aot_eager")
    with js.watch() as run:
        compiled(leaf(4), 2.0)
        compiled(*second_call())
    (found,) = run.findings
    assert (found.code, found.severity, found.source.file) == ("recompile", "warning", __file__)
    assert guard in found.message
    assert fix in found.fix
    assert [region.compile_id for region in run.regions] == ["0/0", "0/1"]


def test_the_recompile_limit_is_one_error():
    compiled = torch.compile(lambda x: x.sin(), backend="eager", dynamic=False)
    with js.watch() as run:
        for size in range(2, 14):
            compiled(leaf(size))
    (found,) = run.findings
    assert (found.code, found.severity) == ("recompile", "error")
    assert "7 times" in found.message
    assert "limit" in found.message


def test_two_models_that_share_torchs_wrapper_are_no_recompile():
    with js.watch() as run:
        for model in (nn.Linear(4, 4), nn.Sequential(nn.Tanh()), nn.LayerNorm(4)):
            torch.compile(model, backend="eager")(leaf(2, 4))
    assert ([region.name for region in run.regions], codes(run)) == (
        ["Linear", "Sequential", "LayerNorm"],
        [],
    )


def refuse(graph, examples):
    raise NotImplementedError("no kernels today")


@pytest.mark.parametrize(
    ("failing", "has_joint"),
    [
        (refuse, False),
        (aot_autograd(fw_compiler=refuse), True),
        (aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=refuse), True),
    ],
    ids=["backend", "forward", "backward"],
)
@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_a_failing_compiler_leaves_the_stages_that_it_reached(failing, has_joint):
    captured = js.capture(Block(), (leaf(4, 8),), backend=failing)
    with pytest.raises(Exception, match="no kernels today"), js.watch() as watched:
        torch.compile(Block(), backend=failing)(leaf(4, 8)).sum().backward()
    for run in (captured, watched):
        (found,) = run.findings
        assert (found.code, found.severity) == ("compile-error", "error")
        assert "no kernels today" in found.message
        assert (run.regions[0].joint is not None) == has_joint
    assert captured.peak_bytes is None


def test_an_op_without_a_fake_is_a_compile_error_at_its_line():
    @torch.library.custom_op("jointscope_tests::unfaked", mutates_args=())
    def unfaked(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    def fn(x):
        return unfaked(x.sin())

    found = finding(js.capture(fn, (torch.randn(3),)), "compile-error")
    assert found.source.text == "return unfaked(x.sin())"
    assert "register_fake" in found.fix


def test_a_break_under_fullgraph_is_both_findings():
    run = js.capture(torch.compile(branches, fullgraph=True), (leaf(3),))
    assert codes(run) == ["compile-error", "graph-break"]
    assert len({found.source for found in run.findings}) == 1


def raises(x):
    raise KeyError("mine")


def insists(x):
    if x.shape[0] != 5:
        raise AssertionError("five rows")


@pytest.mark.parametrize(
    "fn",
    [raises, insists, lambda x: x @ torch.ones(7, 7), lambda x: x[torch.tensor([9])], lambda x: x.missing],
)
def test_the_users_own_error_is_raised_as_it_is(fn):
    with pytest.raises(Exception) as eager:  # noqa: PT011
        fn(leaf(3))
    with pytest.raises(eager.type) as captured:
        js.capture(fn, (leaf(3),), backend="aot_eager")
    assert (captured.type, str(captured.value)) == (eager.type, str(eager.value))
    assert captured.value.__context__ is None


def test_a_fixed_size_that_was_marked_dynamic_is_a_compile_error():
    x = leaf(4, 8)
    torch._dynamo.mark_dynamic(x, 0)
    found = finding(js.capture(lambda x: x.view(32).sin(), (x,), backend="aot_eager"), "compile-error")
    assert "in Dynamo" in found.message
    assert "maybe_mark_dynamic" in found.fix
