"""The trial of streams="auto" runs a graph many times, and must leave no trace of that."""

import pytest
import torch
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import register_flop_formula

import jointscope as js
from jointscope.internals import backends, effects, partitions
from jointscope.measure.costs import CostModel
from jointscope.runtime.compile import trial
from programs.streams import Towers


@torch.library.custom_op("trial::matmul", mutates_args=())
def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


matmul.register_fake(lambda a, b: a @ b)
register_flop_formula(torch.ops.trial.matmul, get_raw=True)(lambda a, b, **_: 2 * a.numel() * b.shape[1])


def chain(width):
    layers = (nn.Linear(width, width) if at % 2 else nn.GELU() for at in range(1, 9))
    return nn.Sequential(*layers)


def gradients(model, forward, x):
    return torch.autograd.grad(forward(x).square().sum(), list(model.parameters()))


def test_backward_can_run_twice_after_inductor_has_cached_code_that_overwrites_what_was_saved():
    def lower(module, kind, codegen):
        return codegen.whole(lambda code: lambda args: (code(list(args)), code(args))[1])

    def twice(module, inputs):
        partition = partitions.default_partitioner("inductor")
        return backends.compile_with("inductor", module, inputs, {}, lambda _: False, lower, partition)

    model, x = chain(32), torch.randn(16, 32)
    expected = gradients(model, torch.compile(model), x)
    assert_close(gradients(model, torch.compile(model, backend=twice), x), expected)


@pytest.mark.gpu
def test_the_first_gradients_equal_those_of_a_plain_compile_that_came_before():
    model, x = chain(512).cuda(), torch.randn(128, 512, device="cuda")
    expected = gradients(model, torch.compile(model), x)
    with js.watch() as run:
        found = gradients(model, js.compile(model, streams="auto"), x)
    assert {each.phase for each in run.streams.choices} == {"backward"}
    assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_results_get_the_strides_that_backward_was_compiled_for():
    image, mask = torch.randn(2, 3, 4, 5), torch.randn(2, 1, 7).expand(2, 6, 7)
    ours = [image, 3, mask, image[0]]
    padded = torch.empty(2, 1, 8)[..., :7].expand(2, 6, 7)
    theirs = [image.contiguous(memory_format=torch.channels_last), 3, padded, image[0]]
    found = trial.WithStrides(lambda args: ours, trial._strides(theirs))([])
    assert_close(found, ours, rtol=0, atol=0)
    assert [found[at].stride() for at in (0, 2)] == [(60, 1, 15, 3), (8, 0, 1)]
    assert found[3] is ours[3]


def test_each_round_starts_from_the_callers_values():
    def append(args):
        cache, position, row = args
        cache.index_copy_(0, position, row)
        position.add_(1)

    args = [torch.zeros(2, 3), torch.tensor([1]), torch.ones(1, 3)]
    given = trial.Scratch(args, {0, 1})
    for _ in range(3):
        append(given.restored())
    assert (given.args[1].item(), args[1].item(), args[0].sum()) == (2, 1, 0)


@pytest.mark.gpu
def test_a_position_that_the_graph_advances_moves_once():
    model, x = Towers(4, 3).cuda(), torch.randn(128, 512, device="cuda")
    cache, position = torch.zeros(2, device="cuda"), torch.zeros(1, dtype=torch.long, device="cuda")

    def append(x):
        cache[position] = model(x).square().mean()
        position.add_(1)

    with js.watch() as run, torch.no_grad():
        js.compile(append, streams="auto")(x)
    assert run.streams.choices
    assert position.item() == 1
    assert_close(cache.tolist(), [model(x).square().mean().item(), 0.0], atol=1e-3, rtol=1e-2)


def test_only_among_ranks_may_a_custom_op_communicate(request):
    def communicating(fn):
        graph = make_fx(fn, tracing_mode="fake")(torch.ones(4, 4)).graph
        return any(map(effects.may_communicate, graph.nodes))

    assert not communicating(lambda x: matmul(x, x))
    request.getfixturevalue("group")
    assert communicating(lambda x: matmul(x, x))
    assert communicating(lambda x: all_reduce(x, "sum", torch.distributed.group.WORLD))
    assert not communicating(lambda x: x @ x)


def test_a_custom_op_with_a_flop_formula_stays_where_it_is():
    graph = make_fx(lambda x: matmul(x, x), tracing_mode="fake")(torch.ones(8, 8)).graph
    (node,) = filter(effects.is_compute_intensive, graph.nodes)
    assert CostModel(torch.device("cpu")).idle_seconds(node) == 0
