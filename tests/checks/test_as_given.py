"""A step that is a plain function around a model that is compiled already."""

import pytest
import torch
from torch import nn

import jointscope as js

full = pytest.mark.full


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.a(x), self.b(x)


class Island(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return (x @ self.w).square().sum()


def codes(step, x):
    return [each.code for each in js.check(step, (x,), backend="eager").findings]


def test_a_dropped_output_and_a_late_hook_are_found_and_the_users_graph_stays():
    net, x = Heads(), torch.randn(3, 4)
    fast = torch.compile(net, backend="aot_eager")
    fast(x)[0].sum().backward()
    assert not net.b.weight.grad.any()  # eager leaves None
    net.zero_grad()
    net.a.register_forward_hook(lambda module, args, output: output * 2)
    assert sorted(codes(lambda x: fast(x)[0], x)) == ["stale-graph", "unused-output"]
    with torch.compiler.set_stance("fail_on_recompile"):
        stale = fast(x)[0]
    torch.testing.assert_close(2 * stale, net(x)[0])


@full
def test_a_right_step_around_a_compiled_model_is_clean():
    fast, x = torch.compile(Heads(), backend="aot_eager"), torch.randn(3, 4)
    sum(fast(x)).sum().backward()
    assert codes(lambda x: sum(fast(x)), x) == []


@full
def test_autocast_around_a_compiled_call():
    net, x = Island(), torch.randn(4, 8) * 200
    fast = torch.compile(net, backend="aot_eager")

    def step(x):
        with torch.autocast("cpu", torch.float16):
            return fast(x)

    step(x).backward()
    assert not net.w.grad.isfinite().all()
    (found,) = js.check(step, (x,), backend="aot_eager").findings
    assert "backward_pass_autocast" in found.fix
    with torch._functorch.config.patch(backward_pass_autocast="off"):
        assert codes(step, x) == []
