"""memory=: the limit holds from the first step, the slack is used, and training is unchanged."""

import functools
import gc
import itertools
import os
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import jointscope as js
from jointscope.internals import profiling
from jointscope.runtime.limit import known_passes
from programs.limit_on_ranks import LIMIT
from programs.limited import MIB, ROWS, Block, Stack, account, build, train
from programs.ranks import on_two_ranks
from programs.real_models import llama

pytestmark = pytest.mark.usefixtures("repeatable_plans")


def limited(memory, backend="aot_eager", **options):
    return functools.partial(js.compile, backend=backend, memory=memory, **options)


def peaks_and_losses(how, compile_fn, device="cpu", sizes=None, **loop):
    gc.collect()
    with account(device) as found:
        losses = train(*build(how, compile_fn, device, **sizes or {}), after_step=found.end_step, **loop)
    return found.peaks, losses


def lowest_limit(how, device="cpu", sizes=None, **loop):
    with pytest.raises(js.PeakError) as refusal:
        train(*build(how, limited(MIB), device, **sizes or {}), **loop)
    return refusal.value.lowest_bytes


@pytest.mark.parametrize("how", ["whole", "blocks", pytest.param("break", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "share", [0.5, *(pytest.param(each, marks=pytest.mark.full) for each in (0.15, 0.85))]
)
def test_every_step_is_under_the_limit_and_later_ones_use_the_room(how, share, device):
    pinned = None if share < 0.5 else 0  # the solver's first answer may offload more than it has to
    lowest = lowest_limit(how, device)  # first, since on a GPU planning adds a cuBLAS workspace
    plain, expected = peaks_and_losses(how, lambda each: each, device)
    limit = int(lowest + share * (max(plain) - lowest))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*memory=")
        peaks, losses = peaks_and_losses(how, limited(limit, pinned=pinned), device)
    assert max(peaks) <= limit < max(plain)
    assert peaks[-1] > 0.99 * limit - 2.5 * MIB  # 1% is a margin, and an activation has 2 MiB
    assert losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("how", ["blocks", pytest.param("break", marks=pytest.mark.full)])
def test_the_profile_of_inductors_step_is_under_the_limit(how):
    with js.watch(profile=1) as run:
        losses = train(*build(how, limited("20MiB", "inductor")), steps=8)
    run.assert_clean(ignore=["graph-break"])
    assert 17 * MIB < run.profile.peak_bytes <= run.profile.limit_bytes == 20 * MIB
    assert losses == pytest.approx(train(*build(how, lambda each: each), steps=8), rel=1e-4)


def test_it_holds_when_the_optimizer_makes_its_state_and_when_gradients_accumulate():
    loop = {"sizes": {"width": 256, "layers": 4}, "rows": 512, "accumulation": 3, "steps": 3}
    plain, expected = peaks_and_losses("blocks", lambda each: each, **loop)
    limit = max(plain) - 5 * MIB
    torch._dynamo.utils.counters.clear()
    peaks, losses = peaks_and_losses("blocks", limited(limit), **loop)
    assert peaks[0] < limit - 2.5 * MIB < peaks[-1] <= limit
    assert max(peaks) <= limit
    assert losses == pytest.approx(expected, rel=1e-5)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2


def test_blocks_that_share_a_graph_get_different_plans_and_the_last_recomputes_least():
    with js.watch() as run:
        train(*build("blocks", limited("20MiB")), steps=3)
    assert not run.findings
    plans = {at: region.plan for region in run.regions for at in region.plan.calls}
    added = [plans[at].added_seconds for at in range(6)]
    assert added == sorted(added, reverse=True)
    assert added[0] > added[-1]
    assert [run.regions[0].name, run.regions[1].name[:15]] == ["Block (earlier steps)", "Block (calls 1-"]


@pytest.mark.parametrize("how", ["whole", "blocks"])
def test_with_room_to_spare_nothing_is_recomputed(how):
    with js.watch() as run:
        train(*build(how, limited("50%"), layers=3), steps=3)
    _, region = run.regions
    assert region.name == {"whole": "Stack", "blocks": "Block"}[how]
    assert {each.action for each in region.plan.choices} == {"keep"}


def test_it_holds_for_lengths_in_any_order_and_stays_clear_of_the_recompile_limit():
    rows = [256, 1024, 512, 700, 900, 2048, 300, 1500, 2000, 1800, 1900, 2048]
    with torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True):
        peaks, losses = peaks_and_losses("blocks", limited("20MiB"), rows=rows, steps=len(rows))
    assert max(peaks) <= 20 * MIB
    assert peaks[-1] > peaks[5] + 4 * MIB  # the first of 2048 rows had the lowest plan
    assert losses == pytest.approx(train(*build("blocks", lambda each: each), len(rows), rows=rows), rel=1e-5)


@pytest.mark.full
def test_when_more_comes_to_stay_between_steps_it_makes_room_at_once():
    with account() as found:
        model, step = build("blocks", limited("22MiB"))
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, step, optimizer=optimizer, after_step=found.end_step)
        model.register_buffer("average", torch.zeros(MIB))
        found.restart()
        train(model, step, steps=7, optimizer=optimizer, after_step=found.end_step)
    assert found.peaks[6] + 3 * MIB < found.peaks[-1]
    assert max(found.peaks) <= 22 * MIB


