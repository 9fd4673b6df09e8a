"""js.graphed against the same calls in eager."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import jointscope as js
from programs.small import Net, finding
from programs.streams import Towers

pytestmark = pytest.mark.gpu


def data(*shape):
    return torch.randn(*(shape or (4, 8)), device="cuda")


def kinds(run):
    return [event.kind for event in run.cudagraphs.events for _ in range(event.repeats)]


def both(loop):
    """Runs `loop(wrap)` graphed and eagerly, from one seed. Returns the graphed run."""
    torch.manual_seed(0)
    expected = loop(lambda step, **options: step)
    torch.manual_seed(0)
    with js.watch() as run:
        got = loop(js.graphed)
    assert_close(got, expected, rtol=1e-4, atol=1e-5)
    return run


def make_step(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        loss = model(x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def test_two_hundred_adam_steps_with_the_parameters_swapped_and_back():
    def loop(wrap):
        layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
        model = nn.Sequential(nn.Embedding(50, 32), layer, copy.deepcopy(layer), nn.Linear(32, 50)).cuda()
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, capturable=True)
        step = wrap(
            make_step(
                lambda tokens: nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()),
                optimizer,
            )
        )
        spare, losses = [each.detach().clone() for each in model.parameters()], []
        for number in range(200):
            if number in (80, 120):
                for at, each in enumerate(model.parameters()):
                    each.data, spare[at] = spare[at], each.data
            losses.append(step(torch.randint(50, (8, 16), device="cuda")))
        assert losses[79] < losses[80] > losses[120] > losses[199]
        return losses

    run = both(loop)
    assert kinds(run) == ["warm-up", "record", *["replay"] * 78, "warm-up", "record", *["replay"] * 118]
    assert [node.replays for node in run.cudagraphs.nodes] == [158, 38]
    assert not run.findings


def test_going_back_to_the_first_parameter_records_nothing():
    def step(x, p):
        p.grad = None
        (x * p).sum().backward()
        return p.grad

    def loop(wrap):
        first, second, call = nn.Parameter(data()), nn.Parameter(data()), wrap(step)
        return [call(data(), p) for p in (first, second, first) for _ in range(5)]

    run = both(loop)
    assert kinds(run) == ["warm-up", "record", "replay", "replay", "replay"] * 2 + ["replay"] * 5
    assert [node.reason for node in run.cudagraphs.nodes][1] == "p moved"
    assert {each.name: each.role for each in run.cudagraphs.nodes[0].inputs} == {"p": "static", "x": "copied"}
    assert "step" in run.cudagraphs.show().svg


@pytest.mark.parametrize("zeroing", ["inside", "outside", "outside, in place", "never", "through a list"])
def test_gradients_accumulate_and_stay_valid(zeroing):
    def loop(wrap):
        model, seen, listed = Net().cuda(), [], []
        for each in model.parameters() if zeroing == "through a list" else ():
            each.grad = torch.zeros_like(each)
            listed.append(each.grad)

        def step(x):
            if zeroing == "inside":
                model.zero_grad()
            model(x).backward()
            for gradient in listed:
                gradient.mul_(0.5)

        call = wrap(step)
        for number in range(12):
            call(data())
            seen.append(
                [each.grad if zeroing == "inside" else each.grad.clone() for each in model.parameters()]
            )
            if zeroing.startswith("outside") and number % 3 == 2:
                model.zero_grad(set_to_none=zeroing == "outside")
        return seen

    assert kinds(both(loop))[4:] == ["replay"] * 8


@pytest.mark.parametrize(
    "held",
    [
        lambda grad: grad,
        lambda grad: grad.view(-1)[1:],
        lambda grad: grad * grad.new_ones((), requires_grad=True),
    ],
)
def test_a_gradient_that_is_held_late_stays_valid(held):
    def loop(wrap):
        model = Net().cuda()
        step, kept = wrap(lambda x: (model.zero_grad(), model(x).backward())), []
        for number in range(8):
            step(data())
            kept += [held(model.blocks[0].up.weight.grad)] * (number >= 4)
        return [getattr(each.grad_fn, "_saved_self", each).detach() for each in kept], [
            each.grad for each in model.parameters()
        ]

    assert kinds(both(loop))[2:] == ["replay"] * 6


def test_gradients_that_nobody_holds_are_not_copied():
    model = Net().cuda()
    step = js.graphed(lambda x: (model.zero_grad(), model(x).backward()))
    step(data()), step(data())
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    x = data()
    step(x), step(x)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations + 1


def test_another_recording_leaves_the_gradients_of_the_first_alone():
    def loop(wrap):
        step, models = (
            wrap(lambda x, model: (model.zero_grad(), model(x).backward())),
            [Net().cuda(), Net().cuda()],
        )
        seen = []
        for at in (0, 0, 0, 1, 1, 1, 0, 1, 0):
            step(data(), models[at])
            seen.append(
                [
                    each.grad.clone()
                    for model in models
                    for each in model.parameters()
                    if each.grad is not None
                ]
            )
        return seen

    both(loop)


def test_buffers_dropout_and_the_training_flag():
    def loop(wrap):
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).cuda()
        call, x, outputs = wrap(model), data(), []
        for training in (True, False, True):
            model.train(training)
            outputs += [call(x).detach() for _ in range(4)]
        assert not torch.equal(outputs[2], outputs[3])
        return outputs, model.state_dict()

    assert "training" in both(loop).cudagraphs.nodes[1].reason


def scheduled(make_optimizer, after=lambda loss: loss):
    def loop(wrap):
        model = nn.Sequential(nn.Dropout(0.1), Net()).cuda()
        optimizer = make_optimizer(model.parameters())
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 22)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(x)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            return after(loss.detach())

        losses = []
        for _ in range(22):
            losses.append(step(data()))
            scheduler.step()
        return losses, model.state_dict()

    return loop


@pytest.mark.parametrize(("as_tensor", "warm_ups"), [(True, 1), (False, 2)])
def test_a_schedule_with_clipping_and_dropout_replays(as_tensor, warm_ups):
    def adamw(weights):
        return torch.optim.AdamW(
            weights, torch.tensor(0.01, device="cuda") if as_tensor else 0.01, capturable=True
        )

    run = both(scheduled(adamw))
    assert kinds(run) == [*["warm-up"] * warm_ups, "record", *["replay"] * (21 - warm_ups)]
    assert not run.findings


def test_a_schedule_for_an_optimizer_that_takes_no_tensor_is_reported():
    with pytest.warns(UserWarning, match="has not replayed"):
        run = both(scheduled(lambda weights: torch.optim.SGD(weights, 0.01)))
    found = finding(run, "cudagraph-rerecord")
    assert "['lr'] changed" in found.message
    assert "SGD with fused=True" in found.fix
    assert not both(scheduled(lambda weights: torch.optim.SGD(weights, 0.01, fused=True))).findings


def test_a_scheduled_step_that_cannot_be_recorded_runs_eagerly():
    with pytest.warns(UserWarning, match="host wait.*runs eagerly"):
        run = both(scheduled(lambda weights: torch.optim.AdamW(weights, capturable=True), torch.Tensor.item))
    assert kinds(run) == ["warm-up"] * 22


@pytest.mark.parametrize("fused", [True, False])
def test_a_schedule_with_a_scaler_and_accumulation(fused, recwarn):
    """Without fused=True the scaler reads a flag on the host, so the capture fails after unscale_."""

    def loop(wrap):
        model, scaler = Net().cuda(), torch.GradScaler(init_scale=2.0**20, growth_interval=3)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1.0, fused=fused, capturable=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)

        @wrap
        def step(x, updates):
            with torch.autocast("cuda", torch.float16):
                loss = model(x)
            scaler.scale(loss).backward()
            if updates:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 100.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            return loss.detach()

        for _ in range(16):
            step(data(), False), step(data(), True)
            scheduler.step()
        return model.state_dict(), scaler.get_scale()

    run = both(loop)
    assert (kinds(run)[-20:] == ["replay"] * 20) == fused
    assert any("runs eagerly" in str(each.message) for each in recwarn) != fused


@pytest.mark.parametrize("split", [1, 2], ids=["after unscale_", "after step"])
def test_a_step_that_leaves_its_scaler_halfway_runs_eagerly(split):
    def loop(wrap):
        model, scaler = Net().cuda(), torch.GradScaler()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)

        @wrap
        def step(x):
            optimizer.zero_grad()
            scaler.scale(model(x)).backward()
            scaler.unscale_(optimizer)
            if split == 2:
                scaler.step(optimizer)

        for _ in range(6):
            step(data())
            if split == 1:
                scaler.step(optimizer)
            scaler.update()
        return model.state_dict()

    assert set(kinds(both(loop))) == {"warm-up"}


def test_a_compiled_checkpoint_redraws_its_attention_dropout_in_each_replay():
    value = nn.Parameter(data(2, 2, 64, 32))
    query = data(2, 2, 64, 32)

    def attend(value):
        return nn.functional.scaled_dot_product_attention(query, query, value, dropout_p=0.5).sin()

    compiled = torch.compile(lambda: checkpoint(attend, value, use_reentrant=False))

    @js.graphed
    def step():
        output = compiled()
        return output, *torch.autograd.grad(output, value, output.asin() / (1 - output.square()).sqrt())

    with torch.no_grad():
        value.mul_(0.1)
    with js.watch() as run:
        results = [step() for _ in range(5)]
    assert kinds(run)[-2:] == ["replay"] * 2
    assert not torch.equal(results[-1][0], results[-2][0])
    for output, gradient in results:  # attention is linear in the values, if both draw the same mask
        assert_close((gradient * value).sum(), output.asin().square().sum(), rtol=1e-3, atol=0)


def test_layouts_scalars_and_nested_arguments():
    def step(batch, power=1):
        return {"sum": (batch["x"] ** power).sum(0), "rest": [batch["y"] + 1]}

    def loop(wrap):
        call = wrap(step)
        layouts = (data, lambda: data(8, 4).t(), lambda: data(8).expand(4, 8), lambda: data(4, 16)[:, ::2])
        return [
            call({"x": make(), "y": data()}, power=power)
            for make in layouts
            for power in (1, 2)
            for _ in range(3)
        ]

    assert kinds(both(loop)) == ["warm-up", "record", "replay"] * 8


def test_an_input_that_needs_a_gradient_gets_it():
    def loop(wrap):
        call, inputs = wrap(lambda x: x.sin().sum().backward()), [data().requires_grad_() for _ in range(3)]
        for x in inputs * 2:
            call(x)
        return [x.grad for x in inputs]

    both(loop)


def test_the_least_recently_used_recording_goes():
    def loop(wrap):
        call = wrap(lambda x: x.sin(), max_graphs=2)
        return [call(data(rows)) for rows in (1, 1, 2, 2, 1, 3, 3, 1, 2)]

    assert kinds(both(loop))[-5:] == ["replay", "warm-up", "record", "replay", "warm-up"]


class Hidden:
    table = None


def test_a_tensor_that_only_the_recording_finds():
    def loop(wrap):
        Hidden.table = data()
        call, outputs = wrap(lambda x: x * Hidden.table), []
        for _ in range(2):
            outputs += [call(data()) for _ in range(3)]
            Hidden.table.data = data()
        return outputs

    assert kinds(both(loop)) == ["warm-up", "record", "replay"] * 2


def test_static_lets_the_step_write_to_an_argument():
    def loop(wrap):
        total = torch.zeros(8, device="cuda")
        call = wrap(lambda x, total: total.add_(x.sum(0)), static=[total])
        return [call(data(), total).clone() for _ in range(4)], total

    both(loop)


@pytest.mark.parametrize("how", ["torch.compile", "js.compile", "autocast"])
def test_over_compiled_code(how, streams_win):
    def loop(wrap):
        model = Towers(3, 3).cuda()
        inner = {
            "torch.compile": torch.compile(model),
            "js.compile": js.compile(model, streams="auto"),
            "autocast": model,
        }[how]
        step = wrap(
            make_step(lambda x: inner(x).float().square().mean(), torch.optim.SGD(model.parameters(), 0.1))
        )
        losses = []
        for _ in range(5):
            with torch.autocast("cuda", enabled=how == "autocast"):
                losses.append(step(data(128, 512)))
        return losses, model.state_dict()

    assert kinds(both(loop))[-3:] == ["replay"] * 3


def test_a_graph_that_has_yet_to_run_learns_of_the_update():
    weight = nn.Parameter(data())
    call = js.graphed(torch.no_grad()(lambda: weight.mul_(2)))
    call(), call()
    loss = weight.square().sum()
    call()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def reads_a_value(x, weight):
    return (x * weight).sum().item()


def synchronizes(x, weight):
    torch.cuda.synchronize()


def synchronizes_the_accelerator(x, weight):
    torch.accelerator.synchronize()


def waits_for_an_event(x, weight):
    torch.cuda.current_stream().record_event().synchronize()


def uses_the_cpu(x, weight):
    return x * torch.ones(8).cuda()


def draws_on_the_cpu(x, weight):
    return x * torch.rand(())


def writes_to_its_input(x, weight):
    return x.mul_(2)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (reads_a_value, "host wait"),
        (synchronizes, "waits for the GPU"),
        (synchronizes_the_accelerator, "waits for the GPU"),
        (waits_for_an_event, "failed during the capture"),
        (uses_the_cpu, "CPU tensor"),
        (draws_on_the_cpu, "on the CPU"),
        (writes_to_its_input, "writes to x"),
    ],
)
def test_a_step_that_cannot_be_captured(fault, words):
    weight = nn.Parameter(data())

    def step(x):
        weight.data.add_(1)
        nn.functional.dropout(x * weight).sum().backward()
        return fault(x, weight)

    call = js.graphed(step)
    call(data())
    before, gradient = weight.detach().clone(), weight.grad
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=rf"test_graphed.py:{fault.__code__.co_firstlineno + 1} .*{words}"
        ):
            call(data())
    assert torch.equal(weight, before)
    assert weight.grad is gradient
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    both(lambda wrap: list(map(wrap(nn.functional.dropout), [data(), data(), data()])))


def test_an_optimizer_that_is_not_capturable():
    model = Net().cuda()
    step = js.graphed(make_step(model, torch.optim.Adam(model.parameters())))
    step(data())
    with pytest.raises(RuntimeError, match=r"optimizer.step\(\).*capturable=True"):
        step(data())


def test_a_step_that_exchanges_a_tensor():
    average = data()

    def step(x):
        nonlocal average
        average = 0.9 * average + x

    call = js.graphed(step)
    call(data())
    before = average
    with pytest.raises(RuntimeError, match="gives average a new value"):
        call(data())
    assert average is before


def test_a_counter_in_the_step_gets_a_warning():
    calls = 0

    def step(x):
        nonlocal calls
        calls += 1
        return x.sin()

    call = js.graphed(step)
    call(data()), call(data(2))
    with pytest.warns(UserWarning, match="changes calls in Python"):
        call(data())


def test_a_result_that_cannot_be_cloned():
    call = js.graphed(lambda x: torch.distributions.Normal(x.sin(), x.exp(), validate_args=False))
    call(data())
    with pytest.raises(RuntimeError, match="cannot be cloned"):
        call(data())


def test_an_argument_on_the_cpu():
    with pytest.raises(RuntimeError, match="argument x is on the CPU"):
        js.graphed(lambda x: x.cuda())(torch.ones(2))


def test_capture_refuses_a_graphed_step():
    with pytest.raises(TypeError, match=r"js\.watch"):
        js.capture(js.graphed(torch.sin), (data(),))
