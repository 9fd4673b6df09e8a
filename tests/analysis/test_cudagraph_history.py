"""Each loop's history and findings, from a stored run anywhere and from a live one on a GPU."""

import dataclasses
import random
import re
import tracemalloc
from functools import partial

import pytest

import jointscope as js
from jointscope.analysis.findings.cudagraphs import buckets, cudagraph_findings
from jointscope.internals.graph_calls import CallInStep, GraphCall, GraphKey, RecordingInfo
from jointscope.model.records import Run
from jointscope.record.cudagraphs import TreeLog
from jointscope.record.graph_steps import MAX_EVENTS
from jointscope.view.cudagraph_tree import folded
from programs import cudagraph_loops as loops


def stored(name):
    return js.load(loops.RECORDED / f"{name}.json.gz")


def nested(nodes, children_of, describe):
    return sorted((describe(node), nested(children_of(node), children_of, describe)) for node in nodes)


def live(name):
    """Also holds the recorded tree against the manager's own."""
    run, manager = loops.watched(loops.LOOPS[name])
    nodes = run.cudagraphs.nodes
    ours = nested(
        [node for node in nodes if node.parent is None],
        lambda parent: [node for node in nodes if node.parent == parent.id],
        lambda node: (node.id, node.phase, node.compile_id),
    )
    theirs = nested(
        manager.get_roots(),
        lambda parent: [node for children in parent.children.values() for node in children],
        lambda node: (
            node.id.id,
            manager.id_to_mode[node.wrapped_function.id].name.lower(),
            str(manager.id_to_compile_id[node.wrapped_function.id]),
        ),
    )
    assert ours == theirs
    return run


@pytest.fixture(params=[stored, pytest.param(live, marks=pytest.mark.gpu)])
def run_of(request):
    return request.param


def diagnose(run):
    return cudagraph_findings(run._current())


def only(run, code):
    (found,) = diagnose(run)
    assert found.code == code
    return found


def roles(node):
    return {each.name: each.role for each in node.inputs}


def test_a_healthy_loop(run_of):
    run = run_of("healthy")
    tree = run.cudagraphs
    assert [(event.step, event.kind, event.repeats) for event in tree.events[::2]] == [
        (0, "warm-up", 1),
        (1, "record", 1),
        (2, "replay", 10),
    ]
    assert all(event.seconds > 0 for event in tree.events)
    assert (tree.steps, tree.counts) == (12, {"warm-up": 2, "record": 2, "replay": 20})
    forward, backward = tree.nodes
    assert roles(forward) == {"x": "copied", "weight": "static"}
    assert (forward.copied_bytes, backward.copied_bytes, backward.output_bytes) == (
        16 * 32 * 4,
        4,
        32 * 32 * 4,
    )
    assert "pool" in roles(backward).values()
    assert backward.pool_bytes >= backward.output_bytes
    assert not diagnose(run)


def test_going_back_to_a_parameter_records_nothing(run_of):
    run = run_of("two_parameters")
    assert [node.reason for node in run.cudagraphs.nodes if node.parent is None][1] == "p moved"
    assert [
        (event.step, event.kind, event.recording, event.repeats) for event in run.cudagraphs.events[-2:]
    ] == [(10, "replay", 0, 5), (10, "replay", 1, 5)]
    assert not diagnose(run)


def test_a_parameter_that_moves(run_of):
    run = run_of("moving_parameter")
    found = only(run, "cudagraph-rerecord")
    assert "22 recordings" in found.message
    assert "weight got new storage in 10 of them" in found.message
    assert found.source.text == "weight.data = weight.data - 0.01 * weight.grad"
    assert [len(group) for _, group in folded(run.cudagraphs)] == [1, 10, 1, 10]


def test_varying_lengths(run_of):
    run = run_of("varying_lengths")
    found = only(run, "cudagraph-rerecord")
    assert "dimension 0 of x took 10 values from 3 to 21" in found.message
    assert found.fix.endswith("such as 8, 16, 24.")
    assert run.cudagraphs.nodes[2].reason == "dimension 0 of x changed"