def test_a_step_with_more_calls_is_announced_and_then_fits():
    with account() as found:
        model, step = build("blocks", limited("22MiB"))
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, step, optimizer=optimizer)
        twice = lambda x: step(x) + step(x)  # noqa: E731
        with pytest.warns(UserWarning, match="calls Block more often"):
            train(model, twice, steps=1, optimizer=optimizer)
        found.restart()
        train(model, twice, steps=7, optimizer=optimizer, after_step=found.end_step)
    assert found.peaks[0] < max(found.peaks) <= 22 * MIB


def test_plans_that_turn_out_too_large_are_reported_and_tightened(monkeypatch):
    monkeypatch.setattr(known_passes, "_MARGIN", -0.2)
    model, step = build("blocks", limited("20MiB"))
    train(model, step, steps=2, optimizer=(optimizer := torch.optim.AdamW(model.parameters())))
    monkeypatch.undo()
    with js.watch(profile=1) as run, pytest.warns(UserWarning, match="which is over the limit of 20.0 MiB"):
        train(model, step, steps=12, optimizer=optimizer)
    assert [each.code for each in run.findings] == ["over-limit"]
    assert 16 * MIB < run.profile.peak_bytes <= 20 * MIB


@pytest.mark.full
def test_it_packs_with_saved_hooks_where_that_is_the_cheapest():
    _, step = build("whole", limited("23MiB", saved=js.hooks.bf16), width=256, layers=4)
    run = js.capture(step, (torch.randn(512, 8),), profile=1)
    (region,) = run.regions
    assert "compress" in {each.action for each in region.plan.choices}
    assert run.profile.peak_bytes <= 23 * MIB
    assert not run.findings + run.unchecked


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_an_eager_checkpoint_both_runs_follow_one_plan(reentrant):
    def losses(compile_fn):
        model, _ = build("blocks", compile_fn, layers=3)
        first, *rest = model.layers

        def step(x):
            x = first(model.stem(x))
            for layer in rest:
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return x.square().mean()

        return train(model, step)

    with pytest.warns(UserWarning, match="inside an eager activation checkpoint"):
        assert losses(limited("1GiB")) == pytest.approx(losses(lambda each: each), rel=1e-5)


@pytest.mark.parametrize("options", [{"memory": "1GiB"}, {"peak": "1GiB"}, {"saved": lambda saved: None}])
def test_compiled_code_does_not_keep_the_inputs_that_it_was_compiled_for(options, backend):
    x = torch.ones(8, requires_grad=True) * 2
    alive = weakref.ref(x)
    step = js.compile(lambda x: x.sin().sum(), backend=backend, **options)
    step(x).backward()
    del x
    gc.collect()
    assert alive() is None


def test_it_leaves_the_profiler_to_the_user():
    model, step = build("whole", limited("1GiB"), layers=1)
    x = torch.randn(ROWS, 8)
    step(x)
    assert not profiling.is_running()
    kept = step(x)
    with torch.profiler.profile() as profile:
        kept.backward()
        with pytest.warns(UserWarning, match="a profiler is running"):
            step(x).backward()
    assert any(each.name == "aten::mm" for each in profile.events())
    train(model, step)
    assert not profiling.is_running()


