"""How low js.compile(peak=...) can go: beside torch, and with outputs, embeddings and custom ops."""

import itertools
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch.utils.checkpoint import checkpoint

import jointscope as js
from jointscope.internals import partitions
from jointscope.measure.costs import CostModel
from jointscope.passes.plan.prediction import Prediction
from jointscope.passes.plan.problem import Usage
from programs.plans import MIB, allocators_peak, gradients
from programs.triton_kernels import Cube

pytestmark = pytest.mark.usefixtures("repeatable_plans")

WORDS, WIDTH, ROWS = 2000, 16, 512
LOGITS = ROWS * WORDS * 4


def with_logits(x, labels, weight):
    logits = F.linear(x.sin(), weight)
    return F.cross_entropy(logits, labels), logits


def head(device="cpu"):
    x, weight = (torch.randn(rows, WIDTH, device=device, requires_grad=True) for rows in (ROWS, WORDS))
    return x, torch.randint(WORDS, (ROWS,), device=device), weight


def test_returned_logits_get_no_zeros(device, backend):
    given, limit = head(device), int(1.9 * LOGITS)
    planned = js.compile(with_logits, backend=backend, peak=limit)

    def step(fn):
        loss, logits = fn(*given)
        return logits, logits.requires_grad, torch.autograd.grad(loss, given[::2])

    torch.testing.assert_close(step(planned), step(with_logits))
    assert allocators_peak(lambda: step(planned), device) <= limit


def test_the_profile_finds_no_unused_output_in_what_the_plan_added():
    planned = js.compile(with_logits, backend="aot_eager", peak=2 * LOGITS)
    run = js.capture(planned, head(), loss=lambda output: output[0], profile=1)
    assert "unused-output" not in {each.code for each in run.findings}


@pytest.mark.parametrize("autocast", ["none", "outside", "inside"])
def test_logits_that_do_get_a_gradient_are_right_and_planned_again(autocast):
    def model(*given):
        with torch.autocast("cpu", enabled=autocast != "none"):
            return with_logits(*given)

    def step(fn):
        with torch.autocast("cpu", enabled=autocast == "outside"):
            loss, logits = fn(*given)
        return torch.autograd.grad(loss + logits.float().square().mean(), given[::2])

    given, model = head(), with_logits if autocast == "outside" else model
    planned = js.compile(model, backend="aot_eager", peak=8 * LOGITS)
    tolerance = {} if autocast == "none" else {"atol": 1e-3, "rtol": 0.02}
    with pytest.warns(UserWarning, match="got a gradient"):
        torch.testing.assert_close(step(planned), step(model), **tolerance)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The output")
        torch.testing.assert_close(step(planned), step(model), **tolerance)


def test_returned_logits_may_be_shaped_by_a_dynamic_size():
    def model(x, labels, weight):
        logits = (x @ weight.T).view(x.size()[:-1] + (1, WORDS))  # noqa: RUF005
        return F.cross_entropy(logits[:, 0], labels), logits

    def step(fn):
        loss, logits = fn(*given)
        return torch.autograd.grad(loss + logits.square().mean(), given[::2])

    given, planned = head(), js.compile(model, backend="aot_eager", peak=8 * LOGITS, dynamic=True)
    with pytest.warns(UserWarning, match="got a gradient"):
        torch.testing.assert_close(step(planned), step(model))


def wide_body(x, labels, weight, *others):
    return with_logits(x + sum(each.sin().mean() for each in others), labels, weight)


