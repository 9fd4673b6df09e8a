"""Compiles a benchmark's variants at once, each in a process of its own, and then times them in turns."""

import argparse
import itertools
import os
import tempfile
import time
import traceback
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path

import torch

import jointscope as js

ROUNDS = 3


class Worker:
    """One variant. `compile` returns whether it wants turns: one of `check`, and then several of `time`."""

    def __init__(self, name):
        self.name = name

    def say(self, text):
        print(f"{self.name}: {text}", flush=True)


def compare(kind, variants, cache, patience):
    """For each variant that got so far: what `check` gave, and what `time` gave in each round."""
    with ExitStack() as stack:
        pools = {each: stack.enter_context(get_context("spawn").Pool(1)) for each in variants}
        started = {each: pool.apply_async(_start, (kind, each, cache)) for each, pool in pools.items()}
        deadline = time.monotonic() + patience
        for each, result in started.items():
            result.wait(max(0, deadline - time.monotonic()))
            if not result.ready():
                print(f"{each}: stopped, since it is still compiling", flush=True)
            if not (result.ready() and result.get()):
                pools.pop(each).terminate()
        checked = {each: pool.apply(_turn, ("check",)) for each, pool in pools.items()}
        times = {each: [] for each in pools if checked[each] is not None}
        for _, each in itertools.product(range(ROUNDS), times):
            times[each] += filter(None, [pools[each].apply(_turn, ("time",))])
    return {each: (checked[each], found) for each, found in times.items() if found}


def main(description, kind, sets):
    """Compares the variants that the command line names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("variants", nargs="+", help=f"{', '.join(sets)}, or single variants")
    parser.add_argument("--cache", help="a folder for the compilers' caches; by default they start empty")
    parser.add_argument("--patience", type=float, default=900, help="the seconds that compiling may take")
    given = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as empty:
        chosen = [each for name in given.variants for each in sets.get(name, [name])]
        return compare(kind, chosen, given.cache or empty, given.patience)


def _start(kind, variant, cache):
    global worker
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = str(Path(cache, variant))
    worker = kind(variant)
    if not (wants_turns := _turn("compile")):
        vars(worker).clear()
    torch.cuda.empty_cache()
    return wants_turns


def _turn(method):
    """None if it fails, so that the other variants go on."""
    began = time.perf_counter()
    try:
        return getattr(worker, method)()
    except Exception as error:
        text = error if isinstance(error, js.PeakError) else traceback.format_exc()
        worker.say(f"failed after {time.perf_counter() - began:.0f} s. {text}")
