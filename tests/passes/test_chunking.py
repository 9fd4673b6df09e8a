"""A head and its loss in chunks, against eager, float32 and the allocator."""

import re

import pytest
import torch
import torch.nn.functional as F

import jointscope as js
from programs.plans import allocators_peak

pytestmark = pytest.mark.usefixtures("repeatable_plans")

WORDS, WIDTH = 1000, 16


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def z_loss(logits, labels):
    return flat_loss(logits, labels) + 0.01 * logits.logsumexp(-1).square().mean()


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


# The gradients of these are made in forward.
LINEAR = {
    "plain": flat_loss,
    "smoothing": lambda logits, labels: flat_loss(logits, labels, label_smoothing=0.1),
    "soft cap": lambda logits, labels: flat_loss(3 * (logits / 3).tanh(), labels),
    "z-loss": z_loss,
    "sum": lambda logits, labels: flat_loss(logits, labels, reduction="sum") / 1000,
    "class weights": lambda logits, labels: flat_loss(
        logits, labels, weight=torch.arange(1.0, 1001).to(logits)
    ),
    "token weights": lambda logits, labels: (
        flat_loss(logits, labels, reduction="none") * (labels.flatten() % 3)
    ).mean(),
    "gather": lambda logits, labels: -logits.log_softmax(-1).gather(-1, labels.clamp(0)[..., None]).mean(),
    "no softmax": lambda logits, labels: logits.square().mean(),
}
# And these need the logits again in backward.
REPEATED = {
    "perplexity": lambda logits, labels: (flat_loss(logits, labels) / 8).exp(),
    "clipped": lambda logits, labels: flat_loss(ClipGradient.apply(logits), labels),
}


def arguments(device="cpu", length=501, dtype=torch.float32, words=WORDS):
    tokens = torch.randint(words, (2, length), device=device)
    labels = tokens.roll(1).masked_fill(tokens % 5 == 0, -100)
    shapes = (words, WIDTH), (WIDTH, WIDTH), (words,)
    return (
        tokens,
        labels,
        *(torch.nn.Parameter((torch.randn(each, device=device) / 2).to(dtype)) for each in shapes),
    )


def language_model(loss):
    """Its head has a bias, and is tied to its embedding."""

    def step(tokens, labels, table, weight, bias):
        return loss(F.linear((F.embedding(tokens, table) @ weight).tanh(), table, bias).float(), labels)

    return step


def results(fn, given):
    loss = fn(*given)
    return loss.detach(), *torch.autograd.grad(loss * 3, given[2:])


def logits_bytes(given):
    return given[0].numel() * WORDS * given[2].element_size()


def chunked_parts(run):
    return [
        each.reason.split(" and ", 1)[1].split(" in ")[0]
        for each in run.regions[0].plan.choices
        if each.action == "chunk"
    ]


def assert_chunked(name, device, backend, share=1.0, words=WORDS, **options):
    model, given = language_model((LINEAR | REPEATED)[name]), arguments(device, words=words)
    limit = int(share * logits_bytes(given))
    planned = js.compile(model, backend=backend, peak=limit, **options)
    with js.watch() as run:
        torch.testing.assert_close(results(planned, given), results(model, given), atol=1e-5, rtol=1e-4)
    assert chunked_parts(run) == (
        ["its loss and gradients"] if name in LINEAR else ["its loss", "its gradients"]
    )
    assert allocators_peak(lambda: results(planned, given), device) <= 1.02 * limit
    return model, planned


@pytest.mark.parametrize("name", LINEAR | REPEATED)
def test_a_step_fits_under_its_logits_with_eagers_gradients(name):
    assert_chunked(name, "cpu", "aot_eager")


@pytest.mark.full
@pytest.mark.parametrize("name", LINEAR | REPEATED)
def test_inductor_keeps_the_chunks_apart(name, device):
    assert_chunked(name, device, "inductor")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain", "perplexity"])
@pytest.mark.parametrize("words", [WORDS, WORDS + 1])
def test_a_head_is_chunked_though_inductor_pads_matmuls(name, words):
    """Neither the rows nor GPT-2's vocabulary are multiples of four, and only the vocabulary gains by it."""
    with js.watch() as run:
        assert_chunked(name, "cuda", "inductor", words=words, options={"force_shape_pad": True})
    assert any("constant_pad_nd" in node.op for node in run.regions[0].forward.nodes) == (words != WORDS)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_the_rows_may_be_dynamic(device, backend):
    model, planned = assert_chunked("z-loss", device, backend, 1.9, dynamic=True)
    given = arguments(device, length=211)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(results(planned, given), results(model, given), atol=1e-5, rtol=1e-4)


