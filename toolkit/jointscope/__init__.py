"""See, check and change what torch.compile does to a training step."""

from jointscope._graphs import CudaGraphs, Function, Graph, Region
from jointscope._observe import capture, watch
from jointscope._run import Run, load
from jointscope.model.records import Finding, Kernel, Node, Saved, Source
from jointscope.model.runfile import RunFileError
from jointscope.view.layout import LayoutError

__all__ = [
    "CudaGraphs",
    "Finding",
    "Function",
    "Graph",
    "Kernel",
    "LayoutError",
    "Node",
    "Region",
    "Run",
    "RunFileError",
    "Saved",
    "Source",
    "capture",
    "load",
    "watch",
]
