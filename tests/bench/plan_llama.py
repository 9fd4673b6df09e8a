"""js.compile(peak=...) on the Llama workload, beside its peers: python tests/bench/plan_llama.py [VARIANT]

Each variant compiles in a process of its own. Then they take turns on the GPU.
"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from multiprocessing import get_context

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import jointscope as js
from workloads import llama, microseconds

GIB, ROUNDS = 2**30, 5
# The batch, what the compiled function returns, and how memory is saved. Batch 8 has no dense mask.
VARIANTS = [
    *(f"2,logits,{how}" for how in ("inductor", "checkpoints", "5.25GiB")),
    *(f"2,loss,{how}" for how in ("inductor", "checkpoints+chunks", "3.79GiB")),
    *(f"8,loss,{how}" for how in ("liger", "19.37GiB", "liger+checkpoints", "4.6GiB", "3.69GiB")),
]
worker = {}


def chunked_by_hand(model, tokens):
    def summed(hidden, labels):
        return F.cross_entropy(model.lm_head(hidden).float(), labels, reduction="sum")

    hidden = model.model(tokens).last_hidden_state.flatten(0, 1)
    labels = F.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
    chunks = zip(hidden.split(1024), labels.split(1024), strict=True)
    return sum(checkpoint(summed, *each, use_reentrant=False) for each in chunks) / tokens[:, 1:].numel()


def build(batch, returns, how):
    """The model, and a function that gives its loss."""
    from transformers.models.llama import modeling_llama

    if "liger" in how:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    elif batch == "8":
        modeling_llama.create_causal_mask = lambda **_: None
    torch.manual_seed(0)
    model, tokens = llama(int(batch))
    if "checkpoints" in how:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def compiled(fn):
        return fn if "liger" in how else js.compile(fn, peak=how) if "GiB" in how else torch.compile(fn)

    def loss(tokens):
        return chunked_by_hand(model, tokens) if "chunks" in how else model(tokens, labels=tokens).loss

    forward = compiled(model if returns == "logits" else loss)
    return model, lambda: forward(tokens, labels=tokens).loss if returns == "logits" else forward(tokens)


def prepare(variant, cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=cache)
    model, loss = worker["model"], worker["loss"] = build(*variant.split(","))
    start = time.perf_counter()
    (first := loss()).backward()
    norm = torch.nn.utils.get_total_norm([each.grad.float().norm() for each in model.parameters()]).item()
    seconds = time.perf_counter() - start
    model.zero_grad()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    loss().backward()
    peak = (torch.cuda.max_memory_allocated() - before) / GIB
    model.zero_grad()
    torch.cuda.empty_cache()
    return f"{peak:.2f} GiB, first step {seconds:.0f} s, loss {first.item():.4f}, gradient norm {norm:.4f}"


def milliseconds():
    """Of a whole step. The optimizer's state exists only during a turn, so that all variants fit."""
    optimizer = torch.optim.AdamW(worker["model"].parameters(), lr=1e-5, fused=True)

    def step():
        worker["loss"]().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    found = microseconds(step, 3) / 1e3
    optimizer.state.clear()
    torch.cuda.empty_cache()
    return found


def compare(variants):
    with ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        pools = {each: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for each in variants}
        started = {pool.submit(prepare, each, cache): each for each, pool in pools.items()}
        for future in as_completed(started):
            print(f"{started[future]}: {future.exception() or future.result()}", flush=True)
        times = {each: [] for future, each in started.items() if not future.exception()}
        for done in range(1, ROUNDS + 1):
            for each, found in times.items():
                found.append(pools[each].submit(milliseconds).result())
            medians = (f"{each} {statistics.median(found):.1f}" for each, found in times.items())
            print(f"ms after {done} rounds:", "; ".join(medians), flush=True)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    compare(sys.argv[1:] or VARIANTS)
