"""A patch whose target is gone, or has another signature, turns off its feature and harms nothing else."""

import inspect
from contextlib import ExitStack

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import jointscope as js
from jointscope.internals.patches import dynamo, probes, table
from jointscope.internals.patches.patching import Feature
from programs.small import Cubed, leaf
from programs.triton_kernels import Cube

FEATURES = {name: each for name, each in vars(table).items() if isinstance(each, Feature)}
TARGETS = list(dict.fromkeys(target for feature in FEATURES.values() for target in feature.targets))


def step(x):
    return checkpoint(lambda x: Cubed.apply(x.sin()), x, use_reentrant=False).sum()


def watch(fn=step, compile=torch.compile, device="cpu", **options):
    """Compiles under watch, and compares the result and the gradient with eager's."""
    x = leaf(4, 64, device=device)
    expected = fn(x), *torch.autograd.grad(fn(x), x)
    with js.watch() as run, saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
        output = compile(fn, **{"backend": "aot_eager"} | options)(x)
        torch.testing.assert_close((output, *torch.autograd.grad(output, x)), expected)
    return run


def graphed():
    x, replayed = torch.ones(4, device="cuda"), js.graphed(torch.sin)
    with js.watch() as run:
        for _ in range(3):
            torch.testing.assert_close(replayed(x), x.sin())
    return run


def sweep():
    with js.watch() as run:
        assert js.sweep(step, (leaf(4),), budgets=1.0, peaks=[], backend="aot_eager").points[0].peak_bytes
    return run


def profile():
    x, compiled = leaf(4), torch.compile(torch.sin, backend="eager")
    with js.watch(profile=1) as run:
        for _ in range(2):
            compiled(x).sum().backward()
    return run


def capture():
    return js.capture(step, (leaf(4),), backend="aot_eager")


def estimate():
    return js.capture(step, (leaf(4, device="meta"),), backend="aot_eager", profile=True)


def check():
    return js.check(lambda x: torch.dropout(Cubed.apply(x), 0.5, True), (leaf(64),), backend="eager")


def probe():
    with js.watch() as run, ExitStack() as stack:
        probes.probe_inductor(stack, fused_too=True)
        torch.compile(torch.sin, backend="eager")(leaf(4))
    return run


def capture_a_kernel():
    return js.capture(lambda x: Cube.apply(x), (leaf(64, device="cuda"),), backend="aot_eager")


def offload():
    return watch(lambda x: (x @ x.T).exp().sum() ** 0.01, js.compile, "cuda", saved=js.hooks.offload)


# What uses each feature that a plain watch has no need of.
def streams_in_trees():
    side = torch.Stream("cuda")

    def step(x):
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            return x.sin()

    with js.watch() as run:
        x = torch.ones(4, device="cuda")
        torch.testing.assert_close(js.compile(step, streams="annotated", mode="reduce-overhead")(x), x.sin())
    return run


ON_THE_CPU = {
    **dict.fromkeys(["PRIVATE_DYNAMO_CACHE", "PRIVATE_SHAPES", "PRIVATE_STEP_MARKS", "CPU_STREAMS"], capture),
    **dict.fromkeys(
        ["EAGER_CONTROL_FLOW", "EAGER_RNG", "FUNCTION_PROBES", "HOOK_PROBES", "KERNEL_PROBES"], check
    ),
    "INDUCTOR_PROBES": probe,
    "PEAK_WITHOUT_COMPILER": capture,
    **dict.fromkeys(["META_INDUCTOR", "META_CHECKPOINTS", "META_OPTIMIZERS", "META_AUTOCAST"], estimate),
    **dict.fromkeys(["PROFILER", "STEPS", "CUDA_GRAPHS", "ATTENTION_MASKS"], profile),
    "BUDGETS": sweep,
    "CUSTOM_PASSES": lambda: watch(compile=js.compile, partition="ordered"),
    **dict.fromkeys(
        ["PLAN_SETTINGS", "MATMUL_PADDING"],
        lambda: watch(compile=js.compile, peak="1GiB", backend="inductor"),
    ),
    "HOOK_CONSTANTS": lambda: watch(lambda x: x.exp().sum(), js.compile, saved=(torch.neg, torch.neg)),
}
ON_A_GPU = {
    "KERNEL_TIMES": capture_a_kernel,
    "PEAK_WITHOUT_AUTOTUNING": capture_a_kernel,
    "COPY_ORDER": offload,
    "CAPTURE_GUARDS": graphed,
    "HIDDEN_GENERATORS": graphed,
    "STREAMS_IN_TREES": streams_in_trees,
}