def test_a_refusal_comes_before_any_parameter_changes_and_its_limit_holds():
    model, step = build("blocks", limited("5MiB"))
    before = [each.clone() for each in model.parameters()]
    with js.watch() as run, pytest.raises(js.PeakError) as refusal:
        train(model, step)
    assert all(map(torch.equal, before, model.parameters()))
    for part in ("backward of Block (call 6 of 6)", "MiB  optimizer state", "KiB  parameters", "limited.py"):
        assert part in str(refusal.value)
    (finding,) = run.findings
    assert (finding.code, finding.severity) == ("over-limit", "error")
    peaks, _ = peaks_and_losses("blocks", limited(finding.fix.split('"')[1]))
    assert 0.95 * refusal.value.lowest_bytes < max(peaks) <= refusal.value.lowest_bytes


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.AdamW, foreach=True),
        functools.partial(torch.optim.AdamW, fused=True),
        functools.partial(torch.optim.SGD, momentum=0.9),
        functools.partial(torch.optim.Adafactor, foreach=True),
        functools.partial(type("Mine", (torch.optim.RMSprop,), {}), foreach=True),
        torch.optim.Adagrad,
    ],
    ids=["foreach", "fused", "momentum", "adafactor", "subclass", "adagrad"],
)
def test_what_the_optimizer_will_need_is_known_before_its_first_step(make):
    def run(compile_fn, after_step=lambda: None):
        model, step = build("blocks", compile_fn, width=256, layers=4)
        train(model, step, steps=2, rows=8, optimizer=make(model.parameters()), after_step=after_step)

    with account() as found:
        run(lambda each: each, found.end_step)
    with pytest.raises(js.PeakError) as refusal:
        run(limited(MIB))
    assert refusal.value.lowest_bytes == pytest.approx(max(found.peaks), rel=0.02)


def test_another_librarys_optimizer_is_named_as_unchecked():
    class Sign(torch.optim.SGD):
        def step(self):
            steps.append(None)

    steps = []
    model, step = build("whole", limited("1GiB"), layers=1)
    with js.watch() as run:
        train(model, step, steps=1, optimizer=Sign(model.parameters()))
    assert len(steps) == 1
    assert any("what Sign.step() allocates" in each for each in run.unchecked)


@pytest.mark.full
def test_forwards_without_a_backward_do_not_keep_training_from_its_plans():
    with account() as found:
        model, step = build("blocks", limited("20MiB"))
        for _ in range(5):
            last = step(torch.randn(ROWS, 8))
        merged = step(torch.randn(ROWS, 8))
        del last
        merged.backward()
        model.zero_grad()
        train(model, step, after_step=found.end_step)
    assert 17 * MIB < found.peaks[-1] <= max(found.peaks) <= 20 * MIB


@pytest.mark.full
def test_a_generator_that_waits_for_a_second_backward_leaves_the_room_to_the_critic():
    with account() as found:
        generator, critic = (limited("16MiB")(each) for each in (Block(8), Stack(layers=3)))
        for _ in range(8):
            fake = generator(torch.randn(ROWS, 8))
            critic(fake.detach()).backward()
            critic(fake).backward()
            for each in (generator, critic):
                each.zero_grad()
            found.end_step()
    assert found.peaks[0] + 4 * MIB < found.peaks[-1] <= max(found.peaks) <= 16 * MIB


def test_a_retained_graph_counts_until_the_end_of_backward():
    with account() as found:
        model, step = build("blocks", limited("28MiB"), width=256, layers=4)
        for _ in range(5):
            step(torch.randn(512, 8)).backward(retain_graph=True)
            model.zero_grad()
            found.end_step()
    assert found.peaks[0] < max(found.peaks) <= 28 * MIB


