"""peak= and memory= on real models, beside their peers: python tests/bench/limits.py SET_OR_VARIANT...

The variants compile at once, each in a process of its own, and then take turns on the GPU.
"""

import argparse
import itertools
import math
import os
import statistics
import tempfile
import time
import traceback
from contextlib import ExitStack, suppress
from multiprocessing import get_context
from pathlib import Path

import torch

import jointscope as js
from jointscope.internals.listener import Listener, listeners
from limited_steps import GIB, Variant, batch_for, loss_of, model_of, train_in_trainer
from workloads import microseconds

ROUNDS = 3
PEERS = ("eager", "inductor")
SETS = {
    "peak": [
        *(f"llama,2,logits,{how}" for how in ("inductor+checkpoints", "peak=5.25GiB")),
        *(f"llama,2,loss,{how}" for how in (*PEERS, "inductor+checkpoints+chunks", "peak=3.79GiB")),
        "llama,2,loss,peak=1GiB",
        *(f"unmasked,8,loss,{how}" for how in ("inductor", "liger", "liger+checkpoints")),
        *(f"unmasked,8,loss,peak={limit}GiB" for limit in (19.37, 4.6, 3.69)),
    ],
    "models": [
        f"{model},loss,{how}"
        for model, limit in (("qwen2,4", 2), ("gemma2,2", 5), ("vit,128", 2))
        for how in (*PEERS, f"peak={limit}GiB")
    ],
    "memory": [
        *(f"unmasked,8,{each},memory={limit}GiB" for each in ("loss", "break") for limit in (13, 16, 20)),
        *(f"unmasked,8,trainer,memory={limit}GiB" for limit in (12, 15, 18)),
    ],
    "blocks": [
        *(f"unmasked,8,blocks,{how}" for how in ("inductor", "inductor+checkpoints")),
        *(f"unmasked,8,blocks,memory={limit}GiB" for limit in (12.62, 16, 19.84, 60)),
        "llama8b,2,fsdp,memory=22GiB",
    ],
    "24GiB": [
        *(
            f"unmasked,most,loss,{how}{more},24"
            for how in ("inductor", "liger")
            for more in ("", "+checkpoints")
        ),
        *(f"unmasked,{batch},loss,memory=100%,24" for batch in (24, 56)),
    ],
}


