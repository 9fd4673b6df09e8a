"""See, check and change what torch.compile does to a training step."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from jointscope._compare import compare
from jointscope._compile import compile, graphed, ordered_partition
from jointscope._diff import Diff, diff
from jointscope._graphs import CudaGraphs, Function, Graph, Kernel, Region
from jointscope._magic import load_ipython_extension
from jointscope._memory import Memory
from jointscope._observe import capture, check, watch
from jointscope._run import Run, load
from jointscope._streams import Streams
from jointscope._sweep import Sweep, sweep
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
    if name == "hooks":  # it needs torch, which reading a run must not import
        return importlib.import_module("jointscope.hooks")
    raise AttributeError(f"module 'jointscope' has no attribute {name!r}")
