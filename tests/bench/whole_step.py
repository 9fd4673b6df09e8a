"""Profiles the Llama in several ways, and holds each profile against torch's profiler and allocator.

The variants compile in parallel processes, and are then measured one at a time. They need 130 GiB together,
so name fewer on a smaller GPU. With --out, each run is saved there.
"""

import argparse
import multiprocessing
import time
from pathlib import Path

import torch

import jointscope as js
import workloads

VARIANTS = ["whole", "blocks", "break", "checkpoints", "reduce-overhead", "loss only", "mended", "resnet"]


def llama(variant):
    from transformers.models.llama import modeling_llama

    model, tokens = workloads.llama(2)
    if variant == "mended":
        modeling_llama.create_causal_mask = lambda *args, **kwargs: None
    if variant == "checkpoints":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if variant == "break":
        model.model.norm.register_forward_hook(torch.compiler.disable(lambda *args: None))
    if variant in ("loss only", "mended"):
        loss_of = torch.compile(lambda ids: model(input_ids=ids, labels=ids).loss)
        return model, lambda: loss_of(tokens)
    for part in model.model.layers if variant == "blocks" else [model]:
        part.compile(mode=variant if variant == "reduce-overhead" else None)
    return model, lambda: model(input_ids=tokens, labels=tokens).loss


def resnet():
    from torchvision.models import resnet50

    model = resnet50().to("cuda", memory_format=torch.channels_last)
    images = torch.randn(64, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (64,), device="cuda")
    model.compile()
    return model, lambda: torch.nn.functional.cross_entropy(model(images), labels)


def measure(variant, compiled, turn, out):
    model, loss = resnet() if variant == "resnet" else llama(variant)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def steps(count):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    try:
        with js.watch() as first:
            steps(1)
        torch.cuda.empty_cache()
    finally:
        compiled.wait()
    with turn:
        with js.watch(profile=True) as run:
            profiled = steps(8)
        torch.cuda.reset_peak_memory_stats()
        plain = steps(8)
        peak = torch.cuda.max_memory_allocated()
        time.sleep(1)  # a GPU that has rested clocks higher, and it rests before our traced step too
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as theirs:
            steps(1)
        on_gpu = [each for each in theirs.events() if each.device_type.name == "CUDA"]
        kernels = [each.device_time / 1e6 for each in on_gpu if not each.is_user_annotation]
        run.save(file := out / f"{variant}.json.gz")
        profile = run.profile
        passes = [span for span in profile.spans if span.phase in ("forward", "backward")]
        placed = sum(
            span.seconds for span in passes if span.module and span.source and (span.nodes or not span.region)
        )
        print(
            f"\n{variant}: step {1e3 * profile.seconds:.1f} ms (plain loop {1e3 * plain / 8:.1f}), "
            f"{len(profile.spans)} spans for {len(kernels)} kernels, "
            f"{sum(profile.by('phase').values()) / sum(kernels):.3f} of the profiler's total, "
            f"{placed / sum(span.seconds for span in passes):.1%} with module and line, "
            f"peak {profile.peak_bytes / 2**30:.2f} GiB, {profile.peak_bytes / peak:.4f} of the allocator's, "
            f"other {profile.at_peak['other'] / profile.peak_bytes:.1%}, "
            f"profiling added {profiled - plain:.1f} s, file {file.stat().st_size / 2**20:.2f} MiB",
            *(f"{each.severity} [{each.code}] {each.message}" for each in run.findings),
            *first.unchecked,
            *run.unchecked,
            sep="\n  ",
            flush=True,
        )
    compiled.wait()  # a process that exits would slow the one that is being measured


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=VARIANTS)
    parser.add_argument("--out", type=Path, default=Path())
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(args.variants)), context.Lock(), args.out
    workers = [context.Process(target=measure, args=(each, *shared)) for each in args.variants]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