class Worker(Listener):
    """The training loop of one process."""

    def __init__(self, variant):
        self.name, self.variant = variant, Variant(*variant.split(","))
        self.losses, self.peaks, self.planning = [], [], 0.0
        listeners.append(self)

    def say(self, text):
        print(f"{self.name}: {text}", flush=True)

    def on_plan(self, plan):
        self.planning += plan.planning_seconds if plan else 0.0

    def compile(self):
        """Runs the steps that compile. Returns whether there are more to take."""
        self.model = model_of(self.variant)
        if self.variant.compiled == "trainer":
            loss = train_in_trainer(self.variant, self.model, 20, self.end_step)
            self.say(f"{self.memory()}, mean loss {loss:.4f}")
            return False
        self.loss = loss_of(self.variant, self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.resize(2 if self.variant.batch == "most" else int(self.variant.batch))
        seconds = []
        for _ in range(4 if "memory=" in self.variant.how else 1):
            seconds.append(f"{microseconds(self.recorded_step, 1) / 1e6:.0f}")
        self.say(f"first steps {', '.join(seconds)} s, planning {self.planning:.1f} s, {self.memory()}")
        self.make_room()
        return True

    def resize(self, rows):
        self.batch = batch_for(self.model, rows)
        for each in self.batch if self.variant.batch == "most" else ():
            torch._dynamo.maybe_mark_dynamic(each, 0)

    def step(self):
        (loss := self.loss(*self.batch)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def recorded_step(self):
        self.losses.append(self.step().item())
        self.end_step()

    def end_step(self):
        self.peaks.append(torch.cuda.max_memory_allocated() / GIB)
        torch.cuda.reset_peak_memory_stats()
        if len(self.peaks) < 5:  # others compile on the same GPU
            torch.cuda.empty_cache()

    def make_room(self):
        """For the others' turns."""
        self.optimizer.state.clear()
        self.optimizer.zero_grad()
        torch.cuda.empty_cache()

    def memory(self):
        above = self.peaks[-1] - torch.cuda.memory_allocated() / GIB
        first = ", ".join(f"{each:.2f}" for each in self.peaks[:4])
        return f"at most {max(self.peaks):.2f} GiB (first {first}), last {above:.2f} above what stays"

    def train(self):
        """Returns the losses."""
        if self.variant.batch == "most":
            self.find_largest_batch()
        is_short = self.variant.held_to or (self.variant.model == "unmasked" and "memory=" not in self.name)
        for _ in range(3 if is_short else (20 if "memory=" in self.name else 50) - len(self.losses)):
            tokens = 1e6 * self.batch[1].numel() / microseconds(self.recorded_step, 1)
        self.say(f"batch {len(self.batch[0])}, {self.memory()}, {tokens:,.0f} labels a second")
        self.make_room()
        return self.losses

    def find_largest_batch(self):
        fits, fails = 2, 64
        while fails - fits > 1:
            self.resize(rows := (fits + fails) // 2)
            with suppress(torch.OutOfMemoryError):
                self.step()
                fits = rows
            fails = fails if fits == rows else rows
            self.optimizer.zero_grad()
            torch.cuda.empty_cache()
        self.resize(fits)
        self.end_step()

    def milliseconds(self):
        self.step()
        found = microseconds(self.step, 2) / 1e3
        self.make_room()
        return found


def start(variant, cache):
    global worker
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = str(Path(cache, variant))
    worker = Worker(variant)
    return turn("compile")


def turn(method):
    """None if it fails, so that the other variants go on."""
    began = time.perf_counter()
    try:
        return getattr(worker, method)()
    except Exception as error:
        text = error if isinstance(error, js.PeakError) else traceback.format_exc()
        worker.say(f"failed after {time.perf_counter() - began:.0f} s. {text}")


def compare(variants, cache, patience):
    with ExitStack() as stack:
        pools = {each: stack.enter_context(get_context("spawn").Pool(1)) for each in variants}
        started = {each: pool.apply_async(start, (each, cache)) for each, pool in pools.items()}
        deadline = time.monotonic() + patience
        for each, result in started.items():
            result.wait(max(0, deadline - time.monotonic()))
            if not (result.ready() and result.get()):
                print(f"{each}: not timed{'' if result.ready() else ', since it is still compiling'}")
                pools.pop(each).terminate()
        losses = {each: pool.apply(turn, ("train",)) for each, pool in pools.items()}
        times = {each: [] for each in pools if losses[each] and each.count(",") == 3 and "fsdp" not in each}
        for _, each in itertools.product(range(ROUNDS), times):
            times[each].append(pools[each].apply(turn, ("milliseconds",)) or math.nan)
    for each, found in times.items():
        model, batch, *_ = each.split(",")
        apart = ""
        if len(plain := losses.get(f"{model},{batch},loss,inductor") or ()) == len(losses[each]) == 50:
            distance = max(abs(mine - its) for mine, its in zip(losses[each], plain, strict=True))
            apart = f", loss at most {distance:.4f} from Inductor's"
        print(f"{each}: {statistics.median(found):.1f} ms ({min(found):.1f} to {max(found):.1f}){apart}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="+", help=f"{', '.join(SETS)}, or as in {SETS['peak'][0]}")
    parser.add_argument("--cache", help="a folder for the compilers' caches; by default they start empty")
    parser.add_argument("--patience", type=float, default=900, help="the seconds that compiling may take")
    given = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as empty:
        chosen = [each for name in given.variants for each in SETS.get(name, [name])]
        compare(chosen, given.cache or empty, given.patience)
