"""js.compile(peak=...) beside torch's budgets and per-block checkpointing: python tests/bench/plan.py

Each variant compiles in a process of its own. Then they take turns on the GPU.
"""

import argparse
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import jointscope as js
from jointscope.internals import partitions
from jointscope.measure import timer
from workloads import gpt2, microseconds

MIB, ROUNDS = 2**20, 11
PEERS = [("budget", each) for each in (1.0, 0.5, 0.3, 0.15, 0.05)] + [("checkpoint", "blocks")]
# With a checkpoint on each block, GPT-2 peaks at 819 MiB and the Llama at 826.
VARIANTS = {
    "gpt2": PEERS + [("peak", each) for each in (1500, 1340, 1180, 1050, 940, 819, 650)],
    "llama": PEERS + [("peak", each) for each in (1900, 1500, 1200, 950, 826, 750)],
    "resnet50": PEERS[:1] + [("peak", each) for each in (2400, 2200, 1800, 1400, 1100)],
    "gpt2-48": [("peak", 5000)],
}
worker = {}


def build(name):
    """The model, its input, and its output as a tensor."""
    torch.manual_seed(0)
    if name == "resnet50":
        from torchvision.models import resnet50

        return resnet50().cuda(), torch.randn(32, 3, 224, 224, device="cuda"), lambda output: output
    if name.startswith("gpt2"):
        model, tokens, _ = gpt2(16, layers=48 if name == "gpt2-48" else 6)
    else:
        from transformers import LlamaConfig, LlamaModel

        sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
        with torch.device("cuda"):
            model = LlamaModel(LlamaConfig(num_hidden_layers=6, use_cache=False, **sizes)).bfloat16()
            tokens = torch.randint(32000, (16, 1024))
    return model, tokens, lambda output: output.last_hidden_state


def prepare(name, kind, amount):
    """Returns the peak, the gradients' distance from eager's, and the plan."""
    model, given, tensor_of = build(name)
    with torch.no_grad():
        weights = torch.randn_like(tensor_of(model(given)))

    def step(forward):
        model.zero_grad()
        tensor_of(forward(given)).backward(weights)

    def gradients():
        return torch.cat([each.grad.flatten().float() for each in model.parameters()]).cpu()

    step(model)
    expected = gradients()
    torch.cuda.empty_cache()
    if kind == "checkpoint":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    compiled = js.compile(model, peak=amount * MIB) if kind == "peak" else torch.compile(model)
    with js.watch() if kind == "peak" else partitions.budget(amount if kind == "budget" else 1.0) as run:
        step(compiled)
    step(compiled)
    model.zero_grad()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step(compiled)
    peak = torch.cuda.max_memory_allocated() - before
    worker.update(step=lambda: step(compiled), run=run)
    error = ((gradients() - expected).norm() / expected.norm()).item()
    return peak / MIB, error, run and run.regions[0].plan


def milliseconds():
    """On the GPU, and on the wall."""
    (on_gpu,) = timer.seconds(worker["step"], torch.device("cuda"), 1)
    return 1e3 * on_gpu, microseconds(worker["step"], 5) / 1e3


def compare(name, variants):
    with ExitStack() as stack:
        pools = {each: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for each in variants}
        started = {each: pool.submit(prepare, name, *each) for each, pool in pools.items()}
        for each, future in started.items():
            if future.exception():
                print(name, *each, f"failed: {future.exception()}", flush=True)
        ready = {each: future.result() for each, future in started.items() if not future.exception()}
        rounds = take_turns({each: pools[each] for each in ready})
    rows = {}
    for each, (peak, error, plan) in ready.items():
        on_gpu, wall = map(statistics.median, zip(*(found[each] for found in rounds), strict=True))
        rows[each] = peak, on_gpu, wall
        line = f"{name} {each[0]:10} {each[1]:6}: {peak:5.0f} MiB, {on_gpu:6.2f} ms on the GPU"
        line += f", {wall:5.1f} ms on the wall, error {error:.4f}"
        if plan:
            line += (
                f"; predicted {plan.predicted_bytes / MIB:.0f} MiB and {1e3 * plan.predicted_seconds:.1f} ms"
            )
            line += f", planned in {plan.planning_seconds:.0f} s over {plan.compiles} compiles"
        print(line, flush=True)
    for column, clock in enumerate(("on the GPU", "on the wall"), 1):
        print_gains({each: (row[0], row[column]) for each, row in rows.items()}, clock)


def print_gains(rows, clock):
    ours = [row for each, row in rows.items() if each[0] == "peak"]
    for each, (peak, time) in rows.items():
        as_fast, as_small = (
            [row[0] for row in ours if row[1] <= time],
            [row[1] for row in ours if row[0] <= peak],
        )
        if each[0] != "peak":
            print(
                f"  {clock}, against {each[0]} {each[1]}:",
                f"as fast, our peak is {min(as_fast) / peak - 1:+.0%};" if as_fast else "none is as fast;",
                f"as small, our time is {min(as_small) / time - 1:+.1%}" if as_small else "none is as small",
            )


def take_turns(pools):
    return [{each: pool.submit(milliseconds).result() for each, pool in pools.items()} for _ in range(ROUNDS)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=VARIANTS, nargs="+", default=VARIANTS)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for chosen in parser.parse_args().only:
        compare(chosen, VARIANTS[chosen])