def test_a_forward_that_awaits_its_backward(run_of):
    assert "8 calls of energy" in only(run_of("no_backward"), "cudagraph-pending-backward").message


def test_a_mutated_input(run_of):
    found = only(run_of("mutated_input"), "cudagraph-skipped")
    assert "it writes to rows" in found.message
    assert found.source.text.endswith(".add_(len(x))")


@pytest.mark.parametrize("name", ["accumulation", "silent_accumulation"])
def test_an_overwritten_gradient(run_of, name):
    assert "left weight.grad in" in only(run_of(name), "cudagraph-overwritten").message


@pytest.mark.parametrize(
    ("name", "severity", "line"),
    [("kept_outputs", "warning", "output = compiled("), ("read_outputs", "error", "torch.stack(")],
)
def test_overwritten_outputs(run_of, name, severity, line):
    found = only(run_of(name), "cudagraph-overwritten")
    assert (found.severity, found.source.text[: len(line)]) == (severity, line)
    assert "(x @ weight).sin().sum()" in found.message


@pytest.mark.parametrize(("name", "steps"), [("graph_break", 5), ("two_functions", 6)])
def test_several_graphs_make_one_path(run_of, name, steps):
    run = run_of(name)
    tree = run.cudagraphs
    assert [(node.parent, node.phase) for node in tree.nodes] == [
        (None, "forward"),
        (0, "forward"),
        (1, "backward"),
        (2, "backward"),
    ]
    assert (tree.steps, len(tree.events)) == (steps, 12)
    assert not diagnose(run)


def test_partitions(run_of):
    run = run_of("partitions")
    assert [node.part for node in run.cudagraphs.nodes if node.phase == "forward"] == [0, 1]
    assert run.cudagraphs.steps == 5
    assert {(found.code, found.severity) for found in diagnose(run)} == {("cudagraph-skipped", "info")}


def test_a_cpu_op_without_partitions(run_of):
    found = only(run_of("cpu_op"), "cudagraph-skipped")
    assert "device" in found.message.lower()
    assert "hidden" in found.source.text


def test_an_output_that_is_still_alive_makes_a_branch(run_of):
    run = run_of("output_outlives_its_place")
    assert re.fullmatch(
        r"the output of cudagraph_loops.py:\d+ .* was still alive", run.cudagraphs.nodes[-1].reason
    )
    assert run.cudagraphs.steps == 8
    assert not diagnose(run)


def test_a_compiled_optimizer_is_part_of_the_step(run_of):
    run = run_of("compiled_optimizer")
    assert run.cudagraphs.steps == 6
    assert [(event.phase, event.kind) for event in run.cudagraphs.events[-3:]] == [
        (phase, "replay") for phase in ("forward", "backward", "inference")
    ]
    assert not diagnose(run)


@pytest.mark.parametrize(
    ("name", "static"), [("inference", {"weight", "bias"}), ("freezing", {"a constant"})]
)
def test_parameters_are_static_in_inference(run_of, name, static):
    run = run_of(name)
    (node,) = run.cudagraphs.nodes
    assert {name for name, role in roles(node).items() if role == "static"} == static
    assert (node.copied_bytes, node.replays, run.cudagraphs.steps) == (16 * 32 * 4, 3, 5)
    assert not diagnose(run)


def test_a_misaligned_parameter_is_copied(run_of):
    forward = run_of("misaligned_parameter").cudagraphs.nodes[0]
    assert [(each.name, each.role) for each in forward.inputs if each.misaligned] == [("weight", "copied")]


FIXES = {
    "in place": partial(loops.moving_parameter, in_place=True),
    "buckets": partial(loops.varying_lengths, buckets=(8, 16, 24)),
    "no_grad": partial(loops.no_backward, "no_grad"),
    "mark the step": partial(loops.no_backward, "mark"),
    "buffer": partial(loops.mutated_input, "buffer"),
    "mark the address": partial(loops.mutated_input, "mark"),
    "zeros": partial(loops.accumulation, fix=True),
    "clone": partial(loops.kept_outputs, fix=True, reads=True),
    "one device": partial(loops.cpu_op, fix=True),
}


