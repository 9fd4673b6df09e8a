"""The tensor through which js.graphed passes a float learning rate. test_graphed.py replays with it."""

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.testing import assert_close

from jointscope.runtime.graphed.learning_rates import LearningRates
from jointscope.runtime.graphed.snapshot import Snapshot


def training(kind=torch.optim.AdamW, dtype=torch.float32, fused=True):
    weights = [torch.ones(4, dtype=dtype, requires_grad=True) for _ in range(2)]
    optimizer = kind([{"params": weights[:1]}, {"params": weights[1:], "lr": 0.3}], 0.1, fused=fused)
    for group in optimizer.param_groups if kind is torch.optim.AdamW else ():
        group["capturable"] = fused

    def step():
        optimizer.zero_grad()
        (weights[0].sin() * weights[1]).sum().backward()
        optimizer.step()

    return step, optimizer, CosineAnnealingLR(optimizer, 20)


def following(step, scheduler):
    """The rates after one step and one change."""
    step()
    warm, rates = Snapshot([("", step)]), LearningRates()
    scheduler.step()
    rates.follow_changed(warm.found)
    return rates


def in_tensors(rates, optimizer):
    with rates.in_tensors():
        return [torch.is_tensor(group["lr"]) for group in optimizer.param_groups]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_schedule_reassigns_nothing_that_is_guarded_and_trains_as_with_floats(kind):
    step, optimizer, scheduler = training(kind)
    rates = following(step, scheduler)
    with rates.in_tensors():
        guards = Snapshot([("", step)])
    for _ in range(19):
        with rates.in_tensors():
            assert not any(slot.has_changed() for slot in guards.found.slots.values())
            step()
        scheduler.step()
    plain_step, plain, plain_scheduler = training(kind)
    for _ in range(20):
        plain_step()
        plain_scheduler.step()
    assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    assert_close(*([group["params"] for group in each.param_groups] for each in (optimizer, plain)))


def test_only_the_rate_that_changed_is_followed_and_an_error_leaves_it_a_float():
    step, optimizer, _ = training()
    warm, rates = Snapshot([("", step)]), LearningRates()
    optimizer.param_groups[1]["lr"] = 0.2
    rates.follow_changed(warm.found)
    assert in_tensors(rates, optimizer) == [False, True]
    with pytest.raises(KeyboardInterrupt), rates.in_tensors():
        raise KeyboardInterrupt
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.2]


@pytest.mark.parametrize("why", ["not fused", "float64", "reads the rate", "asks the scheduler", "given up"])
def test_it_stays_a_float_where_a_tensor_would_change_the_step(why):
    step, optimizer, scheduler = training(
        dtype=torch.float64 if why == "float64" else torch.float32, fused=why != "not fused"
    )
    steps = {
        "reads the rate": lambda: (step(), [each["lr"] for each in optimizer.param_groups]),
        "asks the scheduler": lambda: (step(), scheduler.get_last_lr()),
    }
    rates = following(steps.get(why, step), scheduler)
    if why == "given up":
        assert rates.give_up()
    assert in_tensors(rates, optimizer) == [False, False]


def test_a_rate_that_the_step_sets_is_kept_and_no_longer_followed():
    step, optimizer, scheduler = training()
    warm = Snapshot([("", step)])
    rates = following(step, scheduler)
    with rates.in_tensors():
        optimizer.param_groups[0]["lr"] = 0.5
        optimizer.param_groups[1]["lr"].fill_(0.25)
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.25]
    rates.follow_changed(warm.found)
    assert in_tensors(rates, optimizer) == [False, False]
