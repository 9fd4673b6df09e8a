"""Makes the `Saved` records of the frame that is being compiled, whether or not anything is recording."""

from typing import Any

from torch import fx

from jointscope.fx.sources import definition
from jointscope.internals.listener import DynamoGraph
from jointscope.internals.patches import dynamo
from jointscope.model.records import Saved
from jointscope.record.graphs import Copier
from jointscope.record.lowering import Lowering
from jointscope.record.names import Names


class Describer:
    def __init__(self, module: fx.GraphModule, inputs: list[Any]) -> None:
        frame, known = dynamo.current_frame(), Names()
        known.learn_frame(frame)
        traced = DynamoGraph(module, "", dynamo.graph_inputs(module, inputs), [])
        self._copier = Copier(traced, known, id(frame.module), definition(frame.code))
        self._lowering = Lowering([each.expression for each in traced.inputs.values()])

    def learn_joint(self, joint: fx.GraphModule) -> None:
        self._lowering.joint = self._copier.aot("joint graph", joint, self._lowering.expressions, None)

    def saved(
        self, forward: fx.GraphModule, backward: fx.GraphModule, output_count: int
    ) -> tuple[Saved, ...]:
        returned: Any = forward.graph.output_node().args[0]
        self._lowering.partition(self._copier, forward, backward, len(returned) - output_count)
        return self._lowering.saved
