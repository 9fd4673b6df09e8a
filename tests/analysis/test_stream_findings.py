"""Races in the user's code and in the compiler's, each beside its mended twin."""

import inspect

import pytest
import torch
import triton
import triton.language as tl
from torch._functorch import compile_utils
from torch.utils.checkpoint import checkpoint

import jointscope as js
from programs.small import codes, finding, leaf
from programs.streams import fan_out, running_average, side_branch, twice

MERGES_ACROSS_STREAMS = "stream" not in inspect.getsource(compile_utils.fx_graph_cse).replace(
    "downstream", ""
)


def races(run, words=""):
    return [each for each in run.findings if each.code == "stream-race" and words in each.message]


def between_ops(fn, *args):
    """The user's races, less those with the caller. js.compile runs such code on the CPU too."""
    run = js.capture(js.compile(fn, backend="aot_eager", streams="annotated", fullgraph=True), args)
    assert {each.severity for each in run.findings} <= {"info"}
    return [race for race in races(run, "Your code") if "the call)" not in race.message]


@pytest.fixture
def pair(device):
    return torch.Stream(device=device), torch.Stream(device=device)


@pytest.mark.parametrize("mend", [None, "wait_stream", "event", "stream.synchronize", "event.synchronize"])
def test_a_read_needs_a_wait_of_any_kind(device, pair, mend):
    left, right = pair
    done = torch.Event(device=device)

    def fn(x):
        with left:
            wave = x.sin()
            done.record(left)
        if mend == "wait_stream":
            right.wait_stream(left)
        elif mend == "event":
            right.wait_event(done)
        elif mend == "stream.synchronize":
            left.synchronize()
        elif mend == "event.synchronize":
            done.synchronize()
        with right:
            return wave.t().exp()

    found = between_ops(fn, leaf(4, 4, device=device))
    assert len(found) == (mend is None)
    for race in found:
        line = race.source.line
        assert race.source.text == "return wave.t().exp()"
        assert f"exp on right (test_stream_findings.py:{line}) reads `wave`" in race.message
        assert f"sin on left (test_stream_findings.py:{line - 11})" in race.message
        assert race.fix == f"Add right.wait_stream(left) before test_stream_findings.py:{line}."


def test_taking_a_tensors_type_reads_nothing(device, pair):
    def fn(x, y):
        with pair[0]:
            wide = x.double()
        with pair[1]:
            return y.type_as(wide), y.to(wide)

    assert not between_ops(fn, leaf(4, device=device), leaf(4, device=device))


def test_an_event_covers_only_what_came_before_it(device, pair):
    left, right = pair

    def fn(x):
        done = torch.Event(device=device)
        with left:
            early = x.sin()
            done.record(left)
            late = x.cos()
        done.wait(right)
        with right:
            return early.exp(), late.exp()

    (race,) = between_ops(fn, leaf(4, device=device))
    assert "`late`" in race.message


@triton.jit
def copy_kernel(source, target, SIZE: tl.constexpr):
    tl.store(target + tl.arange(0, SIZE), tl.load(source + tl.arange(0, SIZE)))


def set_rows(tensor):
    tensor[:2] = 0


def add_in_place(tensor):
    tensor += 1


TOUCHES = {
    "method": (lambda tensor: tensor.mul_(2), True),
    "through a view": (lambda tensor: tensor.t()[1].zero_(), True),
    "setitem": (set_rows, True),
    "augmented": (add_in_place, True),
    "out=": (lambda tensor: torch.ones(4, 4, device=tensor.device, out=tensor), True),
    "inplace=": (lambda tensor: torch.nn.functional.relu(tensor, True), True),
    "foreach": (lambda tensor: torch._foreach_add_([tensor], 1), True),
    "statistics": (
        lambda tensor: torch.nn.functional.batch_norm(
            torch.ones_like(tensor), tensor[0], tensor[1], training=True
        ),
        True,
    ),
    "kernel writes": (lambda tensor: copy_kernel[(1,)](torch.ones_like(tensor), tensor, 16), True),
    "kernel reads": (lambda tensor: copy_kernel[(1,)](tensor, torch.ones_like(tensor), 16), False),
    "operator": (lambda tensor: torch.ops.aten.add_(tensor, 1), True),
    "instance statistics": (
        lambda tensor: torch.nn.functional.instance_norm(torch.ones_like(tensor)[None], tensor[0], tensor[1]),
        True,
    ),
    "read": (lambda tensor: tensor.sum(), False),
    "and": (lambda tensor: (tensor > 0) & (tensor < 1), False),
    "other rows": (lambda tensor: tensor[2:].zero_(), False),
}


