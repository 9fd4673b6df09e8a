"""The explorer's speed and size, beside torch's FxGraphDrawer: python tests/bench/explorer.py"""

import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import jointscope as js
from browsing import chromium, visit
from jointscope.view import layout
from jointscope.view.explorer import run_data
from programs.synthetic import deep_graph, run_of

ROUNDS, PEER_SECONDS = 5, 120
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
FIRST_PICTURE = f"""async () => {{
    let root;
    while (!(root = document.querySelector("main").shadowRoot)) await new Promise(setTimeout);
    root.querySelectorAll("[role=tab]")[1].click();
    await {PAINTED};
    return root.querySelectorAll(".fold").length ? performance.now() / 1000 : NaN;
}}"""
# Down through the first box at each level, to the ops.
SLOWEST_OPENING = f"""async () => {{
    const root = document.querySelector("main").shadowRoot, times = [];
    while (root.querySelector("[aria-busy]")) await new Promise(setTimeout);
    const next = () => root.querySelector(".cursor .fold") ?? root.querySelector(".fold");
    for (let fold; times.length < 8 && (fold = next()); ) {{
        const start = performance.now();
        fold.dispatchEvent(new Event("click"));
        await {PAINTED};
        times.push((performance.now() - start) / 1000);
    }}
    return Math.max(...times);
}}"""


def gpt2(layers):
    """The run, and the joint graph that torch's drawer takes."""
    import torch
    from functorch.compile import min_cut_rematerialization_partition

    from programs import real_models

    joints = []

    def partition(joint, inputs, **rest):
        joints.append(torch.fx.GraphModule(joint, joint.graph))
        return min_cut_rematerialization_partition(joint, inputs, **rest)

    model, args, kwargs = real_models.gpt2("cpu", layers, width=64, batch=1, length=16)
    backend = "inductor" if layers <= 12 else "aot_eager"
    return js.capture(js.compile(model, backend=backend, partition=partition), args, kwargs), joints[0]


def peer(joint):
    from torch.fx.passes.graph_drawer import FxGraphDrawer

    start = time.perf_counter()
    source = FxGraphDrawer(joint, "joint").get_dot_graph().to_string()
    written = time.perf_counter() - start
    try:
        layout.to_svg(source, PEER_SECONDS)
    except layout.LayoutError as error:
        outcome = "had not finished" if isinstance(error.__context__, subprocess.TimeoutExpired) else "failed"
    else:
        outcome = "was done"
    print(
        f"  FxGraphDrawer took {written:.1f} s, and dot {outcome} at {time.perf_counter() - start:.1f} s",
        flush=True,
    )


def ours(name, run, browser, page_file):
    rounds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        run_data.packed(run_data.first_part, run._current())  # what the widget waits for
        prepared = time.perf_counter() - start
        run.to_html(page_file)
        written = time.perf_counter() - start - prepared
        with visit(browser, page_file.as_uri()) as page:
            shown, opened = page.evaluate(FIRST_PICTURE), page.evaluate(SLOWEST_OPENING)
            devtools = page.context.new_cdp_session(page)
            devtools.send("HeapProfiler.collectGarbage")
            rounds.append(
                (prepared + shown, written, opened, devtools.send("Runtime.getHeapUsage")["usedSize"])
            )
    tracemalloc.start()
    run.to_html(page_file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    first, written, opened, heap = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{name}, {len(run.regions[0].joint.nodes):,} nodes: first picture in {first:.2f} s "
        f"(to_html takes {written:.2f} s), a box opens in {opened:.2f} s; {peak / 2**20:.0f} MiB in Python, "
        f"{heap / 2**20:.0f} MiB in the browser, file {page_file.stat().st_size / 2**20:.2f} MiB",
        flush=True,
    )


if __name__ == "__main__":
    with chromium() as launched, tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "run.html")
        for size in (2_000, 20_000):
            ours("no modules, no repeats", run_of(deep_graph(size, False, False)), launched, file)
        for depth in map(int, sys.argv[1:] or (2, 12, 117)):
            captured, graph = gpt2(depth)
            ours(f"GPT-2, {depth} layers", captured, launched, file)
            peer(graph)
