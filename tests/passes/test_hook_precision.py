"""Under a lossy hook, a gradient is within the hook's documented error, or the tensor is spared."""

import contextlib
import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import jointscope as js
from jointscope.internals import backends
from options import share
from programs.hooks import error, gradients
from programs.real_models import gpt2
from programs.small import leaf

# From docs/reducing-memory.md.
GRADIENT_ERRORS = {"bf16": 0.01, "fp8": 0.08, "int8": 0.04}
SIDE, BATCHES = 64, 40


# Inductor decomposes ops before the partition, so that backward has other readers than under aot_eager.
SETTINGS = [
    {"backend": "aot_eager", "partition": "min-cut"},
    {"backend": "aot_eager", "partition": "ordered"},
    {"backend": "inductor", "partition": "min-cut"},
]


@pytest.fixture
def _no_codegen(monkeypatch):
    """Inductor's graphs run op by op, which saves building C++ for each of them."""
    monkeypatch.setattr(backends.Codegen, "whole", lambda self: backends.uncompiled(self._module))


def compiled(fn, hook, **options):
    torch.compiler.reset()
    return js.compile(fn, saved=getattr(js.hooks, hook), **{"backend": "aot_eager"} | options)


def is_elementwise_or_reduction(info):
    from torch.testing._internal.opinfo import core

    overloads = getattr(torch.ops.aten, info.aten_name or info.name, None)
    tags = (
        {tag for name in overloads.overloads() for tag in getattr(overloads, name).tags} if overloads else ()
    )
    return (
        isinstance(info, core.UnaryUfuncInfo | core.BinaryUfuncInfo | core.ReductionOpInfo)
        or not {torch.Tag.pointwise, torch.Tag.reduction}.isdisjoint(tags)
        or bool(re.search("cum(sum|prod|max|min)|softmax|logsumexp", info.name))
    )


@pytest.fixture(scope="module")
def op_database():
    """Every pointwise op and reduction in torch's own list that has a gradient in float32."""
    # The import freezes the flags of torch.backends, which later tests set.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    differentiable = (each for each in op_db if each.supports_autograd and not each.name.startswith("__"))
    return [
        each
        for each in differentiable
        if torch.float32 in each.supported_backward_dtypes("cpu") and is_elementwise_or_reduction(each)
    ]


def operand(like, scale, domain):
    values, (low, high) = scale * torch.randn((SIDE,) if like.dim() == 1 else (SIDE, SIDE)), domain
    if not like.is_floating_point():
        return (values > 0).to(like.dtype)
    if low is not None and high is not None:
        values = low + (high - low) * (0.001 + 0.998 * values.sigmoid())
    elif low is not None:
        values = low + 0.001 + values.abs()
    return values.requires_grad_()