@pytest.mark.parametrize("name", TOUCHES)
def test_a_write_races_with_a_read(device, pair, name):
    (left, right), (touch, writes) = pair, TOUCHES[name]

    def fn(state):
        with left:
            total = state[:2].sum()
        with right:
            touch(state)
        return total

    found = between_ops(fn, torch.ones(4, 4, device=device))
    assert len(found) == writes
    assert all("writes `state` while sum on left" in race.message for race in found)


@pytest.mark.parametrize(("second_start", "racing"), [(2, False), (1, True)])
def test_streams_may_fill_different_columns(device, pair, second_start, racing):
    def fn(out):
        with pair[0]:
            out[:, :2] = 1
        with pair[1]:
            out[:, second_start:] = 2

    assert len(between_ops(fn, torch.zeros(4, 4, device=device))) == racing


@pytest.mark.parametrize("mend", [None, "held", "held in a list", "record_stream", "wait"])
def test_memory_that_is_freed_while_another_stream_reads_it(device, pair, mend):
    loader, worker = pair
    if (device, mend) == ("cpu", "record_stream"):
        pytest.skip("CPU tensors have no record_stream")

    def fn(x):
        with loader:
            batch = x + 1
        worker.wait_stream(loader)
        with worker:
            total = batch.sum()
        held = batch if mend == "held" else [batch] if mend == "held in a list" else None
        if mend == "record_stream":
            batch.record_stream(worker)
        del batch
        if mend == "wait":
            loader.wait_stream(worker)
        with loader:
            following = x + 2
        del held
        return total, following

    found = between_ops(fn, torch.ones(4, device=device))
    assert len(found) == (mend is None)
    for race in found:
        assert "`batch` is freed while sum on worker" in race.message
        assert race.fix.startswith("Call batch.record_stream(worker), or add loader.wait_stream(worker)")


@pytest.mark.parametrize("waits", [False, True])
def test_the_inside_of_a_checkpoint_is_checked(device, pair, waits):
    left, right = pair

    def block(x):
        with left:
            wave = x.sin()
        if waits:
            right.wait_stream(left)
        with right:
            return wave.exp()

    found = between_ops(lambda x: checkpoint(block, x, use_reentrant=False), leaf(4, device=device))
    assert [race.source.text for race in found] == ["return wave.exp()"] * (not waits)


def test_a_merge_across_streams_is_the_compilers_latent_race(device):
    run = js.capture(*twice(device), backend="aot_eager")
    assert len(races(run, "merged")) == MERGES_ACROSS_STREAMS
    for race in races(run, "merged"):
        assert all(
            words in race.message for words in ("The compiler", "latent", "mul on first", "add on second")
        )
        assert run.regions[0].forward.node("add_1").races_with[0] == "mul"
        assert 'stroke="#d7191c"' in run.regions[0].joint.to_svg()


def test_js_compile_merges_within_a_stream_only(device, backend, pair):
    def fn(x):
        with pair[0]:
            first = (x @ x).sin() + (x @ x).cos()
        with pair[1]:
            return first, (x @ x).exp()

    run = js.capture(js.compile(fn, backend=backend, streams="annotated"), (leaf(4, 4, device=device),))
    assert [node.stream for node in run.regions[0].forward.nodes if "mm" in node.op] == ["pair[0]", "pair[1]"]
    run.assert_clean()
    assert not run.unchecked


def test_ignored_streams_are_reported(device):
    fn, args = twice(device)
    ignored = finding(js.capture(fn, args, backend="aot_eager"), "stream-ignored")
    assert "2 on first, 2 on second" in ignored.message
    assert ignored.source.text == "y0 = 2 * x + y"
    assert (
        "streams=None"
        in finding(js.capture(js.compile(fn, backend="aot_eager"), args), "stream-ignored").message
    )


