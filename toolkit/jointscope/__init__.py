"""See, check and change what torch.compile does to a training step."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from jointscope.api.compare import compare
from jointscope.api.compile import compile, graphed, ordered_partition
from jointscope.api.diff import Diff, diff
from jointscope.api.magic import load_ipython_extension
from jointscope.api.memory import Memory
from jointscope.api.observe import capture, check, watch
from jointscope.api.records import CudaGraphs, Function, Graph, Kernel, Region
from jointscope.api.run import Run, load
from jointscope.api.streams import Streams
from jointscope.api.sweep import Sweep, sweep
from jointscope.model.plan import PeakError, Plan
from jointscope.model.records import Finding, Node, Saved, Source
from jointscope.model.runfile import RunFileError
from jointscope.view.layout import LayoutError

if TYPE_CHECKING:
    from jointscope import hooks

__all__ = [
    "CudaGraphs",
    "Diff",
    "Finding",
    "Function",
    "Graph",
    "Kernel",
    "LayoutError",
    "Memory",
    "Node",
    "PeakError",
    "Plan",
    "Region",
    "Run",
    "RunFileError",
    "Saved",
    "Source",
    "Streams",
    "Sweep",
    "capture",
    "check",
    "compare",
    "compile",
    "diff",
    "graphed",
    "hooks",
    "load",
    "load_ipython_extension",
    "ordered_partition",
    "sweep",
    "watch",
]

if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    load_ipython_extension(_shell)


def __getattr__(name: str) -> Any:
    if name == "hooks":  # imported lazily: it needs torch, and loading a saved run must work without
        return importlib.import_module("jointscope.hooks")
    raise AttributeError(f"module 'jointscope' has no attribute {name!r}")