@pytest.mark.gpu
@pytest.mark.parametrize("fix", FIXES)
def test_each_fix_clears_its_finding(fix):
    run, _ = loops.watched(FIXES[fix])
    assert run.cudagraphs.events[-1].kind == "replay"
    assert not diagnose(run)


def test_a_loop_that_settles_late_gets_no_warning():
    run = stored("varying_lengths")._current()
    assert not cudagraph_findings(
        dataclasses.replace(run, cudagraphs=dataclasses.replace(run.cudagraphs, steps=60))
    )


def test_buckets_cover_every_size():
    assert buckets(range(4, 16)) == [8, 16]
    assert buckets(range(1, 1001)) == [256, 504, 752, 1000]


def replays(number):
    graphed = GraphKey("inference", "0/0")
    return [GraphCall(graphed, "replay", "", RecordingInfo(graphed, None, (), 0, 0)) for _ in range(number)]


@pytest.mark.parametrize(("branches", "events"), [(1, 1), (2, MAX_EVENTS)])
def test_the_history_stays_bounded(branches, events):
    log, calls = TreeLog(lambda graphed, name: name), replays(branches)

    def memory_after(steps):
        for step in range(steps):
            log.add(CallInStep(calls[step % branches], True, False), 1.0)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    early, late = memory_after(20_000), memory_after(80_000)
    tracemalloc.stop()
    tree = log.tree()
    assert late - early < 10_000
    assert (len(tree.events), log.steps.is_cut_short) == (events, branches > 1)
    assert tree.steps == sum(node.replays for node in tree.nodes) == tree.counts["replay"] == 100_000


def test_the_cap_makes_no_backward_look_pending():
    log = TreeLog(lambda graphed, name: name)
    shapes = [
        [
            GraphCall(each, "replay", "", RecordingInfo(each, None, (), 0, 0))
            for each in (GraphKey("forward", "0/0"), GraphKey("backward", "0/0"))
        ]
        for _ in range(2)
    ]
    for step in range(500):
        for at, call in enumerate(call for call in shapes[step % 2] for _ in range(12)):
            log.add(CallInStep(call, at == 0, False), 1.0)
    assert log.steps.is_cut_short
    assert not cudagraph_findings(Run("", "", cudagraphs=log.tree()))


def test_a_queue_of_replays_gives_the_history_that_one_at_a_time_does():
    choose = random.Random(0)
    phases = [
        GraphKey(phase, f"{at}/0") for at, phase in enumerate(["forward", "forward", "backward", "inference"])
    ]
    calls = [GraphCall(each, "replay", "", RecordingInfo(each, None, (), 0, 0)) for each in phases]
    kinds = [
        CallInStep(call, at_root, is_marked)
        for call in calls
        for at_root, is_marked in ((True, False), (False, False), (True, True))
    ]
    for _ in range(200):
        one_by_one, queued = (TreeLog(lambda graphed, name: name) for _ in range(2))
        for _ in range(4):
            for served in choose.choices(kinds, k=choose.randint(1, 4)) * choose.randint(1, 8):
                one_by_one.add(served, seconds := float(choose.randrange(9)))
                queued.queue.calls.append(served)
                queued.queue.seconds.append(seconds)
        assert queued.tree() == one_by_one.tree()


def test_the_picture_lights_the_path_of_its_step():
    tree = stored("two_parameters").cudagraphs
    lit = [
        re.findall(
            r"<title>(r\d+)</title>\s*<g[^>]*><a[^>]*>\s*<\w+ [^>]*stroke-width=\"3.5\"", tree.show(step).svg
        )
        for step in (0, 3, 7)
    ]
    assert lit == [[], ["r0", "r1"], ["r2", "r3"]]
    assert tree.show().to_html(5) == tree.show(5).to_html() == tree.show(5).widget.value
    with pytest.raises(ValueError, match="from 0 to 14"):
        tree.show(15)