def wide_head(count):
    return *head(), *(torch.randn(LOGITS // 32, requires_grad=True) for _ in range(count))


@pytest.mark.parametrize(("asked", "keeps"), [(2048, True), (LOGITS, False)])
def test_a_refusal_says_if_the_peak_that_it_names_needs_the_logits_dropped(asked, keeps):
    given = wide_head(4)
    with pytest.raises(js.PeakError) as caught:
        js.compile(wide_body, backend="aot_eager", peak=asked)(*given)
    assert ("freed before backward" in str(caught.value)) != keeps
    planned = js.compile(wide_body, backend="aot_eager", peak=caught.value.lowest_bytes)

    def step():
        outputs = planned(*given)[: 1 + keeps]
        torch.autograd.grad(outputs[0], given[2:])

    assert allocators_peak(step, "cpu") <= 1.001 * caught.value.lowest_bytes


def test_logits_that_the_caller_drops_do_not_count_in_backward():
    given = wide_head(12)
    limit = int(2.1 * LOGITS)  # the gradients take 1.5 times the logits
    planned = js.compile(wide_body, backend="aot_eager", peak=limit)
    assert allocators_peak(lambda: torch.autograd.grad(planned(*given)[0], given[2:]), "cpu") <= limit
    loss, logits = planned(*given)
    with pytest.raises(
        js.PeakError, match=r"only if the output at test_plan_floor.py:\d+ is freed"
    ) as caught:
        loss.backward()
    assert caught.value.lowest_bytes == limit + logits.nbytes


def test_a_refusal_lists_the_tensors_and_its_advice_works(backend):
    given = head()
    with js.watch() as run, pytest.raises(js.PeakError) as caught:
        js.compile(with_logits, backend=backend, peak=0.8 * LOGITS)(*given)
    assert re.search(r"3.9 MiB  an output, float32\[512, 2000\] at test_plan_floor.py:\d+", str(caught.value))
    assert "returns only that" in str(caught.value)
    assert not any(region.forward_code for region in run.regions)
    js.compile(lambda *each: with_logits(*each)[0], backend="aot_eager", peak=0.8 * LOGITS)(*given).backward()


@pytest.mark.parametrize("share", [0.5, 2.5], ids=["before the break", "after it"])
def test_a_refusal_says_that_a_graph_break_parts_the_head_from_its_loss(share):
    def broken(x, labels, weight):
        logits = F.linear(x, weight)
        torch._dynamo.graph_break()
        return F.cross_entropy(logits, labels)

    with pytest.raises(js.PeakError, match="Remove the graph breaks"):
        js.compile(broken, backend="aot_eager", peak=share * LOGITS)(*head())


@pytest.mark.full
def test_a_recompile_for_a_few_rows_still_leaves_the_logits_out_of_backward():
    weight = torch.nn.Parameter(head()[2])
    planned = js.compile(with_logits, backend="aot_eager", peak=1.9 * LOGITS)
    for rows in (ROWS, 4):
        x, labels = (each[:rows].detach().clone() for each in head()[:2])
        losses = (fn(x, labels, weight)[0] for fn in (planned, with_logits))
        torch.testing.assert_close(*(torch.autograd.grad(loss, weight) for loss in losses))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.full)])
def test_an_embeddings_gradient_needs_no_float32_copy(device, dynamic):
    def lookup(tokens, table):
        return F.embedding(tokens, table, padding_idx=3).float().sin().sum()

    table = torch.nn.Parameter(torch.randn(50_000, 64, device=device).bfloat16())
    given = torch.randint(40, (3, 100), device=device) ** 2 + 3, table
    planned = js.compile(lookup, peak=1.3 * table.nbytes, dynamic=dynamic)
    assert allocators_peak(lambda: gradients(planned, given), device) <= 1.3 * table.nbytes
    torch.testing.assert_close(gradients(planned, given), gradients(torch.compile(lookup), given))


def test_a_tied_heads_logits_are_not_held_until_the_embeddings_gradient(device):
    def model(tokens, table, weight):
        return F.cross_entropy(F.linear((F.embedding(tokens, table) @ weight).sin(), table), tokens)

    table, weight = (torch.randn(rows, 64, device=device).div(8).requires_grad_() for rows in (20_000, 64))
    given = torch.randint(20_000, (64,), device=device), table, weight  # the logits are as large as the table
    planned = js.compile(model, peak=2.5 * table.nbytes)
    (region,) = js.capture(planned, given).regions
    assert region.plan.compiles == 1
    assert allocators_peak(lambda: gradients(planned, given), device) <= 2.5 * table.nbytes
    torch.testing.assert_close(gradients(planned, given), gradients(model, given))


def test_a_shared_biass_gradients_are_summed_as_they_come(device):
    def model(x, weight, bias):
        for _ in range(10):
            x = F.linear(x, weight, bias).tanh()
        return x.sum()

    x, weight, bias = (torch.randn(shape, device=device) / 11 for shape in ((2048, 128), (128, 128), 128))
    given, limit = (x, weight.requires_grad_(), bias.requires_grad_()), 9 * x.nbytes
    planned = js.compile(model, peak=limit)
    assert allocators_peak(lambda: gradients(planned, given), device) <= limit
    torch.testing.assert_close(gradients(planned, given), gradients(model, given), atol=1e-3, rtol=1e-3)


