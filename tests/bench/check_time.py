"""Times js.check on the Llama at batch 1, beside a cold torch.compile of the same step.

Each runs in a process of its own, at the same time, with empty caches. With --fault, a third process
checks the step with a wrong backward planted in it, and prints the finding.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor


def negate_a_gradient(graph):
    import torch

    if any("tangents" in node.name for node in graph.nodes):
        products = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
        products = [each for each in products if "down_proj" in each.meta.get("stack_trace", "")]
        node = products[len(products) // 2]
        with graph.inserting_after(node):
            negated = graph.call_function(torch.ops.aten.neg.default, (node,))
        negated.meta.update(node.meta)
        node.replace_all_uses_with(negated, lambda user: user is not negated)
        print("planted at", *node.meta["stack_trace"].strip().splitlines()[-2:], flush=True)


def seconds(what, caches):
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/{what}", TRITON_CACHE_DIR=f"{caches}/{what}/triton")
    import torch

    import jointscope as js
    import workloads

    model, tokens = workloads.llama(1)
    if what == "fault":
        torch._inductor.config.post_grad_custom_post_pass = negate_a_gradient
    torch.cuda.synchronize()
    start = time.perf_counter()
    if what == "compile":
        torch.compile(model)(input_ids=tokens, labels=tokens).loss.backward()
    else:
        run = js.check(model, (), {"input_ids": tokens, "labels": tokens})
        print(*run.findings, *run.unchecked, sep="\n")
    torch.cuda.synchronize()
    taken = time.perf_counter() - start
    print(f"{what}: {taken:.0f} s, peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB", flush=True)
    return taken


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", action="store_true")
    kinds = ["compile", "check", *["fault"] * parser.parse_args().fault]
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as caches, ProcessPoolExecutor(len(kinds), context) as pool:
        cold, *others = pool.map(seconds, kinds, [caches] * len(kinds))
    for kind, taken in zip(kinds[1:], others, strict=True):
        print(f"{kind} takes {taken / cold:.1f} times a cold compile")