def hide(target, monkeypatch):
    """From jointscope alone, since torch needs it."""
    for feature in FEATURES.values():
        renamed = (
            each._replace(path=each.path.replace(":", ":gone.")) if each == target else each
            for each in feature.targets
        )
        monkeypatch.setattr(feature, "targets", tuple(renamed))


def give_another_signature(target, monkeypatch):
    owner, name = target.resolve()
    original = getattr(owner, name)

    def wrapper(*given, **named):
        return original(*given, **named)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    monkeypatch.setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)


def changes(targets):
    return [
        pytest.param(target, change, id=f"{target.path.partition(':')[2]}-{change.__name__}")
        for target in targets
        for change in (hide, give_another_signature)
        if target.signature is not None or change is hide
    ]


def test_every_target_is_there():
    assert [problem for target in TARGETS if (problem := target.problem())] == []


@pytest.mark.parametrize(("target", "change"), changes(TARGETS))
def test_watch_gives_the_right_result_and_says_what_it_could_not_see(target, change, monkeypatch):
    lost = [
        feature.loss
        for name, feature in FEATURES.items()
        if target in feature.targets and name not in ON_THE_CPU | ON_A_GPU
    ]
    is_inductors = "_inductor" in target.path and "cudagraph" not in target.path
    change(target, monkeypatch)
    run = watch(backend="inductor" if is_inductors else "aot_eager")
    assert sorted(line.partition(", because ")[0] for line in run.unchecked) == sorted(lost)
    assert all(target.path.rpartition(".")[2].rpartition(":")[2] in line for line in run.unchecked)
    assert run.findings == ()
    if table.FRAMES.loss not in lost:
        assert (run.regions[0].joint is None) == (table.AOT_GRAPHS.loss in lost)


@pytest.mark.parametrize(
    ("name", "target", "change"),
    [
        pytest.param(name, *case.values, id=f"{name}-{case.id}", marks=[pytest.mark.gpu] * (name in ON_A_GPU))
        for name in ON_THE_CPU | ON_A_GPU
        for case in changes(FEATURES[name].targets)
    ],
)
def test_the_other_tools_go_on_and_say_what_they_lost(name, target, change, monkeypatch):
    change(target, monkeypatch)
    run = (ON_THE_CPU | ON_A_GPU)[name]()
    assert any(line.startswith(FEATURES[name].loss) for line in run.unchecked)
    assert [each for each in run.findings if each.severity == "error"] == []


def test_without_a_run_the_loss_is_a_warning(monkeypatch):
    hide(table.CUSTOM_PASSES.targets[0], monkeypatch)
    x = leaf(4)
    with pytest.warns(UserWarning, match="js.compile ignored .*joint_custom_pass is gone"):
        torch.testing.assert_close(js.compile(step, backend="aot_eager", peak="1GiB")(x), step(x))


def test_a_method_that_torch_really_lacks_does_not_stop_a_capture(monkeypatch):
    monkeypatch.delattr("torch._inductor.cudagraph_trees.CUDAGraphTreeManager.run_eager")
    run = capture()
    assert run.regions[0].joint
    assert [line.partition(",")[0] for line in run.unchecked] == ["Cudagraph trees were not recorded"]


@pytest.mark.parametrize("helper", ["_frame", "graph_inputs", "trace_call"])
def test_a_patch_that_fails_for_all_its_signature_lets_the_compile_through(
    helper, monkeypatch, recorder_faults
):
    monkeypatch.setattr(dynamo, helper, lambda *args: {}["renamed"])
    assert recorder_faults == []
    assert "KeyError" in watch().unchecked[0]
    recorder_faults.clear()


def test_js_compile_warns_on_an_untested_torch(monkeypatch):
    monkeypatch.setattr("jointscope.internals.support.NEWEST_TESTED", (2, 10))
    with pytest.warns(UserWarning, match="js.compile is untested on torch") as caught:
        js.compile(step)
    assert caught[0].filename == __file__