def test_a_recomputed_product_is_not_made_together_with_its_gradients(device):
    """Inductor would read SwiGLU's two inputs once for both, and so need two more wide tensors."""

    def model(x, *weights):
        for gate, up, down in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
            x = x + (F.silu(x @ gate) * (x @ up)) @ down
        return x.square().mean()

    shapes = [(16, 512), (16, 512), (512, 16)] * 2
    weights = (torch.randn(shape, device=device).div(16).requires_grad_() for shape in shapes)
    given, limit = (torch.randn(4096, 16, device=device), *weights), int(4.5 * 4096 * 512 * 4)
    planned = js.compile(model, peak=limit)
    with js.watch() as run:
        torch.testing.assert_close(gradients(planned, given), gradients(model, given), atol=1e-4, rtol=1e-3)
    assert run.regions[0].plan.compiles == 1
    assert allocators_peak(lambda: gradients(planned, given), device) <= limit


def test_the_solver_counts_the_small_tensors_that_large_ones_are_recomputed_from():
    """As a Llama's keys are, before they are repeated for each head."""

    def model(x, *weights):
        return sum((x @ weight).repeat(1, 128).sin().sum() for weight in weights)

    given = torch.randn(1024, 4), *(torch.randn(4, 2, requires_grad=True) for _ in range(24))
    limit = int(3.1 * MIB)
    planned = js.compile(model, backend="aot_eager", peak=limit)
    assert js.capture(planned, given).regions[0].plan.compiles == 1
    assert allocators_peak(lambda: gradients(planned, given), "cpu") <= limit


@pytest.mark.gpu
def test_the_workspace_of_a_biass_gradient_counts():
    """ATen's sum over these rows takes twice their bytes."""

    def model(x, weight, bias):
        return (F.linear(x, weight, bias) @ weight).square().sum()

    x, weight, bias = (torch.randn(shape, device="cuda") for shape in ((32768, 16), (512, 16), 512))
    given = x, weight.requires_grad_(), bias.requires_grad_()
    planned = js.compile(model, backend="aot_eager", peak="1GiB")
    predicted = js.capture(planned, given).regions[0].plan.predicted_bytes
    assert predicted == pytest.approx(allocators_peak(lambda: gradients(planned, given), "cuda"), rel=0.05)


def test_a_refusal_names_no_peak_that_only_a_try_under_its_own_limit_reached(monkeypatch):
    """The generated code may take more than its plan, and most for the lowest."""
    limit = 8 * LOGITS
    excesses = itertools.chain([4096], itertools.repeat(LOGITS))
    monkeypatch.setattr(Prediction, "usage", lambda *args: Usage.under(limit + next(excesses)))
    with pytest.raises(js.PeakError, match="more than the plan below") as caught:
        js.compile(with_logits, backend="aot_eager", peak=limit)(*head())
    js.compile(with_logits, backend="aot_eager", peak=caught.value.lowest_bytes)(*head())
    assert caught.value.lowest_bytes == limit + LOGITS


def test_hooks_to_choose_from_do_not_raise_the_lowest_peak():
    def model(x, *weights):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            hidden = F.dropout(F.gelu(F.layer_norm(x, (128,)) @ up), 0.0)
            x = x + F.dropout(hidden @ down, 0.0)
        return x.square().mean()

    def lowest(saved):
        with pytest.raises(js.PeakError) as caught:
            js.compile(model, backend="aot_eager", peak=2048, saved=saved)(torch.randn(512, 128), *weights)
        return caught.value.lowest_bytes

    weights = [torch.randn(shape, requires_grad=True) for shape in [(128, 512), (512, 128)] * 4]
    assert lowest(js.hooks.bf16) <= lowest(None)


def test_a_refusal_before_inductor_runs_says_that_it_estimates():
    with pytest.raises(js.PeakError, match="That is an estimate: Inductor did not run"):
        js.compile(with_logits, peak=2048)(*head())


def test_a_refusal_lists_no_more_than_the_plan_needs():
    def model(ids, embedding, weight):
        return F.cross_entropy(F.linear(F.gelu(F.embedding(ids, embedding)), weight), ids)

    given = torch.randint(4096, (500,)), *(torch.randn(4096, 64, requires_grad=True) for _ in range(2))
    with pytest.raises(js.PeakError) as caught:
        js.compile(
            lambda *args: checkpoint(model, *args, use_reentrant=False), backend="aot_eager", peak=2048
        )(*given)
    sizes = re.findall(r"([\d.]+) ([KM])iB", str(caught.value).partition("needs about")[2])
    needed, *listed = (float(number) * (MIB if unit == "M" else 1024) for number, unit in sizes)
    assert sum(listed) == pytest.approx(needed, rel=0.05)


