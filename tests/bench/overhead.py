"""What jointscope costs, beside plain torch.compile in the same run: python tests/bench/overhead.py"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

WARM_ROUNDS, STEPS_A_ROUND = 30, 20


def measure(how):
    """Runs in a process of its own, with empty caches."""
    import torch

    import jointscope as js
    from real_models import gpt2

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
                warm[name].append(seconds(lambda: steps(STEPS_A_ROUND)) / STEPS_A_ROUND)
    return {"cold": cold, "warm": warm, "on": f"{torch.cuda.get_device_name()}, torch {torch.__version__}"}


def in_fresh_process(how):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": f"{cache}/triton"}
        printed = subprocess.check_output([sys.executable, __file__, "--measure", how], env=environment)
    return json.loads(printed.splitlines()[-1])


def report(title, unit, plain, ours):
    base, observed = statistics.median(plain), statistics.median(ours)
    print(
        f"{title}: plain {base:.2f} {unit} ({min(plain):.2f} to {max(plain):.2f}), "
        f"jointscope {observed:.2f} {unit} ({min(ours):.2f} to {max(ours):.2f}), {observed / base - 1:+.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="cold compiles of each kind")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(options.measure)))
    results = {"capture": [], "plain": []}
    for round_ in range(options.rounds):
        for how in sorted(results, reverse=round_ % 2):
            results[how].append(in_fresh_process(how))
    print(results["plain"][0]["on"])
    report("cold compile", "s", *([each["cold"] for each in results[how]] for how in ("plain", "capture")))
    warm = (
        [1e3 * step for each in results["plain"] for step in each["warm"][how]] for how in ("plain", "watch")
    )
    report("warm step", "ms", *warm)


if __name__ == "__main__":
    main()