def program_of(info, sample):
    """The sample's call, on the results of matmuls, which a partitioner must save."""
    given, identity = [sample.input, *sample.args, *sample.kwargs.values()], torch.eye(SIDE)
    places = [at for at, each in enumerate(given) if isinstance(each, torch.Tensor)]
    count, keywords = 1 + len(sample.args), list(sample.kwargs)

    def program(*operands):
        values = list(given)
        for at, each in zip(places, operands, strict=True):
            values[at] = each @ identity if each.is_floating_point() else each
        result = info.op(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
        # An output is never compressed, so the op's result must not be one.
        return (result[0] if isinstance(result, tuple | list) else result) * 2

    domain = getattr(info, "domain", (None, None))
    return program, [[operand(given[at], scale, domain) for at in places] for scale in (0.3, 1.0, 10.0)]


def gradient(program, operands):
    output = program(*operands)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    wanted = [each for each in operands if each.requires_grad]
    found = torch.autograd.grad(output, wanted, weights, allow_unused=True, materialize_grads=True)
    return torch.cat([each.flatten() for each in found]).double()


def eager_case(info):
    """The largest sample that also works on our matrices, with eager's gradient at each scale."""
    samples = info.sample_inputs("cpu", torch.float32)
    for sample in sorted(samples, key=lambda each: (each.input.dim() != 2, -each.input.numel())):
        program, inputs = program_of(info, sample)
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            return program, [(operands, gradient(program, operands)) for operands in inputs]
    pytest.fail(f"no sample of {info.full_name} runs")


@pytest.mark.usefixtures("_no_codegen")
@pytest.mark.parametrize("batch", share(range(BATCHES), 1))
def test_each_op_of_torchs_database_keeps_its_gradient(batch, op_database):
    assert len(op_database) > 170
    wrong = {}
    for info, hook in itertools.product(op_database[batch::BATCHES], GRADIENT_ERRORS):
        program, cases = eager_case(info)
        for settings in SETTINGS:
            step = compiled(program, hook, **settings)
            for operands, exact in cases:
                got, wanted = (each.where(exact.isfinite(), 0) for each in (gradient(step, operands), exact))
                if not (got - wanted).norm() <= GRADIENT_ERRORS[hook] * wanted.norm():
                    wrong[info.full_name, hook, str(settings)] = (
                        (got - wanted).norm() / wanted.norm()
                    ).item()
    assert not wrong


SENSITIVE = {
    "a learned temperature": lambda z, scale: (z * scale).logsumexp(1).sum(),
    "dividing by one": lambda z, scale: F.cross_entropy(z / scale.reciprocal(), torch.arange(64)),
    "one for each column": lambda z, scale: (z * scale.expand(64).clone()).logsumexp(1).sum(),
    "a soft minimum": lambda z, scale: (-z * scale).logsumexp(1).sum(),
    "the largest magnitude": lambda z, scale: z.norm(p=math.inf, dim=1).sum() * scale,
    "the log of a softmax": lambda z, scale: F.nll_loss((2 * z).softmax(1).log(), torch.arange(64)) * scale,
    "lgamma": lambda z, scale: z.lgamma().sum() * scale,
    "acos": lambda z, scale: z.tanh().mul(0.999).acos().sum() * scale,
    "logcumsumexp": lambda z, scale: (z * scale).logcumsumexp(1).sum(),
    "a fast sine": lambda z, scale: (30 * z).sin().sum() * scale,
    "sqrt": lambda z, scale: z.square().add(1e-9).sqrt().sum() * scale,
    "logit": lambda z, scale: z.sigmoid().logit().square().sum() * scale,
    "a small residual": lambda z, scale: F.mse_loss(z, z.detach().round(decimals=2)) * scale,
    "a divisor": lambda z, scale: (scale / z).sum(),
    "a squared divisor": lambda z, scale: (scale / z.square()).sum(),
    "a root": lambda z, scale: z.abs().pow(0.3).sum() * scale,
    "binary cross-entropy": lambda z, scale: F.binary_cross_entropy((2 * z).sigmoid(), torch.eye(64)) * scale,
}


@pytest.mark.usefixtures("_no_codegen")
@pytest.mark.parametrize("program", SENSITIVE)
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda each: "-".join(each.values()))
@pytest.mark.parametrize("hook", ["fp8", "int8", pytest.param("bf16", marks=pytest.mark.full)])
def test_what_magnifies_a_small_error_does_not_spoil_the_gradients(program, hook, settings):
    def loss(x, w, scale):
        return SENSITIVE[program](x @ w, scale)

    args = leaf(64, 64), torch.randn(64, 64) / 8, torch.tensor(20.0, requires_grad=True)
    got, expected = (gradients(fn, *args)[:1] for fn in (compiled(loss, hook, **settings), loss))
    assert error(got, expected) < min(0.05, GRADIENT_ERRORS[hook])


@pytest.mark.parametrize(
    ("activation", "backend"),
    [
        (nn.ReLU(), "inductor"),
        (nn.ReLU(), "aot_eager"),
        (nn.LeakyReLU(inplace=True), "aot_eager"),
        (nn.ReLU6(inplace=True), "aot_eager"),
    ],
    ids=str,
)
@pytest.mark.usefixtures("_no_codegen")
def test_int8_does_not_flip_an_activations_mask_and_says_why(activation, backend):
    model = nn.Sequential(
        *(each for _ in range(3) for each in (nn.Linear(128, 128), activation)), nn.Linear(128, 8)
    )
    x, weights = leaf(256, 128), torch.randn(256, 8)

    def loss(x):
        return (model(x) * weights).sum()

    step = compiled(loss, "int8", backend=backend)
    assert error(gradients(step, x), gradients(loss, x)) < 0.01
    spared = [each for each in js.capture(step, (x,)).regions[0].saved if "not compressed" in each.reason]
    assert len(spared) == 3
    assert all("can magnify its rounding error to over 4%" in each.reason for each in spared)


def recomputed(fn):
    return lambda h: checkpoint(fn, h, use_reentrant=False)


def rotated(h):
    angles = torch.polar(torch.ones(64, 32), torch.arange(32.0).expand(64, 32))
    query = torch.view_as_real(torch.view_as_complex(h.view(64, 32, 2)) * angles).flatten(1)
    return query @ query.T


# Each hides its sensitive reader, or has values that cannot be tried out.
AWKWARD = {
    "cross-entropy": lambda h: F.cross_entropy(20 * h, torch.arange(64)),
    "a size from data": lambda h: (30 * h[h[:, 0] > 0]).sin().mean(),
    "a transpose": lambda h: (30 * (h - h.T)).sin(),
    "pairs of rows": lambda h: (30 * (h[:, None] - h[None])).sin().mean(0),
    "a large mean": lambda h: F.layer_norm(h + 30, (64,)),
    "a recomputed sum": recomputed(lambda h: (30 * h.sum(1, keepdim=True)).sin()),
    "a recomputed count": recomputed(lambda h: h.relu().sum() / (h > 0).sum()),
    "complex numbers": rotated,
    "a complex view": lambda h: (30 * torch.view_as_complex(h.view(64, 32, 2)).real).sin().sum() + h @ h / 99,
}


