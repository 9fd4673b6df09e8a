"""streams="auto" beside Inductor on one stream: python tests/bench/streams.py MODEL_OR_VARIANT...

A variant is "model,batch,inductor" or "model,batch,auto". A step is forward and backward, in bfloat16.
The "inductor" one gives only memory and compile time. Steps are timed in the other's process, which compiles
both, since Python's speed differs between two processes by more than is measured here.
"""

import functools
import math
import operator
import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import jointscope as js
import turns
from jointscope.fx.objects import live_objects
from jointscope.internals.listener import Listener, listeners
from jointscope.runtime.compile.trial import Fastest
from programs.streams import Towers
from workloads import as_cuda_graph, gpt2, interleaved, llama

MIB = 2**20
BATCHES = {
    "towers": [128],
    "googlenet": [1, 16],
    "inception_v3": [16],
    "resnet50": [8],
    "gpt2": [1],
    "clip": [8],
    "llama": [2],
}
SETS = {
    model: [f"{model},{batch},{how}" for batch in batches for how in ("inductor", "auto")]
    for model, batches in BATCHES.items()
}


def build(name, batch):
    """The model, and a function from it, compiled, to its loss."""
    import torchvision
    import transformers

    torch.manual_seed(0)
    if name == "gpt2":
        model, tokens, loss = gpt2(batch, layers=12)
        return model, lambda forward: loss(forward(tokens))
    if name == "llama":
        model, tokens = llama(batch)
        return model, lambda forward: forward(tokens, labels=tokens).loss
    with torch.device("cuda"):
        if name == "towers":
            x = torch.randn(batch, 512).bfloat16()
            return Towers().bfloat16(), lambda forward: forward(x).sum()
        size = 299 if name == "inception_v3" else 224
        images = torch.randn(batch, 3, size, size).to(torch.bfloat16, memory_format=torch.channels_last)
        if name == "clip":
            tokens = torch.randint(49_000, (batch, 77))
            model = transformers.CLIPModel(transformers.CLIPConfig())
            model.to(torch.bfloat16, memory_format=torch.channels_last)
            return model, lambda forward: forward(tokens, images, return_loss=True).loss
        options = {} if name == "resnet50" else {"aux_logits": False, "init_weights": False, "dropout": 0.0}
        model = getattr(torchvision.models, name)(**options).to(
            torch.bfloat16, memory_format=torch.channels_last
        )
        labels = torch.randint(1000, (batch,))
    return model, lambda forward: torch.nn.functional.cross_entropy(forward(images), labels)


class Step(turns.Worker, Listener):
    def compile(self):
        name, batch, how = self.name.split(",")
        model, self.loss = build(name, int(batch))
        self.model = torch.compile(model) if how == "inductor" else js.compile(model, streams="auto")
        began = time.perf_counter()
        self.step(self.model)
        self.say(f"first step {time.perf_counter() - began:.0f} s")
        self.peer = None
        if how == "auto":
            self.peer = torch.compile(model)
            self.step(self.peer)
        return True

    def step(self, compiled):
        compiled.zero_grad()
        self.loss(compiled).backward()

    def on_stream_choice(self, compile_id, choice):
        self.say(choice)

    def check(self):
        """Prints the peak from Python and the CUDA graph's pool. Returns None if nothing is to be timed."""
        listeners.append(self)
        for each in live_objects(Fastest):  # their trials shared the GPU with the other variants
            each._chosen.clear()
        self.step(self.model)
        self.model.zero_grad()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self.step(self.model)
        peak = torch.cuda.max_memory_allocated() - before
        graph = as_cuda_graph(self.model, self.loss)
        pool = sum(
            each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])
        )
        self.say(f"peak {peak / MIB:,.0f} MiB, pool {pool / MIB:,.0f} MiB")
        if self.peer is None:
            return None
        self.peer.zero_grad()
        self.launches = {
            "replayed": {"Inductor": as_cuda_graph(self.peer, self.loss).replay, "auto": graph.replay},
            "from Python": {
                "Inductor": functools.partial(self.step, self.peer),
                "auto": functools.partial(self.step, self.model),
            },
        }
        return True

    def time(self):
        # Many short rounds, since the host's speed drifts.
        return {
            "replayed": interleaved(self.launches["replayed"], rounds=2),
            "from Python": interleaved(self.launches["from Python"], rounds=200, seconds=0.01),
        }


def report(results):
    for name, (_, found) in results.items():
        for launch in found[0]:
            plain, ours = (
                [time for each in found for time in each[launch][how]] for how in ("Inductor", "auto")
            )
            ratios = sorted(map(operator.truediv, plain, ours))
            low, ratio, high = (
                ratios[len(ratios) // 2 + sign * math.isqrt(len(ratios))] for sign in (-1, 0, 1)
            )
            times = " and ".join(f"{statistics.median(each) / 1e3:.3f}" for each in (plain, ours))
            print(f"{name} {launch}: {times} ms, {ratio:.3f} times as fast (95% in {low:.3f} to {high:.3f})")


if __name__ == "__main__":
    report(turns.main(__doc__, Step, SETS))
