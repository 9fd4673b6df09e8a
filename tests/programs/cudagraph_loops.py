"""Loops under mode="reduce-overhead".

To store their runs, on a GPU and in tests/: python -m programs.cudagraph_loops
"""

import contextlib
import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch._inductor.cudagraph_trees import get_manager

import jointscope as js
from programs.small import Net

RECORDED = Path(__file__).parents[1] / "recorded"


def graphed(fn, **options):
    return torch.compile(fn, mode="reduce-overhead", **options)


def energy(x, weight):
    return (x @ weight).sin().sum()


def data(rows=16):
    return torch.randn(rows, 32, device="cuda")


def parameter():
    return nn.Parameter(torch.randn(32, 32, device="cuda") / 8)


def train(compiled, weight, steps, x=None):
    for _ in range(steps):
        weight.grad = None
        compiled(data() if x is None else x, weight).backward()


def healthy():
    train(graphed(energy), parameter(), 12)


def two_parameters():
    compiled = graphed(lambda x, p: (x * p[0]).sum())
    first, second = parameter(), parameter()
    for p in (first, second, first):
        train(compiled, p, 5)


def moving_parameter(in_place=False):
    compiled, earlier = graphed(nn.Linear(32, 32).cuda()), []
    weight = compiled.weight
    for _ in range(12):
        compiled(data().requires_grad_()).sum().backward()
        if in_place:
            weight.data.sub_(0.01 * weight.grad)
        else:
            earlier.append(weight.data)
            weight.data = weight.data - 0.01 * weight.grad
        compiled.zero_grad()


def varying_lengths(buckets=()):
    compiled, weight = graphed(energy, dynamic=True), parameter()
    for step in range(30):
        rows = 3 + 2 * (step % 10)
        train(compiled, weight, 1, data(min((each for each in buckets if each >= rows), default=rows)))


def no_backward(fix=None):
    compiled, weight, losses = graphed(energy), parameter(), []
    for _ in range(8):
        if fix == "mark":
            torch.compiler.cudagraph_mark_step_begin()
        with torch.set_grad_enabled(fix != "no_grad"):
            loss = compiled(data(), weight)
        losses.append(loss.clone())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Buffer(torch.zeros(1, device="cuda"))

    def forward(self, x, weight, rows=None):
        (self.rows if rows is None else rows).add_(len(x))
        return energy(x, weight)


def mutated_input(fix=None):
    compiled, rows = graphed(Counting()), None if fix == "buffer" else torch.zeros(1, device="cuda")
    if fix == "mark":
        torch._dynamo.mark_static_address(rows)
    train(partial(compiled, rows=rows), parameter(), 8)


def accumulation(fix=False, steps_before=0):
    compiled, weight = graphed(energy), parameter()
    train(compiled, weight, steps_before)
    weight.grad = torch.zeros_like(weight) if fix else None
    with contextlib.suppress(RuntimeError):
        for _ in range(4):
            compiled(data(), weight).clone().backward()


def kept_outputs(fix=False, reads=False):
    compiled, weight, kept = graphed(energy), parameter(), []
    with torch.no_grad():
        for _ in range(6):
            output = compiled(data(), weight)
            kept.append(output.clone() if fix else output)
    if reads:
        torch.stack(kept)


def with_a_break(x, weight):
    hidden = x @ weight
    torch._dynamo.graph_break()
    return hidden.sin().sum()


def graph_break():
    train(graphed(with_a_break), parameter(), 5)


def through_the_cpu(x, weight):
    hidden = x @ weight
    order = hidden.detach().cpu().sort().values.cuda()
    return (hidden * order).sin().sum()


def partitions():
    train(graphed(through_the_cpu), parameter(), 5)


def cpu_op(fix=False):
    options = {"triton.cudagraphs": True, "graph_partition": False}
    train(torch.compile(energy if fix else through_the_cpu, options=options), parameter(), 4)


def two_functions():
    first, second, weight = graphed(lambda x, w: (x @ w).tanh()), graphed(energy), parameter()
    train(lambda x, weight: second(first(x, weight), weight), weight, 6)


def output_outlives_its_place():
    first, second = graphed(lambda x: (x.sin(), x.cos())), graphed(lambda x: x.exp())
    for step in range(8):
        torch.compiler.cudagraph_mark_step_begin()
        wave, other = first(data())
        if step < 4:
            del other
        second(wave)


def compiled_optimizer():
    model = Net().cuda()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    compiled, update = graphed(model), graphed(optimizer.step)
    for each in model.parameters():
        each.grad = torch.zeros_like(each)
    for _ in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        compiled(torch.randn(4, 8, device="cuda")).backward()
        update()
        optimizer.zero_grad(set_to_none=False)


def inference(freezing=False):
    with torch.no_grad(), torch._inductor.config.patch(freezing=freezing):
        compiled = graphed(nn.Linear(32, 32).cuda().eval())
        for _ in range(5):
            compiled(data())


def misaligned_parameter():
    weight = nn.Parameter(torch.randn(1 + 32 * 32, device="cuda")[1:].view(32, 32))
    train(graphed(energy), weight, 4)


LOOPS = {
    "healthy": healthy,
    "two_parameters": two_parameters,
    "moving_parameter": moving_parameter,
    "varying_lengths": varying_lengths,
    "no_backward": no_backward,
    "mutated_input": mutated_input,
    "accumulation": accumulation,
    "silent_accumulation": partial(accumulation, steps_before=4),
    "kept_outputs": kept_outputs,
    "read_outputs": partial(kept_outputs, reads=True),
    "graph_break": graph_break,
    "partitions": partitions,
    "cpu_op": cpu_op,
    "two_functions": two_functions,
    "output_outlives_its_place": output_outlives_its_place,
    "compiled_optimizer": compiled_optimizer,
    "inference": inference,
    "freezing": partial(inference, freezing=True),
    "misaligned_parameter": misaligned_parameter,
}


def watched(loop):
    """The run, and the manager: it goes with the last compiled function unless somebody holds it."""
    torch.compiler.reset()
    manager = get_manager(0)
    try:
        with js.watch() as run:
            loop()
    except RuntimeError as error:
        if "overwritten" not in str(error):
            raise
    return run, manager


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2] / "notebooks"))
    from regenerate import scrub_recording

    RECORDED.mkdir(exist_ok=True)
    for name in sys.argv[1:] or LOOPS:
        watched(LOOPS[name])[0].save(path := RECORDED / f"{name}.json.gz")
        scrub_recording(path)