def test_what_the_cpu_cannot_show_is_owned_up_to():
    run = js.capture(*twice("cpu"), backend="aot_eager")
    assert run.unchecked == (
        "The backward of fn was not checked for races, because torch gives CPU tensors no events.",
    )


def test_waits_beyond_a_graph_break_raise_no_alarm(device, pair):
    def fn(x):
        with pair[0]:
            x = x.sin()
        torch._dynamo.graph_break()
        with pair[0]:
            return x.cos()

    run = js.capture(fn, (torch.ones(4, device=device),), backend="aot_eager")
    assert "stream-race" not in codes(run)
    assert sum("across graph breaks" in gap for gap in run.unchecked) == 2


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("kind", ["asked for", "print", "item", "a call"])
def test_a_wait_is_followed_across_a_graph_break(device, pair, kind, waits):
    left, right = pair
    hidden = torch.compiler.disable(lambda: device == "cuda" and right.wait_stream(left))

    def fn(x, weight):
        count = x.sum()
        with left:
            parts = {"wave": x.sin()[1:]}
        if kind == "asked for":
            torch._dynamo.graph_break()
        elif kind == "print":
            print("halfway")
        elif kind == "item":
            count.item()
        else:
            hidden()
        if waits:
            right.wait_stream(left)
        with right:
            return parts["wave"] * weight

    compiled = js.compile(fn, backend="aot_eager", streams="annotated")
    run = js.capture(compiled, (leaf(4, device=device), leaf(3, device=device)))
    found = races(run, "Your code")
    assert len(found) == (kind != "a call" and not waits)
    for race in found:
        assert race.source.text == 'return parts["wave"] * weight'
        assert race.fix.startswith("Add right.wait_stream(left) before")
    # Only an asked-for break is known to read nothing that the side stream still writes.
    relies = any("the caller's stream for left" in gap for gap in run.unchecked)
    assert relies == (kind != "asked for")


def test_a_region_without_streams_races_with_one_two_breaks_before(device, pair):
    def fn(x):
        with pair[0]:
            wave = x.sin()
        torch._dynamo.graph_break()
        x = x.cos()
        torch._dynamo.graph_break()
        return x + wave

    (race,) = races(js.capture(fn, (torch.ones(4, device=device),), backend="aot_eager"))
    assert race.source.text == "return x + wave"
    assert "reads `wave` while sin on pair[0]" in race.message


def test_a_continuation_that_a_later_call_compiles_is_owned_up_to(device, pair):
    def fn(x, waits):
        with pair[0]:
            wave = torch.ones(4, device=device).sin()
        torch._dynamo.graph_break()
        if waits:
            pair[0].synchronize()
        return wave + x

    compiled, x = js.compile(fn, backend="aot_eager", streams="annotated"), torch.ones(4, device=device)
    with js.watch() as run:
        compiled(x, True)
        compiled(x, False)
    assert any("the caller's stream for pair[0]" in gap for gap in run.unchecked)


def test_a_break_in_a_lambda_may_hide_a_wait(device, pair):
    def fn(x):
        with pair[0]:
            wave = x.sin()
        (lambda: (torch._dynamo.graph_break(), pair[0].synchronize()))()
        return wave + 1

    assert not races(js.capture(fn, (torch.ones(4, device=device),), backend="aot_eager"))


@pytest.mark.parametrize("breaks", [False, True])
def test_a_query_guards_only_eager_code(breaks):
    side = torch.Stream(device="cpu")

    def fn(x):
        with side:
            wave = x.sin()
        is_done = side.query()
        if breaks:
            torch._dynamo.graph_break()
        return wave + 1 if is_done else x

    query = f"query() at test_stream_findings.py:{fn.__code__.co_firstlineno + 3}"
    run = js.capture(fn, (torch.ones(4),), backend="aot_eager")
    (race,) = races(run, "reads `wave`")
    assert f"The {query} can stand for it only in eager" in race.message
    assert not races(run, "only in eager")[1:]
    assert finding(run, "stream-ignored").fix.startswith(f"Move the {query} out of the compiled function")


