"""A profile with round numbers, for tests of what reads one."""

from dataclasses import replace

import jointscope as js
from jointscope.model import records
from jointscope.model.profile import Allocation, Gap, GraphRef, Profile, Span, Sync
from jointscope.model.records import Graph, Node, Region
from jointscope.model.source import Source

MS, MIB = 1e-3, 2**20
LINEAR = Source("model.py", 7, "forward", "x = self.fc(x)")
GELU = Source("model.py", 8, "forward", "return gelu(x) if a < b else x")
ITEM = Source("train.py", 30, "main", "print(loss.item())")


def _region():
    x = Node("x", "placeholder", "input", shape=(4,), dtype="float32")
    traced = (x, Node("fc", "linear", inputs=("x",)), Node("act", "gelu", inputs=("fc",)))
    forward = (
        x,
        Node("mm", "aten.mm.default", inputs=("x",), origin="fc", module="h.0.mlp.fc", source=LINEAR),
        Node("erf", "aten.erf.default", inputs=("mm",), origin="act", module="h.0.mlp", source=GELU),
        Node("mul", "aten.mul.Tensor", inputs=("erf",), origin="act", module="h.0.mlp", source=GELU),
    )
    backward = (Node("mm_1", "aten.mm.default", phase="backward", origin="fc", module="h.0.mlp.fc"),)
    stages = {"dynamo": traced, "joint": forward + backward, "forward": forward, "backward": backward}
    graphs = {stage: Graph(f"{stage} graph", nodes, "") for stage, nodes in stages.items()}
    return Region("0/0", "Block", LINEAR, "inductor", 2, **graphs)


def _spans():
    shared = {"stream": "main", "phase": "forward", "region": "0/0", "graph": GraphRef(0, "forward")}
    gemm = Span("gemm", 0, 0, nodes=("mm",), source=LINEAR, op="aten.mm", dtype="bfloat16", **shared)
    gelu = Span("triton_poi_0", 0, 0, nodes=("erf", "mul"), source=GELU, op="aten.erf", **shared)
    back = replace(gemm, phase="backward", graph=GraphRef(0, "backward"), nodes=("mm_1",))

    def at(span, start, ms, **fields):
        return replace(span, start=start * MS, seconds=ms * MS, **fields)

    return (
        at(gemm, 0, 1, module="h.0.mlp.fc", flops=10**11),
        at(gelu, 1, 1, module="h.0.mlp", nbytes=10**9),
        at(gemm, 2, 3, module="h.1.mlp.fc", flops=3 * 10**11),
        at(gelu, 9, 1, module="h.1.mlp", nbytes=10**9, phase="backward", recomputed=True),
        at(back, 10, 6, module="h.1.mlp.fc", flops=6 * 10**11),
        Span("all_reduce", 14 * MS, 3 * MS, "nccl", "collective", "backward", nbytes=8 * MIB),
        Span("adam", 17 * MS, 2.5 * MS, "main", phase="optimizer"),
    )


PROFILE = Profile(
    seconds=17.5 * MS,
    idle_seconds=2 * MS,
    timed_steps=3,
    spans=_spans(),
    allocations=(
        Allocation(8 * MIB, "parameter", module="h.0.mlp.fc"),
        Allocation(16 * MIB, "optimizer"),
        Allocation(2 * MIB, "saved", 1 * MS, 16 * MS, "h.0.mlp", GELU),
        Allocation(30 * MIB, "saved", 2 * MS, 12 * MS, "h.1.mlp.fc", LINEAR),
        Allocation(4 * MIB, "gradient", 10 * MS, None, "h.1.mlp.fc"),
        Allocation(1 * MIB, "temporary", 17 * MS, 19 * MS),
    ),
    gaps=(Gap(5 * MS, 3 * MS, ITEM, "aten::item"), Gap(8 * MS, 1 * MS)),
    syncs=(Sync(ITEM, "aten::item", 1, 4 * MS),),
    compile_seconds_by_region={"0/0": 12.0},
    device_flops_per_second={"bfloat16": 4e14},
)
ESTIMATE = Profile(
    allocations=(Allocation(8 * MIB, "parameter"), Allocation(MIB, "saved", 1.0, 3.0)), is_estimate=True
)


def run_of(profile=PROFILE, **fields):
    record = records.Run("2.11", "cuda", (_region(),), profile=profile, **fields)
    return js.Run(lambda: record)
