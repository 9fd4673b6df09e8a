"""What jointscope costs, beside plain torch.compile in the same run: python tests/bench/overhead.py"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

WARM_ROUNDS, STEPS_A_ROUND = 40, 5


def measure(how, cache):
    """Runs in a process of its own, with empty caches."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import torch

    import jointscope as js
    from real_models import gpt2

    with torch.device("cuda"):
        model, args, kwargs = gpt2("cuda")
    model.bfloat16()

    def seconds(action):
        torch.cuda.synchronize()
        start = time.perf_counter()
        action()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    if how == "capture":
        return {"cold": seconds(lambda: js.capture(model, args, kwargs).assert_clean())}

    def steps(number):
        for _ in range(number):
            model.zero_grad()
            model(*args, **kwargs).loss.backward()

    cold = seconds(lambda: (model.compile(), steps(1)))
    steps(STEPS_A_ROUND)
    warm = {"plain": [], "watch": []}
    for round_ in range(WARM_ROUNDS):
        for name in sorted(warm, reverse=round_ % 2):
            with js.watch() if name == "watch" else nullcontext():
                warm[name].append(1e3 * seconds(lambda: steps(STEPS_A_ROUND)) / STEPS_A_ROUND)
    return {"cold": cold, "warm": warm, "on": f"{torch.cuda.get_device_name()}, torch {torch.__version__}"}


def report(title, unit, plain, ours):
    base, observed = statistics.median(plain), statistics.median(ours)
    print(
        f"{title}: plain {base:.2f} {unit} ({min(plain):.2f} to {max(plain):.2f}), "
        f"jointscope {observed:.2f} {unit} ({min(ours):.2f} to {max(ours):.2f}), {observed / base - 1:+.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="cold compiles of each kind")
    # Each measurement forks from a process that has only imported the model's code.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import starts CUDA, which does not fork
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchvision", "transformers.models.gpt2.modeling_gpt2"])
    results = {"capture": [], "plain": []}
    for round_ in range(parser.parse_args().rounds):
        for how in sorted(results, reverse=round_ % 2):
            with (
                tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache,
                ProcessPoolExecutor(1, context) as process,
            ):
                results[how].append(process.submit(measure, how, cache).result())
            print(f"{how}: {results[how][-1]['cold']:.2f} s", flush=True)
        report(
            "cold compile", "s", *([each["cold"] for each in results[how]] for how in ("plain", "capture"))
        )
        warm = (
            [step for each in results["plain"] for step in each["warm"][how]] for how in ("plain", "watch")
        )
        report("warm step", "ms", *warm)
    print(results["plain"][0]["on"])


if __name__ == "__main__":
    main()