def test_a_race_under_vmap(device, pair):
    def fn(x):
        with pair[0]:
            wave = x.sin()
        return torch.vmap(torch.cos)(wave)

    (race,) = between_ops(fn, torch.ones(4, 4, device=device))
    assert race.source.text == "return torch.vmap(torch.cos)(wave)"


def test_a_stream_that_each_call_makes_anew_raises_no_alarm_after_a_break(device, pair):
    def fn(x):
        side = torch.Stream(device=device)
        with side:
            wave = x.sin()
        torch._dynamo.graph_break()
        with side:
            return wave.cos()

    assert not races(js.capture(fn, (torch.ones(4, device=device),), backend="aot_eager"))


@pytest.mark.gpu
def test_a_fork_before_a_break_and_a_join_after_it_leave_nothing_unchecked():
    side = torch.cuda.Stream()

    def fn(x, weight):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            wave = x.sin()
        torch._dynamo.graph_break()
        with torch.cuda.stream(side):
            wave = wave * weight
        torch.cuda.current_stream().wait_stream(side)
        return wave + 1

    compiled = js.compile(fn, backend="aot_eager", streams="annotated")
    run = js.capture(compiled, (leaf(4, device="cuda"), leaf(4, device="cuda")))
    assert not races(run)
    assert not run.unchecked


@pytest.mark.gpu
@pytest.mark.parametrize(("forks", "joins"), [(False, True), (True, False), (True, True)])
def test_the_callers_stream_at_entry_and_exit(forks, joins):
    side = torch.cuda.Stream()

    def fn(x):
        if forks:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            wave = x.sin()
        if joins:
            torch.cuda.current_stream().wait_stream(side)
        return wave

    fixes = [
        race.fix
        for race in races(js.capture(fn, (leaf(4, device="cuda"),), backend="aot_eager"), "Your code")
    ]
    expected = ["Add side.wait_stream(torch.cuda.current_stream())"] * (not forks)
    expected += ["Add torch.cuda.current_stream().wait_stream(side)"] * (not joins)
    assert [fix.partition(" before")[0] for fix in fixes] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("delay", [lambda tensor: tensor, torch.cos], ids=["saves results", "recomputes"])
def test_the_second_reader_of_a_gradient_has_no_wait(delay):
    run = js.capture(*fan_out(delay), backend="aot_eager")
    (race,) = races(run, "reads the gradient")
    assert all(
        words in race.message
        for words in ("on north", "on junction", "it wrote backward", "the gradient `mul", "latent")
    )
    assert race.source.text == "p = delay(u.tanh())"
    assert "north.wait_stream(junction)" in race.fix
    assert not races(run, "Your code")


@pytest.mark.gpu
def test_a_correct_side_branch_is_flattened_or_fails(backend):
    run = js.capture(*side_branch(), backend=backend)
    assert not races(run, "Your code")
    if not run.regions[0].schedule.honoured:
        assert "2 on aside" in finding(run, "stream-ignored").message
        assert len({kernel.stream for kernel in run.streams.kernels}) <= 1
    assert all("js.compile" in each.fix for each in run.findings)


@pytest.mark.gpu
def test_a_write_back_lands_after_the_join(backend):
    run = js.capture(*running_average(), backend=backend)
    (race,) = races(run, "moved the write")
    assert "reads `average` while copy_ on aside" in race.message
    assert "torch.cuda.current_stream().wait_stream(aside) again" in race.fix
    assert not races(run, "Your code")


def test_lanes_survive_a_run_file_and_keep_names_as_text(tmp_path):
    streams = {"$a^$ <b>": torch.Stream(device="cpu")}

    def fn(x):
        with streams["$a^$ <b>"]:
            return x.sin()

    run = js.capture(js.compile(fn, backend="aot_eager", streams="annotated"), (leaf(4),))
    run.save(tmp_path / "run")
    loaded = js.load(tmp_path / "run")
    assert loaded.regions[0].schedule == run.regions[0].schedule
    for as_written in (False, True):
        assert "$a^$ &lt;b&gt;" in loaded.streams.show(as_written=as_written).svg