@pytest.mark.full
def test_the_profiler_stops_with_the_cell_or_the_program():
    script = (
        "import IPython, torch, jointscope as js\n"
        "step = js.compile(lambda x: x.sin().sum(), backend='aot_eager', memory='1GiB')\n"
        "x, shell = torch.ones(4, requires_grad=True), IPython.InteractiveShell.instance()\n"
        "kept = step(x)\n"
        "assert torch.autograd._profiler_enabled()\n"
        "shell.run_cell('pass')\n"
        "assert not torch.autograd._profiler_enabled()\n"
        "del kept\n"
        "kept = step(x)\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Leaked" not in done.stderr


def test_a_step_that_the_device_cannot_hold_is_refused_without_running():
    step = js.compile(lambda x, w: (x * w).sin(), backend="aot_eager", memory="1GiB")
    with pytest.raises(js.PeakError, match="nor in all the memory of cpu"):
        step(torch.ones(2**21, 1), torch.ones(2**20, requires_grad=True))
    assert not profiling.is_running()


@pytest.mark.gpu
def test_in_a_new_process_the_limit_that_a_refusal_names_holds(tmp_path):
    """There cuBLAS has no workspaces yet."""
    program = """
import functools, jointscope as js
from programs.limited import build, train
def under(limit):
    train(*build("blocks", functools.partial(js.compile, backend="aot_eager", memory=limit), "cuda"), steps=3)
try:
    under(2**20)
except js.PeakError as error:
    lowest = error.lowest_bytes
under(lowest)
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[1], env=environment, check=True
    )


def test_two_values_raise_but_a_new_value_for_the_same_model_replaces_the_old():
    model, x = Stack(layers=2), torch.randn(8, 8)
    whole = [limited(each)(model) for each in ("1GiB", "2GiB")]
    for step in whole:
        step(x).backward()
    other = limited("3GiB")(Stack(layers=1))
    with pytest.raises(ValueError, match=r"memory=3\.00 GiB differs from memory=2\.00 GiB"):
        other(x)
    del whole, step
    other(x).backward()
    del other
    for at, memory in enumerate(("1GiB", "2GiB")):
        model.layers[at] = limited(memory)(model.layers[at])
    with pytest.raises(ValueError, match="differs from"):
        model(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "lots"}, "memory must be a number of bytes"),
        ({"memory": 0.9}, "memory must be a number of bytes"),
        ({"memory": "120%"}, "memory must be a percentage"),
        ({"memory": "1GiB", "pinned": -1}, "pinned must be a number of bytes from 0 up"),
        ({"pinned": "1GiB"}, "Pass memory= too"),
        ({"memory": "1GiB", "peak": "1GiB"}, "memory= cannot be combined with peak="),
        ({"memory": "1GiB", "mode": "reduce-overhead"}, "memory= cannot be combined with cudagraph trees"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        js.compile(torch.sin, **options)


@pytest.mark.parametrize("how", ["blocks", pytest.param("break", marks=pytest.mark.full)])
def test_peak_says_when_its_calls_add_up_and_memory_mends_that(how):
    def watched(compile_fn):
        with js.watch(profile=1) as run:
            train(*build(how, compile_fn))
        return run, [each for each in run.findings if each.code == "over-limit"]

    with pytest.warns(UserWarning, match="Pass memory="):
        run, (finding,) = watched(functools.partial(js.compile, backend="aot_eager", peak="15MiB"))
    assert "memory=" in finding.fix
    assert run.profile.peak_bytes > 20 * MIB
    assert not watched(limited("20MiB"))[1]


def test_peak_is_silent_when_the_calls_fit_together():
    with js.watch() as run:
        train(*build("blocks", functools.partial(js.compile, backend="aot_eager", peak="40MiB")), steps=2)
    assert not run.findings


@pytest.mark.filterwarnings("error:.*waiting for their backward")
def test_peak_does_not_count_the_calls_whose_results_are_gone():
    _, step = build("whole", functools.partial(js.compile, backend="aot_eager", peak="64MiB"))
    for _ in range(4):
        loss = step(torch.randn(ROWS, 8))
    assert loss.requires_grad


def test_the_host_counts_a_batch_that_only_a_frozen_stem_reads_once_the_model_is_called_with_it():
    def watched(calls_model):
        stem = torch.nn.Linear(1024, 64).requires_grad_(False)
        blocks = torch.nn.Sequential(*(limited("30MiB")(Block(64)) for _ in range(6)))
        model, batch = torch.nn.Sequential(stem, blocks), torch.randn(ROWS, 1024)
        with js.watch(profile=1) as run:
            train(model, lambda _: (model(batch) if calls_model else blocks(stem(batch))).sum())
        return run, [each for each in run.findings if each.code == "over-limit"]

    _, (finding,) = watched(calls_model=False)
    assert finding.fix.startswith("Pass the whole batch to a module")
    run, findings = watched(calls_model=True)
    assert not findings
    assert 25 * MIB < run.profile.peak_bytes <= 30 * MIB


@pytest.mark.parametrize("place", ["before the head", "before the loss"])
def test_a_refusal_blames_a_graph_break_only_between_the_head_and_its_loss(place):
    stem, head, labels = Block(16), torch.nn.Linear(16, 2048), torch.randint(2048, (512,))

    def model(x, place):
        x = stem(x)
        if place == "before the head":
            torch._dynamo.graph_break()
        logits = head(x)
        if place == "before the loss":
            torch._dynamo.graph_break()
        return torch.nn.functional.cross_entropy(logits, labels)

    with pytest.raises(js.PeakError) as refusal:
        limited("400KiB")(model)(torch.randn(512, 16), place).backward()
    assert ("Remove the graph break in model" in str(refusal.value)) == (place == "before the loss")
    if place == "before the loss":
        limited(refusal.value.lowest_bytes // 2)(model)(torch.randn(512, 16), "nowhere").backward()


def test_a_peak_outside_the_passes_is_found_in_the_profile():
    with js.watch(profile=1) as run:
        train(*build("blocks", limited("20MiB")), after_step=lambda: torch.ones(8 * MIB))
    (finding,) = run.findings
    assert (finding.code, finding.source.text[:6]) == ("over-limit", "train(")


def test_on_meta_tensors_the_estimate_is_that_of_the_lowest_plan():
    with torch.device("meta"):
        run = js.capture(limited("1GiB")(Stack()), (torch.empty(ROWS, 8),), profile=True)
    assert run.profile.peak_bytes < 12 * MIB  # unplanned, it takes 30
    assert any("keeps its lowest plan" in each for each in run.unchecked)


@pytest.mark.full
def test_it_counts_the_workspaces_of_convolutions(monkeypatch):
    # oneDNN's workspaces depend on the CPU. Without it, this convolution's is im2col's 18 MiB.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    # The first layer's gradient sets the lowest plan's peak, so measuring that plan misses the workspace.
    model = torch.nn.Sequential(
        torch.nn.Linear(160, 4 * 128 * 128, bias=False),
        torch.nn.Unflatten(1, (4, 128, 128)),
        *(torch.nn.Linear(128, 128) for _ in range(20)),
        torch.nn.Conv2d(4, 4, 3, padding=1),
    )
    run = js.capture(limited("95MiB")(model), (torch.randn(8, 160),), profile=1)
    assert not run.findings
    assert 88 * MIB < run.profile.peak_bytes <= 95 * MIB


@pytest.mark.full
@pytest.mark.parametrize("hows", [["ddp, cut at its buckets"], ["fsdp", "ddp"]])
def test_two_gloo_ranks_hold_the_limit_with_equal_plans_and_refuse_together(hows, tmp_path):
    ranks = on_two_ranks("limit_on_ranks", tmp_path, *hows)
    for how, results in itertools.product(hows, ranks):
        plain, planned = results[how, "plain"], results[how, "limited"]
        assert 0.8 * LIMIT < planned["peak"] <= LIMIT < plain["peak"]
        assert planned["plans"] == ranks[0][how, "limited"]["plans"]
        torch.testing.assert_close(planned["gradients"], plain["gradients"])
        assert results["other shape"]["peak"] <= LIMIT
        assert "cannot run under 29.0 MiB on rank 1" in results["one refuses"]


@pytest.mark.full
def test_in_an_unchanged_trainer_with_lora_and_accumulation(tmp_path):
    def trained(compile_fn):
        torch.manual_seed(0)
        model, (tokens,), _ = llama("cpu", width=64, batch=32)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
        model.forward = compile_fn(model.forward)
        options = {"max_steps": 5, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", use_cpu=True, **options)
        rows = [{"input_ids": each, "labels": each} for each in tokens]
        with js.watch(profile=1) as run:
            loss = transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss
        return loss, run.profile.peak_bytes

    expected, plain = trained(lambda each: each)
    loss, peak = trained(limited(plain // 2))
    assert loss == pytest.approx(expected, rel=1e-5)
    assert 0.4 * plain < peak <= plain // 2


@pytest.mark.gpu
def test_eager_code_that_grows_is_noticed_and_gets_its_room():
    limit = lowest_limit("blocks", "cuda") + 12 * MIB
    model, step = build("blocks", limited(limit), "cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, step, optimizer=optimizer)
    torch.cuda.reset_peak_memory_stats()

    def grown(x):
        return step(x) * torch.ones(2 * MIB, device="cuda")[0]  # autograd saves all of it

    with pytest.warns(UserWarning, match="The last step took"):
        train(model, grown, steps=2, optimizer=optimizer)
    torch.cuda.reset_peak_memory_stats()
    train(model, grown, steps=8, optimizer=optimizer)
    assert torch.cuda.max_memory_allocated() <= limit


@pytest.mark.gpu
def test_js_graphed_records_the_settled_plans():
    model, step = build("blocks", limited("50%"), "cuda")
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)

    @js.graphed
    def train_step(x):
        (loss := step(x)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    with js.watch() as run:
        losses = [train_step(torch.randn(ROWS, 8).cuda()).item() for _ in range(10)]
    kinds = [each.kind for each in run.cudagraphs.events]
    assert (kinds.count("record"), kinds[-1]) == (1, "replay")
    assert losses == pytest.approx(train(*build("blocks", lambda each: each, "cuda"), steps=10), rel=1e-4)
