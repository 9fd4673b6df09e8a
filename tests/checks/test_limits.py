"""js.check works on a model that fills much of the machine, and says when a batch shows it nothing."""

import itertools
import math
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from torch import nn

import jointscope as js
from jointscope.checks.numerics import Sketch
from jointscope.checks.sample import collect_samples
from jointscope.internals import profiling
from jointscope.record.state import State
from programs.small import leaf


def matmul_function():
    class Matmul(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient @ weight.t(), x.t() @ gradient

    return Matmul


class Layers(nn.Module):
    """The first few layers each have an autograd.Function of their own."""

    def __init__(self, layers, functions, width):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(width, width) / width**0.5 for _ in range(layers))
        self.functions = [matmul_function() for _ in range(functions)]

    def forward(self, x):
        for at, weight in enumerate(self.weights):
            x = (self.functions[at].apply(x, weight) if at < len(self.functions) else x @ weight).tanh()
        return x


def peak_in_parameters(functions):
    model, x = Layers(12, functions, 512), torch.randn(2, 512)
    with profiling.allocations() as events:
        run = js.check(model, (x,), backend="eager")
    assert run.findings == ()
    extra = max(itertools.accumulate(on_host for on_host, _ in events))
    return 1 + extra / sum(each.nbytes for each in model.parameters())


def test_the_peak_is_under_four_times_the_parameters_however_many_functions_there_are():
    few, many = (peak_in_parameters(count) for count in (1, 6))
    assert few < 4
    assert many < few + 0.05


@pytest.mark.parametrize("change", ["noise", "one element", "one row", "two equal rows"])
def test_a_sketch_keeps_the_distance(change):
    expected = torch.randn(512, 1024)
    gap = torch.zeros_like(expected)
    places = {"noise": ..., "one element": (3, 5), "one row": 7, "two equal rows": [0, 16]}
    gap[places[change]] = torch.randn(512, 1024) if change == "noise" else 1.0
    found = Sketch.of(expected).distance(Sketch.of(expected + gap))
    assert found == pytest.approx(gap.norm().item(), rel=0.1)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_sketch_shows_one_element_that_is_not_finite(value):
    expected = torch.randn(512, 1024)
    actual = expected.index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(value))
    assert Sketch.of(expected).distance(Sketch.of(actual)) == math.inf
    assert Sketch.of(actual).distance(Sketch.of(actual)) == 0


@pytest.mark.parametrize(
    ("batch", "said"),
    [
        (torch.full((3, 4), math.nan), "Eager gives NaN or infinity in output 0, the gradient of weight"),
        (torch.tensor([[math.nan] * 4, [1.0] * 4]), "Eager gives NaN or infinity in output 0"),
        (torch.empty(0, 4), "Every gradient is zero, as for an empty batch"),
    ],
    ids=["all NaN", "some NaN", "empty"],
)
def test_a_batch_that_hides_faults_is_not_passed_in_silence(batch, said):
    run = js.check(nn.Linear(4, 4), (batch,), backend="aot_eager")
    assert any(line.startswith(said) for line in run.unchecked)


def test_a_large_result_that_is_infinite_in_eager_is_not_passed_in_silence():
    run = js.check(lambda x: x + math.inf, (leaf(20_000),), backend="eager")
    assert any(line.startswith("Eager gives NaN or infinity in output 0") for line in run.unchecked)


def test_an_overflow_that_inductor_avoids_is_no_mismatch():
    x = torch.randn(20_000, dtype=torch.float16).index_fill(0, torch.tensor(7), 1000).requires_grad_()
    run = js.check(lambda x: (x * 100) / 100, (x,))
    assert run.findings == ()
    assert "Eager has more infinities than Inductor in output 0, which was not compared." in run.unchecked


def test_a_weight_that_exists_only_during_the_call_is_copied():
    """As under FSDP, which frees a gathered parameter's storage after use."""
    function, values, weight = matmul_function(), torch.randn(8, 8), nn.Parameter(torch.empty(8, 8))
    weight.untyped_storage().resize_(0)

    def layer(x):
        weight.untyped_storage().resize_(values.nbytes)
        weight.data.copy_(values)
        (loss := function.apply(x, weight).sin().sum()).backward()
        weight.untyped_storage().resize_(0)
        return loss.detach()

    with ExitStack() as stack:
        samples, _ = collect_samples(stack, State(stack, [], [layer]))
        layer(leaf(2, 8))
    assert samples[0].args[1].untyped_storage().nbytes()
    assert torch.equal(samples[0].args[1], values)


def test_masked_logits_are_no_reason_for_a_remark():
    run = js.check(lambda x: x.masked_fill(x > 1, -math.inf), (leaf(8, 8),), backend="aot_eager")
    assert (run.findings, run.unchecked) == ((), ())


def test_tritons_own_interpreter_is_named_as_the_cause():
    script = "import jointscope as js\nfrom programs import small, triton_kernels as kernels\n"
    script += "js.check(lambda x: kernels.Cube.apply(x), (small.leaf(64),), backend='eager')"
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert "RuntimeError: TRITON_INTERPRET=1 hides Triton kernels from Dynamo. Unset it" in done.stderr
    assert "KeyError" not in done.stderr
