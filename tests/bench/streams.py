"""streams="auto" beside Inductor on one stream: python tests/bench/streams.py MODEL_OR_VARIANT...

A variant is "model,batch,inductor" or "model,batch,auto". A step is forward and backward, in bfloat16.
"model,batch,paired" is "auto" with Inductor in the same process, since Python's speed differs between two.
"""

import functools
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
        self.peers = {}
        if how == "paired":
            self.peers["Inductor from Python"] = functools.partial(self.step, torch.compile(model))
            self.peers["Inductor from Python"]()
        began = time.perf_counter()
        self.step()
        self.say(f"first step {time.perf_counter() - began:.0f} s")
        return True

    def step(self, compiled=None):
        self.model.zero_grad()
        self.loss(self.model if compiled is None else compiled).backward()

    def on_stream_choice(self, compile_id, choice):
        self.say(choice)

    def check(self):
        """Returns the MiB at the peak from Python, and in the CUDA graph's pool."""
        listeners.append(self)
        for each in live_objects(Fastest):  # their trials shared the GPU with the other variants
            each._chosen.clear()
        self.step()
        self.model.zero_grad()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self.step()
        peak = torch.cuda.max_memory_allocated() - before
        self.graph = as_cuda_graph(self.model, self.loss)
        pool = sum(
            each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])
        )
        return peak / MIB, pool / MIB

    def time(self):
        steps = {"replayed": self.graph.replay, "from Python": self.step, **self.peers}
        found = interleaved(steps, rounds=7 if self.peers else 2)
        return {launch: min(times) / 1e3 for launch, times in found.items()}


def report(results):
    def median(name, launch):
        return statistics.median(each[launch] for each in results[name][1])

    for name, ((peak, pool), times) in results.items():
        plain = name.replace("auto", "inductor")
        parts = (
            f"{launch} {median(name, launch):.3f} ms"
            + (
                f" ({median(plain, launch) / median(name, launch):.2f} times as fast)"
                if plain in results
                else ""
            )
            for launch in times[0]
        )
        print(f"{name}: {', '.join(parts)}; peak {peak:,.0f} MiB, pool {pool:,.0f} MiB")


if __name__ == "__main__":
    report(turns.main(__doc__, Step, SETS))
