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


def time_calls(owner, names):
    """Returns a list that gets the duration of each call."""
    durations = []

    def timed(function):
        def call(*args):
            start = time.perf_counter()
            result = function(*args)
            durations.append(time.perf_counter() - start)
            return result

        return call

    for name in names:
        setattr(owner, name, timed(getattr(owner, name)))
    return durations


def measure(how, cache, device, layers):
    """Runs in a process of its own, with empty caches."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import torch
    import torch._inductor.compile_fx  # both sides need it, but a capture's import would count as our share

    import jointscope as js
    from jointscope.internals.listener import Listener
    from jointscope.record.recorder import Recorder
    from jointscope.record.step import Step
    from programs.real_models import gpt2

    with torch.device(device):
        model, args, kwargs = gpt2(device, layers, **({"batch": 1, "length": 8} if device == "cpu" else {}))
    model.to(torch.bfloat16 if device == "cuda" else torch.float32)
    synchronize = torch.get_device_module(device).synchronize

    def seconds(action):
        synchronize()
        start = time.perf_counter()
        action()
        synchronize()
        return time.perf_counter() - start

    if how == "capture":
        # One compile differs from the next by more than a capture adds, so also count our share directly.
        stepping = time_calls(Step, ["run"])
        recording = time_calls(Recorder, [name for name in vars(Listener) if not name.startswith("_")])
        cold = seconds(lambda: js.capture(model, args, kwargs).assert_clean())
        return {"cold": cold, "own": cold - sum(stepping) + sum(recording)}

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
    name = torch.cuda.get_device_name() if device == "cuda" else device
    return {"cold": cold, "warm": warm, "on": f"{name}, torch {torch.__version__}"}


def report(title, unit, plain, ours):
    base, observed = statistics.median(plain), statistics.median(ours)
    print(
        f"{title}: plain {base:.2f} {unit} ({min(plain):.2f} to {max(plain):.2f}), "
        f"jointscope {observed:.2f} {unit} ({min(ours):.2f} to {max(ours):.2f}), {observed / base - 1:+.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="cold compiles of each kind")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--layers", type=int, default=12)
    options = parser.parse_args()
    # Each measurement forks from a process that has only imported the model's code.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import starts CUDA, which does not fork
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchvision", "transformers.models.gpt2.modeling_gpt2"])
    results = {"capture": [], "plain": []}
    for round_ in range(options.rounds):
        for how in sorted(results, reverse=round_ % 2):
            with (
                tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache,
                ProcessPoolExecutor(1, context) as process,
            ):
                results[how].append(
                    process.submit(measure, how, cache, options.device, options.layers).result()
                )
            last = results[how][-1]
            own = f", of which {last['own']:.2f} s in jointscope" if "own" in last else ""
            print(f"{how}: {last['cold']:.2f} s{own}", flush=True)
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