def test_a_shared_weights_gradients_are_summed_as_they_come(device):
    def model(x, weight):
        for _ in range(8):
            x = (x @ weight).tanh()
        return x.sum()

    given = (
        torch.randn(16, 1024, device=device),
        torch.randn(1024, 1024, device=device).div(32).requires_grad_(),
    )
    planned = js.compile(model, peak=2.5 * given[1].nbytes)
    assert allocators_peak(lambda: gradients(planned, given), device) <= 2.5 * given[1].nbytes
    torch.testing.assert_close(gradients(planned, given), gradients(model, given), atol=1e-4, rtol=1e-4)


@pytest.mark.full
def test_a_resnet_fits_under_what_the_solver_takes_for_its_largest_kernel():
    model, images = torchvision.models.resnet18(), torch.randn(64, 3, 128, 128)
    plan = js.capture(js.compile(model, peak="315MiB"), (images,)).regions[0].plan
    assert plan.predicted_bytes <= 315 * 2**20


def squashing_op(name, noise):
    @torch.library.custom_op(f"plan_floor::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x.tanh() + noise(x)

    op.register_fake(torch.empty_like)
    op.register_autograd(
        lambda ctx, gradient: gradient * (1 - ctx.saved_tensors[0].square()),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
    )
    return op


PURE, RANDOM = squashing_op("pure", lambda x: 0), squashing_op("random", lambda x: torch.rand_like(x) / 9)


def stack_of(op):
    def model(x, *weights):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = x + op(x @ up) @ down
        return x.square().mean()

    return model


def layers(device="cpu", rows=2048):
    weights = ((torch.randn(each, device=device) / 32).requires_grad_() for each in [(8, 128), (128, 8)] * 8)
    return torch.randn(rows, 8, device=device), *weights


def test_a_custom_op_is_recomputed_only_if_it_repeats_its_result():
    given, planned = layers(), js.compile(stack_of(PURE), backend="aot_eager", peak=6 * MIB)
    torch.testing.assert_close(gradients(planned, given), gradients(stack_of(PURE), given))
    with pytest.raises(js.PeakError):
        js.compile(stack_of(RANDOM), backend="aot_eager", peak=6 * MIB)(*given)


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        pytest.param("cpu", "aot_eager", marks=pytest.mark.full),
        pytest.param("cuda", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_a_triton_kernel_is_recomputed(device, backend, monkeypatch):
    monkeypatch.setattr(CostModel, "copy_seconds", lambda *_: None)  # or it could offload
    x, *weights = layers(device, 2 if device == "cpu" else 4096)

    def model(x):
        # The outer Cube saves the inner one's result, and eight of those do not fit.
        return stack_of(lambda x: Cube.apply(Cube.apply(x)))(x, *(each.detach() for each in weights))

    planned = js.compile(model, backend=backend, peak=7 * len(x) * 128 * 4)
    (region,) = js.capture(planned, (x.requires_grad_(),)).regions
    assert any("triton" in node.op and node.fate == "recomputed" for node in region.backward.nodes)
    if device == "cuda":  # the CPU runs Triton only under capture
        torch.testing.assert_close(*(torch.autograd.grad(each(x), x) for each in (planned, model)))


def small(name):
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
    if name == "ViT":
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=128, patch_size=8, **sizes)
        )
        return model, {"pixel_values": torch.randn(4, 3, 128, 128), "labels": torch.tensor([0, 1, 1, 0])}
    config = getattr(transformers, f"{name}Config")(
        num_key_value_heads=2, head_dim=16, vocab_size=2048, use_cache=False, **sizes
    )
    tokens = torch.randint(2048, (4, 128))
    return transformers.AutoModelForCausalLM.from_config(config), {"input_ids": tokens, "labels": tokens}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("Llama", "aot_eager"),
        pytest.param("Llama", "inductor", marks=pytest.mark.full),
        *(pytest.param(name, "aot_eager", marks=pytest.mark.full) for name in ("Qwen2", "Gemma2", "ViT")),
    ],
)
def test_it_meets_each_peak_that_torch_reaches(name, backend):
    model, given = small(name)

    def step(forward):
        return torch.autograd.grad(forward(**given).loss, list(model.parameters()))

    def torchs_peak(budget):
        torch.compiler.reset()
        with partitions.budget(budget):
            compiled = torch.compile(model, backend=backend)
            return allocators_peak(lambda: step(compiled), "cpu")

    peaks = [torchs_peak(1.0), torchs_peak(0.2)]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    peaks.append(torchs_peak(1.0))
    model.gradient_checkpointing_disable()
    planned = js.compile(model, backend=backend, peak=min(peaks))
    assert allocators_peak(lambda: step(planned), "cpu") <= 1.02 * min(peaks)
    torch.testing.assert_close(step(planned), step(model), atol=1e-5, rtol=1e-3)
