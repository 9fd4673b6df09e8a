"""Builds the `Saved` records that js.compile shows to a `saved=` policy. It needs no active recording."""

from typing import Any

from torch import fx

from jointscope.fx.sources import definition
from jointscope.internals.listener import DynamoGraph
from jointscope.internals.patches import dynamo
from jointscope.model.records import Saved
from jointscope.record.graphs import GraphConverter
from jointscope.record.lowering import Lowering
from jointscope.record.names import QualifiedNames


class Describer:
    def __init__(self, module: fx.GraphModule, inputs: list[Any]) -> None:
        frame = dynamo.current_frame()
        known = QualifiedNames()
        known.add_frame(frame)
        traced = DynamoGraph(module, "", dynamo.graph_inputs(module, inputs), [])
        self._converter = GraphConverter(traced, known, id(frame.module), definition(frame.code))
        self._lowering = Lowering([each.expression for each in traced.inputs.values()])

    def learn_joint(self, joint: fx.GraphModule) -> None:
        self._lowering.joint = self._converter.aot("joint graph", joint, self._lowering.expressions, None)

    def saved(
        self, forward: fx.GraphModule, backward: fx.GraphModule, output_count: int
    ) -> tuple[Saved, ...]:
        returned: Any = forward.graph.output_node().args[0]
        self._lowering.partition(self._converter, forward, backward, len(returned) - output_count)
        return self._lowering.saved
