"""What people do in notebooks: run a cell again, restart with a warm cache, reuse a compiled model."""

import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import jointscope as js
from programs.small import Block, codes, leaf


def with_a_break(x):
    return helper(x).cos()


def helper(x):
    print(end="")
    return x.sin()


def gives_up(x):
    for _ in range(2):
        x = x.sin()
        print(end="")
    return x


def shape_of(run):
    return [[node.op for node in region.joint.nodes] for region in run.regions], run.findings, run.unchecked


def test_capture_twice_gives_the_same_run():
    for fn in (with_a_break, gives_up):
        first, second = (js.capture(fn, (leaf(3),), backend="aot_eager") for _ in range(2))
        assert "graph-break" in codes(first)
        assert shape_of(second) == shape_of(first)


def test_watch_twice_gives_the_same_run_without_compiling():
    for fn in (with_a_break, gives_up):
        runs = []
        for stance in ("default", "fail_on_recompile"):
            with torch.compiler.set_stance(stance), js.watch() as run:
                torch.compile(fn, backend="aot_eager")(leaf(3)).sum().backward()
            runs.append(run)
        assert "graph-break" in codes(runs[0])
        assert runs[1].regions == runs[0].regions
        assert shape_of(runs[1]) == shape_of(runs[0])


def test_a_later_block_holds_only_what_ran_in_it():
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager", dynamic=False)
    with js.watch() as first:
        compiled(leaf(3))
        compiled(leaf(4))
    with js.watch() as second:
        compiled(leaf(4))
    assert (codes(first), codes(second)) == (["recompile"], [])
    assert second.regions == first.regions[1:]


def test_a_warm_disk_cache_hides_nothing_and_stays_sound(device):
    model, x = Block().to(device), leaf(4, 8, device=device)

    def step():
        torch.compiler.reset()
        return torch.autograd.grad(torch.compile(model)(x).sum(), x)

    with fresh_cache():
        step()
        with js.watch() as watched:
            step()
        captured = js.capture(model, (x,))
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        torch.testing.assert_close(step(), torch.autograd.grad(model(x).sum(), x))
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
    for run in (watched, captured):
        (region,) = run.regions
        assert region.joint.node("tanh").kernels
        assert region.backward_code
        assert region.saved


def test_capture_sees_all_of_what_was_compiled_and_run_earlier():
    for fn in (with_a_break, gives_up):
        cold = js.capture(fn, (leaf(3),), backend="aot_eager")
        compiled = torch.compile(fn, backend="aot_eager")
        compiled(leaf(3)).sum().backward()
        assert shape_of(js.capture(compiled, (leaf(3),))) == shape_of(cold)
        with torch.compiler.set_stance("fail_on_recompile" if cold.regions else "default"):
            compiled(leaf(3))


def test_watch_says_how_to_see_what_was_compiled_earlier():
    compiled = torch.compile(Block(), backend="aot_eager")
    compiled(leaf(4, 8))
    with js.watch() as run:
        compiled(leaf(4, 8))
    (gap,) = run.unchecked
    assert gap.startswith("Block")
    assert "torch.compiler.reset()" in gap
    assert gap in repr(run)
    assert (run.regions, run.findings) == ((), ())

    torch.compiler.reset()
    with js.watch() as run:
        compiled(leaf(4, 8))
    assert run.regions[0].joint
