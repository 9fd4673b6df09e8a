"""Runs of any size, made up without torch."""

import random
from dataclasses import replace

import jointscope as js
from jointscope.model.records import Graph, Node, Output, Region, Run, Source

LAYER = {"norm": 8, "attention": 24, "mlp": 16}


def deep_graph(size, with_modules=True, alike=True, seed=0):
    """A joint graph of residual layers, in which backward reads every third value of forward."""
    chance, made = (
        random.Random(seed),
        [Node("x", "placeholder", "input", shape=(8,), dtype="float32", label="x")],
    )
    while 2 * len(made) < size:
        layer, skipped = len(made) // sum(LAYER.values()), made[-1].name
        for part, length in LAYER.items():
            for at in range(length):
                op = f"aten.op{at if alike else chance.randrange(99)}.default"
                made.append(
                    Node(
                        f"{part}_{len(made)}",
                        op,
                        inputs=(made[-1].name, skipped if at == length - 1 else made[-1 - at % 3].name),
                        shape=(8, 64),
                        dtype="float32",
                        nbytes=2048,
                        module=f"layers.{layer}.{part}" if with_modules else None,
                        source=Source("model.py", 10 + at, part, "x = f(x)"),
                        fate="saved" if at % 3 == 0 else None,
                        origin=f"{part}_{len(made)}",
                    )
                )
    back = [Node("tangent", "placeholder", "tangent", "backward", shape=(8,), dtype="float32")]
    for node in made[:0:-1]:
        inputs = (back[-1].name, *[node.name] * bool(node.fate))
        back.append(
            replace(
                node, name=f"d_{node.name}", phase="backward", inputs=inputs, fate=None, partner=node.name
            )
        )
    return Graph("joint graph", (*made, *back), "", (Output(back[-1].name, "gradient of x"),))


def run_of(joint):
    """With the other three stages, as a real run has."""
    early = tuple(node for node in joint.nodes if node.phase == "forward")
    received = [
        replace(node, kind="saved", op="placeholder", phase="backward", inputs=())
        for node in early
        if node.fate
    ]
    late = (*received, *(node for node in joint.nodes if node.phase == "backward"))
    forward, backward = Graph("forward graph", early, ""), Graph("backward graph", late, "")
    saved = tuple(
        js.Saved(
            node.name,
            node.name,
            "activation",
            node.shape,
            node.dtype,
            (),
            node.nbytes,
            node.module,
            node.source,
            "",
        )
        for node in received
    )
    region = Region(
        "0/0", "model", Source("model.py", 1), "aot_eager", 1, forward, joint, forward, backward, saved=saved
    )
    return js.Run(lambda: Run("none", "cpu", (region,)))