@pytest.mark.usefixtures("_no_codegen")
@pytest.mark.parametrize("program", AWKWARD)
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda each: "-".join(each.values()))
def test_what_cannot_be_seen_through_is_spared(program, settings):
    def loss(x):
        return (AWKWARD[program](x @ weight) * scales).sum()

    x, weight, scales = leaf(64, 64), torch.randn(64, 64) / 8, torch.randn(64, 64)
    step = compiled(loss, "fp8", fullgraph=True, **settings)
    assert error(gradients(step, x), gradients(loss, x)) < GRADIENT_ERRORS["fp8"]


@torch.library.custom_op("jointscope_tests::opaque_slope", mutates_args=())
def opaque_slope(x: torch.Tensor) -> torch.Tensor:
    return (100 * x).cos()


opaque_slope.register_fake(torch.empty_like)


class Wave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (100 * x).sin() / 100

    @staticmethod
    def backward(ctx, gradient):
        return gradient * opaque_slope(*ctx.saved_tensors)


def test_a_reader_that_cannot_be_looked_into_gets_the_exact_tensor():
    def loss(x, w):
        return Wave.apply(x @ w).sum()

    args, step = (leaf(64, 64), leaf(64, 64)), compiled(loss, "bf16", partition="ordered")
    assert error(gradients(step, *args), gradients(loss, *args)) < 1e-6
    (saved,) = [each for each in js.capture(step, args).regions[0].saved if each.kind == "activation"]
    assert "opaque_slope" in saved.reason.partition("not compressed")[2]


def test_an_error_is_followed_through_a_recomputed_matmul():
    def loss(x, w):
        return checkpoint(lambda h: (h @ w).mul(30).sin(), x @ w, use_reentrant=False).sum()

    args = leaf(64, 64), torch.randn(64, 64) / 8
    assert error(gradients(compiled(loss, "fp8"), *args), gradients(loss, *args)) < 1e-4


@pytest.mark.parametrize("activation", [F.silu, F.gelu, F.logsigmoid])
@pytest.mark.usefixtures("_no_codegen")
def test_the_input_of_an_activation_is_still_packed(activation):
    step = compiled(lambda x, w: (activation(x @ w) * x).sum(), "fp8", backend="inductor")
    (region,) = js.capture(step, (leaf(64, 64), leaf(64, 64))).regions
    assert {each.dtype for each in region.saved if each.packs and each.shape == (64, 64)} == {"float8_e4m3fn"}
    assert not any("not compressed" in each.reason for each in region.saved)


@pytest.mark.parametrize("partition", ["min-cut", "ordered"])
def test_lossy_hooks_spare_a_transformers_statistics_and_mask(partition):
    model, args, _ = gpt2("cpu", layers=1, width=64, batch=2, length=16)
    step = js.compile(model.eval().transformer, backend="aot_eager", saved=js.hooks.fp8, partition=partition)
    (region,) = js.capture(step, args).regions
    exact = [
        each
        for each in region.saved
        if each.kind == "activation" and not each.packs and each.dtype == "float32"
    ]
    # The last is GELU's tanh, which aot_eager saves. Its backward, 1 - tanh², cancels.
    assert {each.shape for each in exact if not each.is_output} == {
        (2, 16, 1),
        (2, 1, 16),
        (2, 1, 16, 16),
        (2, 16, 256),
    }
    assert all("not compressed, because" in each.reason for each in exact if not each.is_output)


def attention(x, w):
    query = (x @ w)[None, None]
    return F.scaled_dot_product_attention(query, query, query, attn_mask=causal(x)).square().sum()


def causal(x):
    return torch.ones(len(x), len(x), dtype=torch.bool).tril()


MASKED = {
    "attention": attention,
    "cross-entropy": lambda x, w: F.cross_entropy(
        (x @ w).masked_fill(~causal(x), -math.inf), torch.arange(8)
    ),
    "a finite mask": lambda x, w: (x @ w).masked_fill(~causal(x), -1e9).log_softmax(1).diag().sum(),
    "a masked maximum": lambda x, w: (x @ w).masked_fill(~causal(x), -math.inf).amax(1).sum(),
    "a masked sigmoid": lambda x, w: F.softplus((x @ w).masked_fill(~causal(x), -math.inf)).sum(),
    "sizes from data": lambda x, w: (x[x[:, 0] > 0] @ w).sin().sum(),
}


@pytest.mark.parametrize("program", MASKED)
def test_masks_do_not_spoil_the_gradients(program):
    args = leaf(8, 8), (leaf(8, 8) / 4).detach().requires_grad_()
    step = js.compile(MASKED[program], backend="aot_eager", saved=js.hooks.fp8, fullgraph=True)
    assert error(gradients(step, *args), gradients(MASKED[program], *args)) < 0.1