def test_forward_makes_the_gradients_with_no_second_matmul():
    model, given = language_model(flat_loss), arguments()
    planned = js.compile(model, backend="aot_eager", peak=logits_bytes(given))
    flops = [
        sum(span.flops for span in js.capture(each, given, backend="aot_eager", profile=1).profile.spans)
        for each in (model, planned)
    ]
    assert flops[1] == pytest.approx(flops[0], rel=0.02)


@pytest.mark.parametrize(
    ("device", "way"),
    [
        pytest.param(device, way, marks=pytest.mark.gpu if device == "cuda" else pytest.mark.full)
        for device in ("cpu", "cuda")
        for way in ("bfloat16", "autocast", "float16")
    ],
)
def test_gradients_stay_as_close_to_float32s_as_inductors(device, way):
    model, given = (
        language_model(flat_loss),
        arguments(device, 512, torch.float32 if way == "autocast" else getattr(torch, way)),
    )

    def step(*given):
        with torch.autocast(device, torch.bfloat16, enabled=way == "autocast"):
            return model(*given) * 1024

    exact = results(lambda *each: model(*each) * 1024, (*given[:2], *(each.float() for each in given[2:])))

    def errors(fn):
        return torch.stack(
            [torch.dist(a.float(), b) / b.norm() for a, b in zip(results(fn, given), exact, strict=True)]
        )

    with js.watch() as run:
        found = errors(js.compile(step, peak=given[0].numel() * WORDS * (2 if device == "cuda" else 3)))
    assert len(chunked_parts(run)) == 1 + (way == "float16")
    assert (found <= 1.3 * errors(torch.compile(step)) + 1e-4).all()


def test_predictions_may_be_returned_beside_the_loss():
    model = language_model(lambda logits, labels: (flat_loss(logits, labels), logits.argmax(-1)))
    given = arguments()

    def step(fn):
        loss, predictions = fn(*given)
        return predictions, torch.autograd.grad(loss, given[2:])

    planned = js.compile(model, backend="aot_eager", peak=logits_bytes(given))
    torch.testing.assert_close(step(planned), step(model))


def test_returned_logits_may_be_written_to_before_backwards_chunks():
    model = language_model(lambda logits, labels: (REPEATED["perplexity"](logits, labels), logits))
    given = arguments()

    def step(fn):
        loss, logits = fn(*given)
        logits.detach().zero_()
        return torch.autograd.grad(loss, given[2:])

    planned = js.compile(model, backend="aot_eager", peak=1.9 * logits_bytes(given))
    torch.testing.assert_close(step(planned), step(model))


def test_with_room_the_head_stays_whole():
    given = arguments()
    planned = js.compile(language_model(flat_loss), backend="aot_eager", peak=10 * logits_bytes(given))
    assert not chunked_parts(js.capture(planned, given))


def test_a_refusal_names_the_op_that_kept_the_head_whole():
    def shifted(logits, labels):
        return flat_loss(logits[:, :-1], labels[:, 1:])

    given = arguments()
    with pytest.raises(js.PeakError, match=r"not chunked, since aten.slice.Tensor at test_chunking.py:\d+"):
        js.compile(language_model(shifted), backend="aot_eager", peak=logits_bytes(given))(*given)


@pytest.mark.gpu
def test_offloads_that_the_plan_ends_before_the_chunks_end_before_them_in_inductors_code():
    def step(x, labels, weight, head):
        for _ in range(8):
            x = (x @ weight).tanh()
        return F.cross_entropy(x @ head, F.pad(labels[1:], (0, 1), value=-100))

    with torch.device("cuda"):
        weights = ((torch.randn(4096, each) / 64).requires_grad_() for each in (4096, 32768))
        given = torch.randn(8192, 4096), torch.randint(32768, (8192,)), *weights
    (region,) = js.capture(js.compile(step, peak="1500MiB"), given).regions
    planned = " ".join(node.op for node in region.forward.nodes)
    generated = "".join(re.findall(r"^ +(?:\w+ = )?torch\.ops\.jointscope\.\w+", region.forward_code, re.M))
    early = [each.split("add_matmul_")[0].count("finish_move") for each in (planned, generated)]
    assert "add_matmul_" in planned
    assert 0 < early[0] <= early[1]
    assert region.plan.measured_bytes <= region.plan.limit_bytes
