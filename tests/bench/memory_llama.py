"""memory= on the Llama workload, beside its peers: python tests/bench/memory_llama.py [VARIANT]

A variant is "batch,what is compiled,how memory is saved[,the GiB that torch is held to]". Each trains for
twenty steps in a process of its own. They compile at once, and then take turns to be timed.
"""

import statistics
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from multiprocessing import get_context

import torch

import jointscope as js
from workloads import llama, microseconds

GIB, STEPS, ROUNDS = 2**30, 20, 3
# All variants are on the GPU at once, so run others apart.
VARIANTS = ["8,blocks,checkpoints", "8,blocks,19.9GiB", "8,whole,12GiB", "8,break,14GiB"]
worker = {}


def build(batch, compiled, how):
    from transformers.models.llama import modeling_llama

    if "liger" in how:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    else:
        modeling_llama.create_causal_mask = lambda **_: None
    torch.manual_seed(0)
    model, tokens = llama(batch)
    if "checkpoints" in how:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def compile_fn(fn):
        return fn if "liger" in how else js.compile(fn, memory=how) if how[0].isdigit() else torch.compile(fn)

    def head(hidden):
        return model.loss_function(model.lm_head(hidden), tokens, model.config.vocab_size)

    def loss():
        hidden = model.model(tokens).last_hidden_state
        if compiled == "break":
            torch._dynamo.graph_break()
        return head(hidden)

    if compiled != "blocks":
        return model, (lambda: model(tokens, labels=tokens).loss) if "liger" in how else compile_fn(loss)
    for layer in model.model.layers:
        layer.forward = compile_fn(layer.forward)
    head = compile_fn(head)
    return model, loss


def prepare(variant):
    batch, compiled, how, *held_to = variant.split(",")
    for gibibytes in held_to:
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(float(gibibytes) * GIB / total)
    model, loss = build(int(batch), compiled, how)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step():
        (found := loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return found.detach()

    worker["step"], peaks = step, []
    for _ in range(STEPS):
        torch.cuda.reset_peak_memory_stats()
        last = step()
        peaks.append(torch.cuda.max_memory_allocated() / GIB)
    torch.cuda.empty_cache()
    first = ", ".join(f"{each:.2f}" for each in peaks[:4])
    return f"at most {max(peaks):.2f} GiB (first {first}; last {peaks[-1]:.2f}), last loss {last.item():.4f}"


def milliseconds():
    worker["step"]()
    found = microseconds(worker["step"], 3) / 1e3
    torch.cuda.empty_cache()
    return found


def compare(variants):
    with ExitStack() as stack:
        pools = {each: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for each in variants}
        started = {pool.submit(prepare, each): each for each, pool in pools.items()}
        for future in as_completed(started):
            print(f"{started[future]}: {future.exception() or future.result()}", flush=True)
        times = {each: [] for future, each in started.items() if not future.exception()}
        for _ in range(ROUNDS):
            for each, found in times.items():
                found.append(pools[each].submit(milliseconds).result())
    for each, found in times.items():
        median = statistics.median(found)
        print(f"{each}: {median:.1f} ms, {2048e3 * int(each.split(',')[0]) / median:,.0f} tokens a second")


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    compare(sys.argv[1:] or VARIANTS)
