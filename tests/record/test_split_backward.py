"""Eager checkpoints, and backward passes that are run in parts."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import CheckpointError, GraphExecGroup, checkpoint

import jointscope as js
from programs.small import Block, codes, finding, leaf


def branches(device="cpu", **options):
    """Two outputs of one checkpoint that share no saved tensor, and the list of its real runs."""
    runs, x, y = [], leaf(4, device=device), leaf(4, device=device)

    def block(x, y):
        runs.append(1)
        return x.sin().sum(), y.cos().sum()

    return runs, checkpoint(block, x, y, **{"use_reentrant": False} | options)


@pytest.mark.parametrize(("group", "counts"), [(nullcontext, [1, 1]), (GraphExecGroup, [1, 0])])
def test_two_disjoint_calls_recompute_twice_and_once_in_a_group(group, counts, device):
    with js.watch() as run:
        runs, (first, second) = branches(device)
        with group():
            first.backward()
            second.backward()
    (region,) = run.checkpoints
    assert (region.name, region.runs) == ("block", len(runs))
    assert [call.runs for call in region.backward_calls] == counts
    assert [call.source.text for call in region.backward_calls] == ["first.backward()", "second.backward()"]
    found = [(each.code, each.severity) for each in run.findings if each.code != "nothing-compiled"]
    assert found == [("split-backward", "info")] * counts[1]
    assert ("in a group" in repr(run.checkpoints)) == (group is GraphExecGroup)


def test_calls_that_overlap_in_a_group_are_explained():
    with js.watch() as run, GraphExecGroup():
        _, (first, _) = branches()
        first.backward(retain_graph=True)
        with pytest.raises(CheckpointError):
            first.backward()
    found = finding(run, "split-backward")
    assert (found.severity, found.source.text) == ("error", "first.backward()")
    assert "overlaps an earlier one" in found.message


def test_calls_that_overlap_are_not_sent_into_a_group():
    with js.watch() as run:
        runs, (first, _) = branches()
        first.backward(retain_graph=True)
        first.backward()
    assert (run.checkpoints[0].runs, len(runs), codes(run)) == (3, 3, ["nothing-compiled"])


def test_nested_groups_are_explained():
    with pytest.raises(RuntimeError), js.watch() as run, GraphExecGroup(), GraphExecGroup():
        pass
    assert "inside another" in finding(run, "split-backward").message


def test_a_group_does_not_affect_a_reentrant_checkpoint():
    with js.watch() as run:
        runs, (first, second) = branches(use_reentrant=True)
        with GraphExecGroup():
            first.backward(retain_graph=True)
            second.backward()
    assert (run.checkpoints[0].reentrant, run.checkpoints[0].runs, len(runs)) == (True, 3, 3)
    assert "does not affect" in finding(run, "split-backward").message


def test_a_long_loop_is_one_record_and_survives_a_file(tmp_path):
    block, x = Block(), leaf(2, 8)
    with js.watch() as run:
        for _ in range(1100):
            checkpoint(block, x, use_reentrant=False).sum().backward()
    run.save(tmp_path / "run")
    assert [(each.name, each.runs, each.times) for each in js.load(tmp_path / "run").checkpoints] == [
        ("Block", 2, 1100)
    ]
    assert codes(run) == ["nothing-compiled"]


def test_a_checkpoint_inside_compiled_code_is_not_eager():
    run = js.capture(lambda x: checkpoint(torch.sin, x, use_reentrant=False), (leaf(4),), backend="aot_eager")
    assert run.checkpoints == ()


def layers(x, first, second):
    return ((x @ first).tanh() @ second).sin().sum()


def split_step(fn, x, *weights):
    loss = fn(x, *weights)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(loss, x, retain_graph=True)
    torch.autograd.grad(loss, weights)
    return sum(event.name == "aten::mm" for event in profile.events())


def test_a_compiled_region_cannot_be_split():
    args = [leaf(8, 8) for _ in range(3)]
    with js.watch() as run:
        products = split_step(torch.compile(layers, backend="aot_eager"), *args)
    assert (products, split_step(layers, *args)) == (4, 2)
    found = finding(run, "split-backward")
    assert (found.code, found.severity) == ("split-backward", "warning")
    assert found.source.text == "torch.autograd.grad(loss, x, retain_graph=True)"
    assert "wants 1 of the 3 gradients of layers [0/0]" in found.message


@pytest.mark.parametrize("donates", [True, False])
def test_the_error_about_donated_buffers_is_explained_and_its_fix_works(donates):
    args, compiled = [leaf(8, 8) for _ in range(3)], torch.compile(layers)
    expected = pytest.raises(RuntimeError, match="donated") if donates else nullcontext()
    with torch._functorch.config.patch(donated_buffer=donates), expected, js.watch() as run:
        compiled(*args).backward()
        split_step(compiled, *args)
    errors = [each for each in run.findings if each.severity == "error"]
    assert [(each.code, "donated_buffer = False" in each.fix) for each in errors] == [
        ("split-backward", True)
    ] * donates


def test_whole_backward_calls_are_not_split(device):
    args, compiled = [leaf(8, 8, device=device) for _ in range(3)], torch.compile(layers, backend="aot_eager")
    with js.watch() as run:
        loss = compiled(*args)
        torch.autograd.grad(loss, args, retain_graph=True)
        loss.backward(inputs=args, retain_graph=True)
        loss.backward()
    assert codes(run) == []


@pytest.mark.parametrize("dynamic", [None, True, False])
def test_a_recompute_that_runs_another_variant_is_reported_with_both(dynamic):
    block = torch.compile(lambda x, w: (x @ w).sin() * x.shape[0], backend="aot_eager", dynamic=dynamic)
    w = leaf(3, 3)
    with js.watch() as run:
        losses = [checkpoint(block, leaf(rows, 3), w, use_reentrant=False).sum() for rows in (4, 5)]
        losses[0].backward()
    assert ("recompute-mismatch" in codes(run)) == (dynamic is None)
    if dynamic is None:
        message = finding(run, "recompute-mismatch").message
        assert message.index("[0/0], which saves") < message.index("recompute ran") < message.index("[0/1]")
        assert (run.checkpoints[0].variants, run.checkpoints[0].backward_calls[0].variants) == (
            ("0/0",),
            ("0/1",),
        )


def test_watching_leaves_autograd_as_it_was():
    before = dict(vars(torch.autograd.function.BackwardCFunction)), torch.autograd._engine_run_backward
    with js.watch(), js.watch():
        split_step(torch.compile(layers, backend="aot_eager"), *(leaf(2, 2) for _ in range(3)))
    assert (
        dict(vars(torch.autograd.function.BackwardCFunction)),
        torch.autograd._engine_run_backward,
    ) == before
