"""capture leaves the caller's world as it was."""

import copy
import gc
import random
import weakref

import pytest
import torch
from torch import nn

import jointscope as js
from programs.small import Net, leaf


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("rebound", torch.zeros(()))

    def forward(self, x):
        x.mul_(2)
        self.rebound = self.rebound + 1
        return nn.functional.dropout(self.norm(self.linear(x)))


def random_state(device):
    on_device = torch.cuda.get_rng_state().tolist() if device == "cuda" else None
    return torch.get_rng_state().tolist(), on_device, random.getstate()


@pytest.mark.parametrize("route", ["module", "closure", "never compiled", "raises", "interrupted"])
def test_parameters_buffers_gradients_inputs_and_rng_are_kept(route, device):
    model, x = Stateful().to(device), torch.randn(8, 4, device=device)
    model.linear.weight.grad = gradient = torch.ones_like(model.linear.weight)
    error = {"raises": ValueError, "interrupted": KeyboardInterrupt}.get(route)

    @torch.compiler.disable
    def finish(output):
        random.random()
        if error:
            raise error
        return output

    fn = {"module": model, "never compiled": torch.compiler.disable(lambda x: model(x))}.get(
        route, lambda x: finish(model(x))
    )
    before = copy.deepcopy(model.state_dict()), x.clone()
    generators = random_state(device)
    if error:
        with pytest.raises(error):
            js.capture(fn, (x,), backend="aot_eager")
    else:
        js.capture(fn, (x,), backend="inductor" if route == "module" else "aot_eager", steps=2)
    torch.testing.assert_close((model.state_dict(), x), before, rtol=0, atol=0)
    assert model.linear.weight.grad is gradient
    assert (gradient == 1).all()
    assert model.linear.bias.grad is None
    assert random_state(device) == generators


def test_an_optimizer_inside_the_step_is_undone():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())

    def train(x):
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    before = copy.deepcopy(model.state_dict())
    js.capture(train, (torch.randn(4, 8),), backend="eager")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state


@pytest.mark.parametrize("route", ["argument", "closure"])
def test_the_callers_own_graph_survives(route):
    x, w = leaf(3), leaf(3)
    hidden = x.exp()
    if route == "argument":
        js.capture(lambda hidden: hidden.mul_(w).sin(), (hidden,), backend="aot_eager", steps=2)
    else:
        js.capture(lambda w: (hidden * w).sin(), (w,), backend="aot_eager", steps=2)
    assert (x.grad, w.grad) == (None, None)
    hidden.sum().backward()
    torch.testing.assert_close(x.grad, x.exp())


def test_containers_and_generators_among_the_inputs_are_kept():
    def fn(batch, generator):
        return batch.pop("x") * torch.rand(3, generator=generator)

    batch, generator = {"x": leaf(3)}, torch.Generator()
    before = generator.get_state()
    js.capture(fn, (batch, generator), backend="eager")
    assert list(batch) == ["x"]
    assert torch.equal(generator.get_state(), before)


def test_a_run_holds_no_tensors(backend):
    model, x = Net(), leaf(4, 8)
    references = [weakref.ref(value) for value in (model, x, *model.parameters())]
    run = js.capture(model, (x,), backend=backend)
    del model, x
    gc.collect()
    assert run.regions
    assert not any(reference() is not None for reference in references)


def test_what_the_user_compiled_stays_warm_and_static():
    graphs = []

    def counting(graph, examples):
        graphs.append(examples)
        return graph.forward

    def fn(x):
        return x.sin()

    compiled = torch.compile(fn, backend=counting)
    for rows in range(2, 14):  # more than the recompile limit
        js.capture(fn, (leaf(rows, 3),), backend="eager").assert_clean()
        compiled(leaf(2, 3))
    assert len(graphs) == 1
    assert not any(isinstance(example, torch.SymInt) for example in graphs[0])
    compiled(leaf(2, 3).double())
    assert len(graphs) == 2


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.cache = None, []
        if hasattr(torch.jit, "trace"):
            self.traced = torch.jit.trace(nn.Tanh(), torch.ones(1))
        self.register_buffer("packed", torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8))

    def forward(self, x):
        if self.head is None:
            self.head = nn.Linear(3, 3)
        self.cache.append(x.detach())
        return self.head(x)


@pytest.mark.filterwarnings("ignore")
def test_what_a_module_grows_in_the_step_is_removed():
    model = Growing()
    js.capture(model, (leaf(3),), backend="eager")
    assert (model.head, model.cache, list(model.state_dict())) == (None, [], ["packed"])


def test_a_trainers_schedule_average_and_hooked_optimizer_are_undone():
    class Trainer:
        def __init__(self):
            self.weight, self.average = nn.Parameter(torch.ones(3)), torch.zeros(3)
            self.schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([self.weight], lr=1), 1)

        def step(self, x):
            self.average = self.average + x
            (self.weight * x.requires_grad_()).sum().backward()
            self.schedule.optimizer.step()
            self.schedule.step()

    trainer, x = Trainer(), torch.ones(3)
    hooked = torch.optim.Adam([trainer.weight])
    trainer.weight.register_post_accumulate_grad_hook(lambda weight: hooked.step())
    before = copy.deepcopy(trainer.schedule.state_dict())
    js.capture(trainer.step, (x,), backend="eager")
    assert (trainer.schedule.state_dict(), trainer.average.tolist()) == (before, [0, 0, 0])
    assert (dict(hooked.state), trainer.weight.tolist(), x.requires_grad) == ({}, [1, 1, 1], False)


def test_results_from_before_a_break_are_not_held():
    alive = []

    @torch.compiler.disable
    def remember(x):
        alive.append(weakref.ref(x))
        return x

    def count_alive(output):
        assert alive[0]() is None
        return output.sum()

    js.capture(lambda x: remember(x + 1) + 1, (leaf(3),), backend="aot_eager", loss=count_alive)
