"""Steps on several streams beside one stream, each replayed as a CUDA graph: python tests/bench/streams.py"""

import argparse
import copy
import statistics
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import jointscope as js
from programs.streams import Towers
from workloads import as_cuda_graph, gpt2, interleaved


def towers():
    one = Towers().to("cuda", torch.bfloat16)
    x = torch.randn(128, 512, device="cuda", dtype=torch.bfloat16)

    def by_hand():
        model = copy.deepcopy(one)
        model.streams = [torch.cuda.Stream() for _ in model.towers]
        return model

    variants = {
        "Inductor, one stream": torch.compile(copy.deepcopy(one)),
        "eager, one stream": copy.deepcopy(one),
        "eager, eight streams by hand": by_hand(),
        'eight by hand, streams="annotated"': js.compile(by_hand(), streams="annotated"),
        'streams="auto"': js.compile(copy.deepcopy(one), streams="auto"),
    }
    return variants, lambda model: model(x).sum()


def one_branch():
    one, tokens, loss = gpt2(batch=16)
    variants = {
        "Inductor, one stream": torch.compile(copy.deepcopy(one)),
        'streams="auto"': js.compile(one, streams="auto"),
    }
    return variants, lambda model: loss(model(tokens))


def gradient(model):
    return torch.cat([parameter.grad.float().flatten() for parameter in model.parameters()])


def report(variants, loss):
    graphs = {name: as_cuda_graph(model, loss) for name, model in variants.items()}
    replayed = interleaved({name: graph.replay for name, graph in graphs.items()})
    reference = gradient(variants["Inductor, one stream"])
    errors = {
        name: (gradient(model) - reference).norm() / reference.norm() for name, model in variants.items()
    }
    launched = interleaved(
        {
            name: lambda model=model: (model.zero_grad(), loss(model).backward())
            for name, model in variants.items()
        }
    )
    baseline = statistics.median(replayed["Inductor, one stream"])
    for name, times in replayed.items():
        median = statistics.median(times)
        print(
            f"  {name:36} {median:8.1f} µs ({min(times):.1f} to {max(times):.1f}), "
            f"{baseline / median:.3f} times as fast; "
            f"without a CUDA graph {statistics.median(launched[name]):.0f} µs; "
            f"gradient differs by {errors[name]:.1e}",
            flush=True,
        )


if __name__ == "__main__":
    workloads = {"towers": towers, "gpt2": one_branch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=workloads)
    only = parser.parse_args().only
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for workload in [only] if only else workloads:
        print(workload, flush=True)
        report(*workloads[workload]())
