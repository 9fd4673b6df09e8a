"""Watching changes nothing, and leaves nothing behind."""

import inspect
import re
import sys

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache, run_and_get_code
from torch.utils.checkpoint import checkpoint

import jointscope as js
from jointscope.record.recorder import Recorder
from programs.small import Block, Net, codes, leaf


def train(device):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = torch.nn.Sequential(Block(), torch.nn.Dropout()).to(device)
    output = torch.compile(model)(torch.randn(4, 8, device=device))
    output.sum().backward()
    return output, [parameter.grad for parameter in model.parameters()]


def without_serial_numbers(code):
    return re.sub(r"# AOT ID.*|# kernel path.*", "", code)


def test_results_and_code_are_those_of_a_plain_run(device):
    with fresh_cache():
        plain, plain_code = run_and_get_code(train, device)
        with js.watch() as run:
            watched = train(device)
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)
    seen = [run.regions[0].forward_code, run.regions[0].backward_code]
    assert list(map(without_serial_numbers, seen)) == list(map(without_serial_numbers, plain_code))
    assert run.peak_bytes is None


def test_no_profiler_starts_and_no_counter_resets(device):
    torch.empty(2**24, device=device)
    counters["mine"]["count"] = 7
    with js.watch():
        assert not torch.autograd._profiler_enabled()
        torch.compile(Block().to(device), backend="aot_eager")(leaf(4, 8, device=device)).sum().backward()
    assert counters.pop("mine") == {"count": 7}
    assert device == "cpu" or torch.cuda.max_memory_allocated() >= 2**26


def torch_as_it_is():
    """Every function and class attribute of torch and Triton, and the compiler's settings."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(
            ("torch._dynamo", "torch._inductor", "torch._f", "torch._high", "torch.utils", "triton")
        ):
            for key, value in list(vars(module).items()):
                members = (
                    vars(value).items() if type(value) is type or inspect.isclass(value) else [("", value)]
                )
                for member, function in members:
                    function = function.__func__ if type(function) is staticmethod else function
                    if inspect.isfunction(function):
                        found[name, key, member] = function
    for config in (torch._dynamo.config, torch._inductor.config, torch._functorch.config):
        found |= {(config.__name__, key): value for key, value in config.get_config_copy().items()}
    return found


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("tool", ["watch", "capture"])
def test_every_patch_and_setting_is_undone(tool, ending):
    def backend(graph, examples):
        if ending is KeyboardInterrupt:
            raise ending
        return graph.forward

    def loss(output):
        if ending:
            raise ending
        return output.sum()

    def use():
        if tool == "capture":
            return js.capture(Block(), (leaf(4, 8),), backend=backend, loss=loss)
        with js.watch():
            loss(torch.compile(Block(), backend=backend)(leaf(4, 8)))

    js.capture(Block(), (leaf(4, 8),), backend="eager")  # torch patches itself on first use
    before = torch_as_it_is()
    if ending:
        with pytest.raises(ending):
            use()
    else:
        use()
    after = torch_as_it_is()
    assert [key for key, value in before.items() if after[key] != value] == []
    assert not torch.autograd._profiler_enabled()


def test_nested_blocks_each_get_their_own_part():
    first, second = (torch.compile(fn, backend="aot_eager") for fn in (lambda x: x.sin(), lambda x: x.cos()))
    with js.watch() as outer:
        first(leaf(3))
        with js.watch() as inner:
            second(leaf(3))
        captured = js.capture(Net(), (leaf(4, 8),), backend="aot_eager")
        first(leaf(3))
    assert [region.calls for region in outer.regions] == [2, 1, 1]
    assert inner.regions + captured.regions == outer.regions[1:]


def test_blocks_may_end_in_any_order():
    js.capture(Block(), (leaf(4, 8),), backend="eager")
    before = torch_as_it_is()
    first, second = js.watch(), js.watch()
    early, late = first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    torch.compile(Block(), backend="eager")(leaf(4, 8))
    second.__exit__(None, None, None)
    assert (len(early.regions), len(late.regions)) == (0, 1)
    assert before.items() <= torch_as_it_is().items()


def test_the_run_is_filled_when_the_block_raises():
    def step():
        torch.compile(Block(), backend="aot_eager")(leaf(4, 8))
        assert len(run.regions) == 1
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError), js.watch() as run:
        step()
    assert run.regions[0].joint
    assert codes(run) == []


def test_a_backward_outside_the_block_is_declared_missing():
    with js.watch() as run:
        output = torch.compile(lambda x: x.sin())(leaf(3))
    output.sum().backward()
    assert run.regions[0].backward_code is None
    assert "backward code" in run.unchecked[0]


def test_a_fault_in_the_recorder_does_not_reach_the_step(monkeypatch, recorder_faults):
    monkeypatch.setattr(Recorder, "on_partition", lambda *args: 1 / 0)
    x = leaf(3)
    with js.watch() as run:
        torch.testing.assert_close(torch.compile(torch.sin, backend="aot_eager")(x), x.sin())
    assert run.unchecked == (recorder_faults.pop(),)


def test_an_export_in_the_block_is_no_region():
    with js.watch() as run:
        torch.compile(Block(), backend="aot_eager")(leaf(4, 8))
        torch.export.export(Net(), (torch.randn(4, 8),), strict=True)
    assert [[node.op for node in region.dynamo.nodes].count("tanh") for region in run.regions] == [1]


def test_warm_calls_are_counted_by_each_block_and_run_after_it():
    compiled, x = torch.compile(lambda x: x.sin(), backend="aot_eager"), torch.ones(2)
    with js.watch() as outer:
        compiled(x), compiled(x)
        with js.watch() as inner:
            compiled(x), compiled(x), compiled(x)
        compiled(x), compiled(x)
    assert (outer.regions[0].calls, inner.regions[0].calls) == (7, 3)
    assert torch.equal(compiled(x), x.sin())


def test_activation_checkpointing_without_any_compile_is_not_clean():
    with js.watch() as run:
        checkpoint(torch.sin, leaf(4), use_reentrant=False).sum().backward()
    assert run.checkpoints
    with pytest.raises(AssertionError, match="nothing-compiled"):
        run.assert_clean()


def test_calls_are_counted_where_the_backend_returns_a_module():
    compiled = torch.compile(Net(), backend=lambda module, inputs: module)
    with js.watch() as run:
        for _ in range(3):
            compiled(leaf(2, 8))
    assert [region.calls for region in run.regions] == [3]


@pytest.mark.gpu
def test_a_run_without_a_region_has_its_device():
    step, x = js.graphed(torch.sin), torch.ones(4, device="cuda")
    for _ in range(3):  # a warm-up, a recording and a replay
        with js.watch() as run:
            step(x)
        assert run.device.startswith("cuda:0 (")
    assert js.capture(torch.compiler.disable(lambda x: x + 1), (x,)).device == run.device
