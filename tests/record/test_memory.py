"""The timeline and the saved-tensor tables."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

import jointscope as js
from jointscope.view.memory_text import FILLS
from options import share
from pictures import share_of_colour, texts
from programs.partition import Swish, random_program, selective
from programs.real_models import gpt2, llama, resnet50
from programs.small import Net, codes, finding, leaf


def residual(x, *weights):
    for up, down in zip(weights[::2], weights[1::2], strict=True):
        x = x + F.gelu(x @ up) @ down
    return x.square().mean()


def residual_arguments(layers=6):
    return torch.randn(2048, 16), *(leaf(*shape) for shape in [(16, 64), (64, 16)] * layers)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_timeline_peaks_where_the_allocator_does(backend, dynamic):
    run = js.capture(residual, residual_arguments(2), backend=backend, dynamic=dynamic)
    assert run.memory.measured_bytes == run.peak_bytes
    assert run.memory.peak_bytes == pytest.approx(run.peak_bytes, rel=0.01)
    assert sum(each.nbytes for each in run.memory.at_peak) == run.memory.peak_bytes


@pytest.mark.parametrize("seed", share(range(1, 12, 2), 3))
def test_it_does_so_with_views_tuples_and_checkpoints(seed):
    program, text = random_program(seed)
    step = js.compile(lambda *args: program(*args)[0].sum(), backend="aot_eager", partition="ordered")
    memory = js.capture(step, (leaf(8192, 8), leaf(8, 8), torch.ones(()))).memory
    # A kernel may take a temporary of its own.
    assert -64 <= memory.measured_bytes - memory.peak_bytes <= 2.2 * 8192 * 8 * 4, text


@pytest.mark.gpu
@pytest.mark.parametrize(
    "build",
    [
        partial(gpt2, layers=4, batch=8, length=512),
        partial(llama, batch=16, length=512),
        partial(resnet50, batch=32),
    ],
    ids=["gpt2", "llama", "resnet50"],
)
def test_the_timeline_of_a_real_model_is_within_a_tenth(build):
    memory = js.capture(*build("cuda")).memory
    print(memory)
    assert memory.peak_bytes == pytest.approx(memory.measured_bytes, rel=0.1)


def test_it_shows_that_recomputed_tensors_raise_the_peak_of_a_low_budget():
    runs = {}
    for budget in (1.0, 0.15, 0.02):
        with torch._functorch.config.patch(activation_memory_budget=budget):
            runs[budget] = js.capture(residual, residual_arguments(), backend="aot_eager")
    comparison, lowest = js.compare(runs), runs[0.02]
    assert comparison.best == str(min(runs, key=lambda budget: runs[budget].peak_bytes)) == "0.15"
    assert lowest.regions[0].activation_bytes < runs[0.15].regions[0].activation_bytes
    recomputed = sum(each.nbytes for each in lowest.memory.at_peak if each.role == "recomputed")
    assert recomputed > runs[0.15].peak_bytes
    assert "0.15 has the lowest peak" in repr(comparison)
    assert "data:image/png" in comparison._repr_mimebundle_()["text/html"]


def test_a_watched_or_loaded_run_has_its_timeline(tmp_path):
    with js.watch() as run:
        torch.compile(Net(), backend="aot_eager")(leaf(4, 8)).backward()
    run.save(tmp_path / "run")
    assert run.memory.measured_bytes is None
    assert js.load(tmp_path / "run").memory.at_peak == run.memory.at_peak != ()
    picture, largest = run.memory.show(), run.memory.at_peak[0]
    assert any(text.endswith(f"peak {run.memory.peak_bytes / 1024:.1f} KiB") for text in texts(picture))
    assert {"forward ", " backward", largest.role} <= set(texts(picture))
    assert share_of_colour(picture, FILLS[largest.role]) > 0.01


def test_what_has_no_timeline_says_why():
    run = js.capture(Net(), (leaf(4, 8),), backend="eager")
    with pytest.raises(ValueError, match="did not use AOTAutograd"):
        run.memory.show()
    with pytest.raises(TypeError, match="takes a dict"):
        js.compare([run, run])


def test_the_tables_add_up_by_module_and_by_line():
    (region,) = js.capture(Net(), (torch.randn(32, 8),), backend="aot_eager").regions
    by_module = {row[0]: row[1] for row in region.saved_table("module").rows}
    assert by_module["blocks.1"] == "4.0 KiB in 1"
    assert any("self.up(x)" in row[0] for row in region.saved_table("line").rows)
    rows = region.saved_table().rows
    assert len(rows) == len(region.saved) + len(region.recomputed)
    assert all(row[-1] for row in rows)
    with pytest.raises(ValueError, match='by must be "tensor"'):
        region.saved_table("file")


def test_a_modules_name_stays_text_in_tables_and_pictures():
    name = "<img src=x>$_^$"
    model = torch.nn.Sequential()
    model.add_module(name, Net())
    run = js.capture(model, (leaf(4, 8),), backend="aot_eager")
    assert "<img src=x" not in run.regions[0].saved_table("module")._repr_html_()
    assert "<img src=x" not in js.compare({name: run})._repr_mimebundle_()["text/html"]


class Frugal(torch.autograd.Function):
    """Saves its inputs, and repeats the product in backward."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return (x @ w).sin().sum(1)

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        inner = (x @ w).cos() * gradient[:, None]
        return inner @ w.t(), x.t() @ inner


