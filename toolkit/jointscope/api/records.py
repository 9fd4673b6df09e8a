"""Subclasses of the frozen records that add pictures, tables and notebook display."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jointscope.analysis import links, step_time
from jointscope.api.memory import Memory
from jointscope.model import cudagraphs, records
from jointscope.model.autograd import Checkpoint
from jointscope.model.records import Node, Stage
from jointscope.model.text import count
from jointscope.view import function_steps, kernel_card, layout
from jointscope.view.colours import Colouring
from jointscope.view.cudagraph_tree import tree_to_dot
from jointscope.view.explorer.graph_data import Folded
from jointscope.view.folded_dot import folded_to_dot
from jointscope.view.graph_dot import graph_to_dot
from jointscope.view.picture import Picture
from jointscope.view.saved_tables import Grouping, checkpoint_table, saved_table
from jointscope.view.stepper import Stepper
from jointscope.view.table import Table

if TYPE_CHECKING:
    from jointscope.view.cudagraph_view import TreeView

_MAX_UNFOLDED = 300  # nodes. More take seconds to lay out, and many screens to read.


@dataclass(frozen=True, repr=False)
class Graph(records.Graph):
    """The FX graph of one compiler stage, or of an `autograd.Function`'s forward or backward."""

    _place: tuple[records.Run, int, Stage] | None = dataclasses.field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"<{self.title}: {count(len(self.nodes), 'node')}>"

    def node(self, name: str) -> Node:
        """The node called `name`."""
        for node in self.nodes:
            if node.name == name:
                return node
        raise KeyError(f"The {self.title} has no node {name!r}. Its names are in graph.nodes.")

    def within(self, module: str) -> "Graph":
        """The subgraph that `module` and its children compute, such as "transformer.h.0"."""
        return links.within_module(self, module)

    def to_dot(self, color: Colouring = "stream", *, fold: bool | None = False) -> str:
        """The picture as DOT text, by default with every op. Needs no Graphviz."""
        seconds = step_time.node_seconds(*self._place) if color == "time" and self._place else None
        if not (len(self.nodes) > _MAX_UNFOLDED if fold is None else fold):
            return graph_to_dot(self, color, seconds)
        title = f"{self.title}, folded: .within(module) draws the ops of a box"
        return folded_to_dot(self._folded(), title, color, seconds)

    def to_svg(
        self, color: Colouring = "stream", *, fold: bool | None = None, timeout: float = layout.TIME_LIMIT
    ) -> str:
        """The picture as SVG text. Raises LayoutError after `timeout` seconds.

        `fold` draws a box for each module, as the explorer does. By default, only a large graph is folded.
        """
        return layout.to_svg(self.to_dot(color, fold=fold), timeout)

    def show(
        self, color: Colouring = "stream", *, fold: bool | None = None, timeout: float = layout.TIME_LIMIT
    ) -> Picture:
        """Shows the picture in a notebook, and returns it. `fold` is as for `to_svg`."""
        dot = self.to_dot(color, fold=fold)
        return Picture.of_dot(dot, f"{self.title}, coloured by {color}", timeout).show()

    def _folded(self) -> Folded:
        """Its region knows the saved bytes. A graph without one gets a region that saves nothing."""
        if self._place is None:
            return Folded(records.Region("", "", records.Source("", 0), "", 0, self), "dynamo")
        run, index, stage = self._place
        this: dict[str, Any] = {stage: self}  # which may be a part of the region's
        return Folded(dataclasses.replace(run.regions[index], **this), stage)


class Kernel(records.Kernel):
    """One launch of a Triton kernel. A notebook shows it as a card."""

    def _repr_html_(self) -> str:
        return kernel_card.card(self)


