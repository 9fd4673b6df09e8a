"""See, check and change what torch.compile does to a training step."""

import importlib
from typing import TYPE_CHECKING, Any

from jointscope._compare import compare
from jointscope._compile import compile, graphed, ordered_partition
from jointscope._graphs import CudaGraphs, Function, Graph, Kernel, Region
from jointscope._memory import Memory
from jointscope._observe import capture, check, watch
from jointscope._run import Run, load
from jointscope._streams import Streams
from jointscope.model.records import Finding, Node, Saved, Source
from jointscope.model.runfile import RunFileError
from jointscope.view.layout import LayoutError

if TYPE_CHECKING:
    from jointscope import hooks

__all__ = [
    "CudaGraphs",
    "Finding",
    "Function",
    "Graph",
    "Kernel",
    "LayoutError",
    "Memory",
    "Node",
    "Region",
    "Run",
    "RunFileError",
    "Saved",
    "Source",
    "Streams",
    "capture",
    "check",
    "compare",
    "compile",
    "graphed",
    "hooks",
    "load",
    "ordered_partition",
    "watch",
]


def __getattr__(name: str) -> Any:
    if name == "hooks":  # it needs torch, which reading a run must not import
        return importlib.import_module("jointscope.hooks")
    raise AttributeError(f"module 'jointscope' has no attribute {name!r}")