def merging(joint, inputs, **options):
    """Computes the product once, as torch 2.11 does of its own accord."""
    first, second, *_ = joint.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    second.replace_all_uses_with(first)
    return js.ordered_partition(joint, inputs, **options)


def test_a_function_whose_thrift_the_graph_undoes_is_reported(backend):
    def fn(x, w):
        return Frugal.apply(x, w)

    args = leaf(64, 4), leaf(4, 256)
    run = js.capture(js.compile(fn, backend=backend, partition=merging), args)
    found = finding(run, "saved-overridden")
    assert (found.severity, found.function, found.source.text) == (
        "warning",
        "Frugal",
        "return Frugal.apply(x, w)",
    )
    assert "64.0 KiB more" in found.message
    assert run.regions[0].activation_bytes == 64 * 256 * 4

    mended = js.capture(js.compile(fn, backend=backend, partition="ordered"), args)
    assert (codes(mended), mended.regions[0].activation_bytes) == ([], 0)
    assert {each.asked for each in mended.regions[0].saved} == {"Frugal: save"}


def test_a_few_bytes_more_are_only_noted():
    fn = js.compile(lambda x, w: Frugal.apply(x, w), backend="aot_eager", partition=merging)
    found = finding(js.capture(fn, (leaf(4, 4), leaf(4, 16))), "saved-overridden")
    assert (found.severity, "B more" in found.message) == ("info", True)


def test_what_is_recomputed_from_an_input_is_in_the_table_alone():
    run = js.capture(lambda x: Swish.apply(x + 1), (leaf(8),), backend="aot_eager")
    assert codes(run) == []
    assert [each.asked for each in run.regions[0].recomputed if each.name == "add"] == ["Swish: save"]


def test_another_tensor_of_the_same_size_is_only_noted():
    run = js.capture(lambda x, w: Swish.apply(x @ w + 1), (leaf(8, 8), leaf(8, 8)), backend="aot_eager")
    found = finding(run, "saved-overridden")
    assert (found.severity, "keeps mm" in found.message, "recomputes add" in found.message) == (
        "info",
        True,
        True,
    )


def test_what_a_later_op_saves_is_not_held_against_a_function():
    run = js.capture(lambda x, w: Swish.apply(x @ w) @ w, (leaf(8, 8), leaf(8, 8)), backend="aot_eager")
    assert codes(run) == []


def test_a_checkpoints_wishes_stand_beside_what_is_kept():
    def run_with(policy):
        contexts = selective(policy, [torch.ops.aten.sin.default])

        def fn(x, w):
            x = checkpoint(lambda x: (x.sin().exp() @ w).tanh(), x, use_reentrant=False, context_fn=contexts)
            return checkpoint(torch.cos, x, use_reentrant=False) @ w

        return js.capture(fn, (leaf(8, 8), leaf(8, 8)), backend="aot_eager")

    kept = run_with(CheckpointPolicy.MUST_SAVE)
    saved = {each.name: each for each in kept.regions[0].saved}
    assert codes(kept) == []
    assert (saved["sin"].asked, saved["tanh"].asked) == ("checkpoint: save", None)
    assert "the checkpoint's policy saves it" in saved["sin"].reason
    assert "checkpoint: recompute" in {each.asked for each in kept.regions[0].recomputed}
    assert "recomputes sin" in finding(run_with(CheckpointPolicy.PREFER_SAVE), "saved-overridden").message
