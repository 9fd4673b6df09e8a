"""Each finding of a profile names its line and its cost, and goes when its fix is applied."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import jointscope as js
from jointscope.analysis.findings.profile import _slower, _waiting
from jointscope.model.profile import Gap, Profile
from jointscope.record.profile.masks import kind_of
from programs.profiled import Classifier, Stack, train


def found(run, code):
    return [each for each in run.findings if each.code == code]


def classify(returns, rows=512, device="cpu", backend="aot_eager"):
    model = torch.compile(Classifier(returns).to(device), backend=backend)
    labels = torch.zeros(rows, dtype=torch.long, device=device)
    x, optimizer = torch.randn(rows, 16, device=device), torch.optim.SGD(model.parameters())
    return train(lambda x: model(x, labels)[0], x, steps=3, optimizer=optimizer)[0]


def test_returned_logits_cost_what_leaving_them_out_gains(device):
    run = classify(lambda loss, logits: (loss, logits), 4096 if device == "cuda" else 512, device)
    (finding,) = found(run, "unused-output")
    assert (finding.severity, finding.source.text) == ("warning", "logits = self.head(x)")
    for returns in (lambda loss, logits: (loss, logits.detach()), lambda loss, logits: (loss,)):
        mended = classify(returns, 4096 if device == "cuda" else 512, device)
        assert not found(mended, "unused-output")
    gained = (run.profile.peak_bytes - mended.profile.peak_bytes) / 2**20
    assert f"costs about {gained:.1f} MiB of the peak" in finding.message


def test_a_small_unused_output_is_no_warning():
    (finding,) = found(classify(lambda loss, logits: (loss, logits[:1, :2] * 2)), "unused-output")
    assert finding.severity == "info"


def attend(mask, device="cpu", backend="aot_eager", **options):
    def attention(q):
        return functional.scaled_dot_product_attention(q, q, q, attn_mask=mask, **options).sum()

    q = torch.randn(
        1, 4, 64, 16, device=device, dtype=torch.bfloat16 if device == "cuda" else None, requires_grad=True
    )
    return js.capture(attention, (q,), backend=backend, profile=1)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_causal_mask_is_named_and_a_padding_mask_is_not(device, backend):
    causal = torch.ones(64, 64, dtype=torch.bool, device=device).tril()
    (finding,) = found(attend(causal, device, backend), "dense-mask")
    assert "scaled_dot_product_attention" in finding.source.text
    assert "attn_mask=None, is_causal=True" in finding.fix
    assert not found(attend(None, device, backend, is_causal=True), "dense-mask")
    causal[1:, 0] = False
    assert not found(attend(causal, device, backend), "dense-mask")


def test_a_mask_is_needed_if_any_one_entry_is_not_causal():
    causal = torch.full((300, 300), -torch.inf).triu(1).expand(2, 3, -1, -1)
    assert kind_of(causal) == kind_of(causal.clamp(min=-1e4)) == "causal"
    assert kind_of(torch.zeros(2, 1, 1, 300)) == "empty"
    for row, column in torch.randint(300, (20, 2)).tolist():
        changed = causal.clone()
        changed[1, 2, row, column] = -0.5
        assert kind_of(changed) == "needed"


def test_a_line_that_becomes_many_ops_is_worse_than_eager_until_it_is_disabled():
    def unrolls(x):
        return sum(x.sin() for _ in range(100 if torch.compiler.is_compiling() else 1))

    def slower(fn):
        x = torch.randn(512, 1024, requires_grad=True)  # so large that no pause of the host matters
        run = js.capture(lambda x: fn(x.cos()).sum(), (x,), backend="aot_eager", profile=3)
        return [
            each.source.text for each in found(run, "worse-than-eager") if "This line became" in each.message
        ]

    assert [text.partition("(")[0] for text in slower(unrolls)] == ["return sum"]
    assert not [text for text in slower(torch.compiler.disable(unrolls)) if "return sum" in text]


def test_many_small_regions_are_worse_than_eager_until_they_are_one():
    def slow_to_call(graph, examples):
        return lambda *args: time.sleep(0.02) or graph(*args)

    def layer(x):
        return x.sin()

    def step(x, in_pieces):
        time.sleep(0.1)  # so long that no pause of the host matters
        for _ in range(25):
            if in_pieces:
                torch._dynamo.graph_break()
            x = layer(x)
        return x.sum()

    def fixes(in_pieces):
        run = js.capture(
            step, (torch.ones(4, requires_grad=True), in_pieces), backend=slow_to_call, profile=1
        )
        return [each.fix.partition(" of ")[0] for each in found(run, "worse-than-eager")]

    assert fixes(True) == ["Compile a larger part"]
    assert not fixes(False)


@pytest.mark.parametrize(("launches", "fix"), [(1, "Compile a larger part"), (9, "Write it with other ops")])
def test_a_line_with_a_small_share_of_the_loss_is_blamed_only_for_more_launches(launches, fix):
    run = js.capture(lambda x: x.sin(), (torch.ones(4),), backend="aot_eager", profile=1)._current()
    span = next(each for each in run.profile.spans if each.source)

    def profile(seconds, spans):
        return SimpleNamespace(seconds=seconds, spans=[replace(span, seconds=each) for each in spans])

    (finding,) = _slower(run, profile(0.1, [0.02 / launches] * launches), profile(0.001, [0.001]))
    assert finding.fix.startswith(fix)


def test_an_output_that_needs_no_gradient_is_not_blamed():
    run = classify(lambda loss, logits: (loss, logits.argmax(1), (logits * 2).detach(), logits))
    assert [each.source.text for each in found(run, "unused-output")] == ["logits = self.head(x)"]


def test_an_output_that_a_second_backward_uses_is_not_unused():
    both, x = torch.compile(lambda x: (x * 2, x * 3), backend="aot_eager"), torch.ones(64, requires_grad=True)

    def step(x):
        first, second = both(x)
        first.sum().backward(retain_graph=True)
        return second.sum()

    assert not found(train(step, x, steps=3, optimizer=torch.optim.SGD([x]))[0], "unused-output")


def test_a_graph_break_that_raises_the_peak_is_named():
    def step(x, breaks):
        hidden = x.repeat(64, 1)
        loss = hidden.sum()
        if breaks:
            torch._dynamo.graph_break()
        return loss + hidden[0, 0].detach()

    def larger(breaks):
        run = js.capture(
            step, (torch.randn(64, 256, requires_grad=True), breaks), backend="aot_eager", profile=1
        )
        return [each for each in found(run, "worse-than-eager") if "peak" in each.message]

    assert [each.source.text for each in larger(True)] == ["torch._dynamo.graph_break()"]
    assert not larger(False)


@pytest.mark.gpu
def test_a_sync_is_named_and_goes_with_its_fix():
    model, x = Stack(1024).cuda(), torch.randn(4096, 1024, device="cuda")

    def reading(x):
        loss = model(x)
        print(loss.item())
        return loss

    run, _ = train(reading, x, optimizer=torch.optim.SGD(model.parameters()))
    assert [each.source.text for each in found(run, "host-sync")] == ["print(loss.item())"]
    assert not found(train(model, x)[0], "host-sync")


@pytest.mark.gpu
def test_a_step_is_host_bound_until_it_is_replayed():
    """Both waits are so long that other processes on the GPU do not change the outcome."""
    model, x = Stack(256).cuda(), torch.randn(512, 256, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)

    def step(x):
        time.sleep(0.8)
        torch.cuda._sleep(300_000_000)
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    def findings(step, calls):
        with js.watch(profile=1) as run:
            for _ in range(calls):
                step(x)
        assert run.profile
        return found(run, "host-bound")

    assert findings(step, 5)
    assert not findings(js.graphed(step), 7)


@pytest.mark.parametrize(("late", "expected"), [(0.8, 1), (0.01, 0)])
def test_only_idle_time_before_a_late_launch_is_blamed_on_python(late, expected):
    profile = Profile(seconds=1.0, idle_seconds=0.8, gaps=(Gap(0.0, late),))
    assert len(list(_waiting(profile))) == expected


def test_a_diff_pairs_modules_whose_names_begin_with_a_variable():
    x = torch.randn(256, 32)
    model = Stack()
    runs = [js.capture(each, (x,), backend="aot_eager", profile=1) for each in (model, lambda x: model(x))]
    assert not [each for each in js.diff(*runs).memory if "layers" in each.what]
