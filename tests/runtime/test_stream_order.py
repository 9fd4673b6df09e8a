"""What only a GPU can show of js.compile: the streams that kernels run on, and a wait that is missing."""

import copy
import random

import pytest
import torch
from torch.testing import assert_close

import jointscope as js
from jointscope.internals.streams import keep_alive, wait_event
from jointscope.runtime.compile import stream_passes
from programs.streams import (
    Towers,
    annotated,
    fan_out,
    new_streams,
    results,
    running_average,
    side_branch,
    streams_used,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("program", [fan_out, side_branch, running_average])
def test_as_many_streams_as_eager_and_its_results(backend, program):
    fn, args = program()
    compiled = annotated(fn, backend)
    assert_close(results(compiled, args), results(fn, args), rtol=1e-4, atol=1e-4)

    def counts(step):
        output, forward = streams_used(lambda: step(*args))
        ones = torch.ones_like(output)
        return forward, streams_used(
            lambda: torch.autograd.grad(output, [each for each in args if each.requires_grad], ones)
        )[1]

    assert counts(compiled) == counts(fn)
    run = js.capture(compiled, args)
    assert not run.findings
    assert not run.unchecked


@torch.library.custom_op("jointscope_tests::late", mutates_args=())
def late(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, after the stream has slept for a random while."""
    torch.cuda._sleep(random.choice([0, 0, 100_000, 2_000_000]))
    return tensor.clone()


late.register_fake(torch.empty_like)
late.register_autograd(lambda ctx, grad: late(grad))


def queued_ahead(step):
    """Queues all of `step` while the GPU sleeps, so that the host's speed cannot hide a race."""
    for cycles in (2**power for power in range(22, 36)):
        torch.cuda._sleep(cycles)
        awake = torch.cuda.current_stream().record_event()
        result = step()
        if not awake.query():
            return result
    pytest.fail("the step waits for the GPU")


def wrong_steps(backend):
    """Yields whether each step is wrong. Its inputs are new, so stale memory never holds the right answer."""
    random.seed(0)
    compiled = annotated(fan_out(late)[0], backend)

    def is_wrong():
        u, v, weight = (late(torch.randn(64, 64, device="cuda")).requires_grad_() for _ in range(3))
        got = torch.stack(torch.autograd.grad(compiled(u, v), (u, v), late(weight)))
        expected = torch.stack(torch.autograd.grad((u.tanh() + v.sigmoid()).sin(), (u, v), weight))
        return ~torch.isclose(got, expected, atol=1e-4).all()

    for _ in range(300):
        yield queued_ahead(is_wrong)


def test_random_delays_change_no_gradient(backend):
    assert not any(list(wrong_steps(backend)))


@pytest.mark.parametrize("position", range(5))
def test_random_delays_expose_a_wait_that_is_taken_out(monkeypatch, position):
    executor = stream_passes.Executor

    def without_a_wait(module, *rest):
        if any("tangent" in node.name for node in module.graph.nodes):
            waits = [node for node in module.graph.nodes if node.target is wait_event]
            assert len(waits) == 5
            module.graph.erase_node(waits[position])
        return executor(module, *rest)

    monkeypatch.setattr(stream_passes, "Executor", without_a_wait)
    # The driver may put two streams in one hardware queue, which orders them. Each try makes other streams.
    assert any(any(wrong_steps("aot_eager")) for _ in range(3))


@pytest.mark.parametrize("keeps", [True, False])
def test_memory_outlives_its_reader_on_another_stream(monkeypatch, keeps):
    executor, (maker, reader) = stream_passes.Executor, new_streams("cuda")

    def without_keeping(module, *rest):
        for node in [node for node in module.graph.nodes if node.target is keep_alive]:
            module.graph.erase_node(node)
        return executor(module, *rest)

    def fn(x):
        with maker:
            made = x + 1
        with reader:
            read = late(x) + made
        # This waits for nothing, but the host launches it only after both of the others.
        with reader:
            noise = torch.rand_like(x)
        with maker:
            return read, noise, torch.rand_like(x)

    if not keeps:
        monkeypatch.setattr(stream_passes, "Executor", without_keeping)
    random.seed(0)
    compiled, x = annotated(fn), torch.ones(1024, device="cuda")
    right = [(queued_ahead(lambda: compiled(x))[0] == 3).all().item() for _ in range(50)]
    assert all(right) == keeps


def long_sleep():
    torch.cuda._sleep(100_000_000)


@pytest.mark.parametrize("streams", ["annotated", None])
@pytest.mark.parametrize("how", ["stream", "event", "torch.cuda.Event", "synchronize"])
def test_waits_for_work_from_before_the_call_hold(streams, how):
    loader, loaded = torch.cuda.Stream(), torch.Event() if how == "event" else torch.cuda.Event()

    def fn(batch):
        if how == "stream":
            torch.cuda.current_stream().wait_stream(loader)
        elif how == "synchronize":
            torch.accelerator.synchronize()
        else:
            loaded.wait()
        batch.record_stream(torch.cuda.current_stream())
        return batch * 2

    compiled, batch = js.compile(fn, backend="aot_eager", streams=streams), torch.zeros(4, device="cuda")
    for value in (1, 2):
        torch.cuda.synchronize()
        with torch.cuda.stream(loader):
            long_sleep()
            batch.fill_(value)
            loaded.record()
        assert compiled(batch).tolist() == [2 * value] * 4


@pytest.mark.parametrize("how", ["stream", "event", "synchronize", "its own op"])
def test_work_after_the_call_follows_what_the_function_told_it_to(how):
    sender, done = torch.cuda.Stream(), torch.cuda.Event()

    def fn(x, out):
        if how == "its own op":
            with torch.cuda.stream(sender):
                out.copy_(x)
            return
        out.copy_(x)
        if how == "stream":
            sender.wait_stream(torch.cuda.current_stream())
        elif how == "event":
            done.record()
        else:
            torch.cuda.current_stream().synchronize()

    compiled, out = js.compile(fn, backend="aot_eager"), torch.zeros(4, device="cuda")
    for value in (1, 2):
        x = torch.full_like(out, value)
        long_sleep()
        compiled(x, out)
        with torch.cuda.stream(sender):
            done.wait()
            assert out.tolist() == [value] * 4


@torch.library.custom_op("jointscope_tests::stream_id", mutates_args=())
def stream_id(tensor: torch.Tensor) -> torch.Tensor:
    return torch.full_like(tensor, torch.accelerator.current_stream().stream_id)


stream_id.register_fake(torch.empty_like)


def test_streams_are_those_of_each_call(backend):
    def fn(x, side):
        current = torch.accelerator.current_stream()
        with side:
            aside = stream_id(x)
            with current:
                back = stream_id(x + 1)
        return torch.cat([stream_id(x), aside, back])

    compiled, x = annotated(fn, backend), torch.zeros(1, device="cuda")
    for caller, side in (new_streams("cuda"), new_streams("cuda")):
        with caller:
            assert compiled(x, side).tolist() == [caller.stream_id, side.stream_id, caller.stream_id]
            assert torch.accelerator.current_stream() == caller


@pytest.mark.parametrize("streams", ["annotated", "auto", "made inside"])
def test_a_step_replays_as_a_cuda_graph(backend, streams, streams_win):
    plain, x = Towers(3, 3).cuda(), torch.randn(128, 512, device="cuda")
    model = copy.deepcopy(plain)

    def with_new_streams(x):
        total = 0
        for weights in model.towers:
            side = torch.Stream()
            side.wait_stream(torch.accelerator.current_stream())
            with side:
                total = total + model.tower(weights, x)
        return total

    model.streams = [torch.cuda.Stream() for _ in range(3)] if streams == "annotated" else None
    fn = with_new_streams if streams == "made inside" else model
    compiled = js.compile(fn, backend=backend, streams="auto" if streams == "auto" else "annotated")
    with torch.cuda.stream(warm_up := torch.cuda.Stream()):
        warm_up.wait_stream(torch.cuda.default_stream())
        _, used = streams_used(lambda: compiled(x).sum().backward())
    model.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        compiled(x).sum().backward()
    x.normal_()
    graph.replay()
    plain(x).sum().backward()
    assert used >= 3
    assert_close(
        *([each.grad for each in which.parameters()] for which in (model, plain)), rtol=1e-3, atol=1e-3
    )


def test_cudagraph_trees_record_the_streams_that_the_code_names():
    plain = Towers(3, 3).cuda()
    model = copy.deepcopy(plain)
    model.streams = [torch.cuda.Stream() for _ in range(3)]
    compiled = annotated(model, "inductor", mode="reduce-overhead", dynamic=False)

    def step(which, forward, x):
        which.zero_grad()
        forward(x).sum().backward()
        return [each.grad.clone() for each in which.parameters()]

    with js.watch() as run:
        for rows in (128, 128, 128, 128, 64, 64, 64, 128):  # a second root of the tree, and back
            x = torch.randn(rows, 512, device="cuda")
            assert_close(step(model, compiled, x), step(plain, plain, x), rtol=1e-3, atol=1e-3)
    assert run.cudagraphs.events[-1].kind == "replay"
    assert "stream-race" not in {each.code for each in run.findings}
    assert streams_used(lambda: step(model, compiled, x))[1] > 1
