import pytest
import torch
from torch._inductor.cudagraph_trees import get_manager

import jointscope as js
from programs.small import Net, leaf


def scale(x, p):
    return x * p


def train(compiled, parameter, steps):
    for _ in range(steps):
        parameter.grad = None
        compiled(torch.ones(8, device="cuda"), parameter).sum().backward()


def parameter():
    return torch.nn.Parameter(torch.randn(8, device="cuda"))


@pytest.mark.gpu
def test_two_parameters_give_two_roots_with_a_backward_each():
    compiled, parameters = torch.compile(scale, mode="reduce-overhead"), [parameter(), parameter()]
    with js.watch() as run:
        for each in parameters:
            train(compiled, each, 5)
    tree = run.cudagraphs
    # The first parameter spends a step on warm-up, and each spends one on recording.
    assert [(node.parent, node.phase, node.replays) for node in tree.nodes] == [
        (None, "forward", 3),
        (0, "backward", 3),
        (None, "forward", 4),
        (2, "backward", 4),
    ]
    assert len(list(get_manager(0).get_roots())) == 2
    history = [(0, "warm-up", 1), (1, "record", 1), (2, "replay", 3), (5, "record", 1), (6, "replay", 4)]
    assert [(event.step, event.kind, event.repeats) for event in tree.events] == [
        each for each in history for _ in "fb"
    ]
    assert tree.nodes[2].reason == "p moved"
    assert {node.compile_id for node in tree.nodes} == {run.regions[0].compile_id}
    assert tree.to_svg().count("4 replays") == 2

    with js.watch() as again:
        train(compiled, parameters[1], 2)
    assert [(node.parent, node.replays) for node in again.cudagraphs.nodes] == [(None, 2), (0, 2)]


@pytest.mark.gpu
@pytest.mark.parametrize("already_compiled", [False, True])
def test_capture_runs_until_a_replay(already_compiled):
    model, x = Net().cuda(), leaf(4, 8, device="cuda")
    if already_compiled:
        run = js.capture(torch.compile(model, mode="reduce-overhead"), (x,))
    else:
        run = js.capture(model, (x,), mode="reduce-overhead")
    assert [(node.phase, node.replays) for node in run.cudagraphs.nodes] == [("forward", 1), ("backward", 1)]
    assert run.regions[0].calls == 3
    assert run.peak_bytes > 0
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.gpu
def test_capture_leaves_the_users_tree_and_outputs_alone():
    compiled, weight, x = (
        torch.compile(scale, mode="reduce-overhead"),
        parameter(),
        torch.ones(8, device="cuda"),
    )
    train(compiled, weight, 3)
    output = compiled(x, weight)
    assert js.capture(compiled, (2 * x, parameter())).cudagraphs.nodes
    torch.testing.assert_close(output, x * weight)
    weight.grad = None
    output.sum().backward()
    del output
    with js.watch() as run:
        train(compiled, weight, 1)
    assert [event.kind for event in run.cudagraphs.events] == ["replay", "replay"]


@pytest.mark.gpu
def test_a_call_that_mutates_its_input_falls_back():
    with torch.no_grad():
        run = js.capture(lambda x: x.add_(1).sin(), (torch.ones(8, device="cuda"),), mode="reduce-overhead")
    assert run.cudagraphs.nodes == ()
    assert [(event.step, event.kind) for event in run.cudagraphs.events] == [(0, "fallback")]
    assert run.cudagraphs.events[0].reason == "it writes to x, which is not static"


def test_cuda_graphs_on_the_cpu_are_reported_as_skipped():
    (skipped,) = js.capture(scale, (leaf(3), leaf(3)), mode="reduce-overhead").findings
    assert (skipped.code, skipped.message) == (
        "cudagraph-skipped",
        "scale runs without CUDA graphs, because of no tensor on a GPU.",
    )


def test_an_empty_tree_says_what_it_takes():
    tree = js.capture(scale, (leaf(3), leaf(3)), backend="eager").cudagraphs
    assert (tree.nodes, tree.events) == ((), ())
    assert "no CUDA graph was recorded" in tree.to_svg()


@pytest.mark.gpu
def test_a_graph_break_and_a_stale_output_do_not_disturb_capture():
    compiled, weight = torch.compile(scale, mode="reduce-overhead"), parameter()
    with torch.no_grad():
        outputs = [compiled(torch.ones(8, device="cuda"), weight) for _ in range(2)]

    def fn(x):
        x = (x * weight).sin() * len(outputs)
        torch._dynamo.graph_break()
        return x.cos()

    tree = js.capture(fn, (torch.ones(8, device="cuda"),), mode="reduce-overhead").cudagraphs
    assert [(node.parent, node.phase) for node in tree.nodes] == [
        (None, "forward"),
        (0, "forward"),
        (1, "backward"),
        (2, "backward"),
    ]
    assert [event.step for event in tree.events] == [step for step in range(3) for _ in range(4)]
