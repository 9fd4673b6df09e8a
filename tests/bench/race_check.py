"""How long the check for races takes on a large graph. Needs no GPU: python tests/bench/race_check.py"""

import random
import time

import torch
from torch import fx

from jointscope.analysis.findings.streams import with_stream_findings
from jointscope.fx.commands import CommandBuilder
from jointscope.internals.streams import Stream, record_event, set_stream, wait_event
from jointscope.model.records import Graph, Node, Region, Run, Schedule, Source

NODES, STREAMS = 20_000, 8


def random_graph():
    """Each op reads two recent values. One node in ten records an event or waits for one."""
    choose, graph = random.Random(0), fx.Graph()
    streams = [Stream(f"stream {number}") for number in range(STREAMS)]
    values = [graph.placeholder("x")]
    for _ in range(NODES):
        if choose.random() < 0.1:
            node = graph.call_function(choose.choice([record_event, wait_event]), (choose.randrange(16),))
        else:
            node = graph.call_function(torch.ops.aten.add.Tensor, tuple(choose.choices(values[-50:], k=2)))
            values.append(node)
        set_stream(node, choose.choice(streams))
    for node in values:
        node.meta["val"] = torch.empty(64, 64, device="meta")
    graph.output(values[-1])
    return fx.GraphModule({}, graph)


if __name__ == "__main__":
    module = random_graph()
    nodes = (
        Node(node.name, "op", inputs=tuple(map(str, node.all_input_nodes))) for node in module.graph.nodes
    )
    graph = Graph("graph", tuple(nodes), "")
    start = time.perf_counter()
    commands = tuple(CommandBuilder(with_host=True).as_compiled(module, "forward"))
    read = time.perf_counter()
    schedule = Schedule(compiled=commands, honoured=True)
    region = Region("0/0", "fn", Source("fn.py", 1), "inductor", 1, graph, graph, graph, schedule=schedule)
    checked = with_stream_findings(Run("", "cuda", (region,)), is_whole=True).regions[0]
    end = time.perf_counter()
    races = sum(len(node.races_with) for node in checked.forward.nodes)
    print(
        f"reading {NODES:,} nodes: {read - start:.2f} s; finding {races:,} missing waits: {end - read:.2f} s"
    )
