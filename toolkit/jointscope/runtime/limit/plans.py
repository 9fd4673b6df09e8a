"""What the limit knows of one compiled graph: its plans, and which calls they suit."""

from dataclasses import dataclass
from types import CodeType

from jointscope.model.source import Source
from jointscope.passes.plan.allotment import Options
from jointscope.passes.plan.floor import Floor
from jointscope.passes.plan.problem import Usage
from jointscope.runtime.limit.measurement import Call
from jointscope.runtime.limit.open_calls import Graph


@dataclass(frozen=True, eq=False)
class Plans:
    """`lowest` runs for any size. `faster` are by their extra over it, and hold for calls up to `largest`."""

    largest: Call
    name: str
    source: Source
    code: CodeType
    compile_id: str
    options: Options
    lowest: Graph
    usage: Usage  # of the lowest plan's code
    floor: Floor  # what sets its peak
    faster: dict[Usage, Graph]
    ends_at_break: bool
    has_parameters: bool
