"""The Llama workload's peak as estimated on meta tensors, and on a GPU as measured. Each row is a process.

python tests/bench/estimate.py                # every row
python tests/bench/estimate.py inductor 2     # one row
"""

import functools
import subprocess
import sys
import time

import torch
from torch.utils.checkpoint import checkpoint

import jointscope as js
from workloads import llama

GIB = 2**30
ROWS = [
    *[(how, batch) for how in ("inductor", "loss-only", "checkpoints") for batch in (2, 8)],
    *[(how, 2) for how in ("eager", "budget-0.5", "loss-only-checkpoints", "autocast")],
]


def training_step(how, batch, device):
    model, tokens = llama(batch, device)
    if how == "autocast":
        model.float()
    for block in model.model.layers if "checkpoints" in how else ():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    # transformers changes a Python object in each block, which Dynamo refuses under a checkpoint.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    if how == "budget-0.5":
        torch._functorch.config.activation_memory_budget = 0.5
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    # In eager, transformers reads position_ids to find that it needs no mask, which it cannot on meta.
    if how == "eager":
        sys.modules[type(model).__module__].create_causal_mask = lambda **_: None

    def forward(tokens):
        with torch.autocast("cuda", torch.bfloat16, enabled=how == "autocast"):
            output = model(input_ids=tokens, labels=tokens)
        return {"loss": output.loss} if "loss-only" in how else output

    compiled = forward if how == "eager" else torch.compile(forward)

    @torch.compiler.disable  # so that capture compiles no more than the loop does
    def step(tokens):
        compiled(tokens)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, tokens


def row(how, batch):
    step, tokens = training_step(how, batch, "meta")
    start = time.perf_counter()
    profile = js.capture(lambda tokens: step(tokens), (tokens,), profile=True).profile
    resting = sum(each.nbytes for each in profile.allocations if not each.start)
    text = f"{how:22} batch {batch}: "
    text += f"estimated {resting / GIB:.2f} + {(profile.peak_bytes - resting) / GIB:.2f} GiB"
    text += f" in {time.perf_counter() - start:.0f} s"
    if torch.cuda.is_available():
        step, tokens = training_step(how, batch, "cuda")
        for _ in range(2):
            step(tokens)
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        step(tokens)
        peak = torch.cuda.max_memory_allocated()
        text += f", measured {resting / GIB:.2f} + {(peak - resting) / GIB:.2f} GiB"
        text += f", off by {profile.peak_bytes / peak - 1:+.1%}"
    print(text, flush=True)
    return profile


if __name__ == "__main__":
    if sys.argv[1:]:
        row(sys.argv[1], int(sys.argv[2]))
    else:
        for how, batch in ROWS:
            subprocess.run([sys.executable, __file__, how, str(batch)], check=False)