@dataclass(frozen=True, repr=False)
class Function(records.Function):
    """One call of an `autograd.Function`: its traced graphs, `saved` tensors and Triton `kernels`."""

    forward: Graph | None = None
    backward: Graph | None = None
    _call: tuple[records.Region | None, int] = dataclasses.field(default=(None, 0), compare=False)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """Triton launches, those of forward first."""
        return tuple(with_display(super().kernels))

    def show(self) -> Stepper:
        """Steps through the call in a notebook, from the class to Inductor's code. Returns the stepper."""
        return Stepper(self.name, function_steps.steps(self, *self._call)).show()


@dataclass(frozen=True, repr=False)
class Region(records.Region):
    """One compiled frame: its graphs, Inductor's `code`, and what is `saved` and `recomputed`."""

    dynamo: Graph
    joint: Graph | None = None
    forward: Graph | None = None
    backward: Graph | None = None
    functions: tuple[Function, ...] = ()
    _measured_bytes: int | None = dataclasses.field(default=None, compare=False)

    @property
    def memory(self) -> Memory:
        """The memory timeline of its forward and backward, beside the step's measured peak."""
        return Memory(self, self._measured_bytes)

    def saved_table(self, by: Grouping = "tensor") -> Table:
        """What it saves and recomputes, and why: by "tensor", by "module" or by "line"."""
        return saved_table(self, by)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """Every launch of a user's Triton kernel, in a Function or not."""
        graph = records.fullest_graph(self)
        return tuple(with_display(node.launch) for node in graph.nodes if node.launch)

    def links(self, node: Node) -> dict[Stage, tuple[Node, ...]]:
        """The nodes that correspond to `node` in the Dynamo, joint, forward and backward graphs."""
        return links.same_op(self, node)


class Checkpoints(tuple[Checkpoint, ...]):
    """The `torch.utils.checkpoint` calls in eager code. They print as a table."""

    def __repr__(self) -> str:
        return repr(checkpoint_table(self))

    def _repr_html_(self) -> str:
        return checkpoint_table(self)._repr_html_()


class CudaGraphs(cudagraphs.CudaGraphs):
    """The cudagraph tree: its recordings as `nodes`, and each call of a compiled graph in `events`."""

    def to_dot(self) -> str:
        return tree_to_dot(self)

    def to_svg(self, *, timeout: float = layout.TIME_LIMIT) -> str:
        return layout.to_svg(self.to_dot(), timeout)

    def show(self, step: int | None = None, *, timeout: float = layout.TIME_LIMIT) -> "TreeView":
        """Shows the tree in a notebook, highlighting `step` (by default the last). Returns the view."""
        from jointscope.view.cudagraph_view import (
            TreeView,  # matplotlib takes longer to import than a run to load
        )

        return TreeView(self, step, timeout).show()


_DISPLAY_CLASSES: dict[type, type] = {
    records.Graph: Graph,
    records.Kernel: Kernel,
    records.Function: Function,
    records.Region: Region,
    cudagraphs.CudaGraphs: CudaGraphs,
}


def regions_of(run: records.Run) -> tuple[Region, ...]:
    """Its regions, with what the whole run measured of them."""
    found = []
    for index, region in enumerate(with_display(run.regions)):
        stages = (stage for stage in records.STAGES if getattr(region, stage))
        graphs = {it: dataclasses.replace(getattr(region, it), _place=(run, index, it)) for it in stages}
        found.append(dataclasses.replace(region, _measured_bytes=run.peak_bytes, **graphs))
    return tuple(found)


def with_display(value: Any) -> Any:
    """Converts the plain records in `value`, recursively, to their subclasses in this file."""
    if isinstance(value, tuple) and value and type(value[0]) in _DISPLAY_CLASSES:
        return tuple(map(with_display, value))
    if type(value) not in _DISPLAY_CLASSES:
        return value
    fields = {field.name: with_display(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, records.Region):
        calls = enumerate(fields["functions"])
        fields["functions"] = tuple(dataclasses.replace(call, _call=(value, at)) for at, call in calls)
    return _DISPLAY_CLASSES[type(value)](**fields)
