"""For torchrun: trains under memory= in several ways, and saves what each rank saw in the given folder."""

import functools
import gc
import sys

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

import jointscope as js
from programs.limited import MIB, account, build, train

SIZES = {"width": 128, "layers": 4}
LIMIT = 29 * MIB


def wrapped(how, compile_fn):
    if how == "ddp, cut at its buckets":
        model, _ = build("whole", lambda each: each, **SIZES)
        return model, compile_fn(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
    model, _ = build("blocks", compile_fn, **SIZES)
    if how == "ddp":
        return model, nn.parallel.DistributedDataParallel(model)
    for each in (*model.layers, model):
        fully_shard(each)
    return model, model


def trained(how, compile_fn, rows):
    gc.collect()
    torch.compiler.reset()
    with account() as found, js.watch() as run:
        model, step = wrapped(how, compile_fn)
        torch.manual_seed(distributed.get_rank())
        optimizer = torch.optim.AdamW(model.parameters())
        try:
            train(model, step, steps=4, rows=rows, optimizer=optimizer, after_step=found.end_step)
        except js.PeakError as error:
            return str(error)
    with js.watch(profile=1) as warm:
        train(model, step, steps=4, rows=rows, optimizer=optimizer)
    step(torch.randn(rows, 8)).backward()
    gradients = [getattr(each.grad, "to_local", each.grad.clone)() for each in model.parameters()]
    plans = [(each.name, each.plan.limit_bytes, each.plan.choices) for each in run.regions if each.plan]
    peak = max(*found.peaks, warm.profile.peak_bytes)
    return {"peak": peak, "plans": repr(plans), "gradients": gradients}


def main(folder, *hows):
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    limited = functools.partial(js.compile, backend="aot_eager", memory=LIMIT)
    results = {}
    for how in hows:
        results[how, "plain"] = trained(how, lambda each: each, 2048)
        results[how, "limited"] = trained(how, limited, 2048)
    results["other shape"] = trained(hows[0], limited, 2048 - 512 * rank)
    results["one refuses"] = trained(hows[0], limited, 2048 + 4096 * rank)
    torch.save(results, f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
