"""Reports graphs, and parts of graphs, that Inductor leaves out of CUDA graphs as it compiles them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch._inductor import config, output_code

from jointscope.internals.fx_meta import parse_stack, stack_text
from jointscope.internals.listener import Listener
from jointscope.internals.patches import table


def observe(stack: ExitStack, listener: Listener) -> None:
    left_out: dict[tuple[str, str], None] = {}  # a reason and a stack, for the graph being compiled

    def should_partition(
        original: Callable[..., Any], scheduler: Any, node: Any, *args: Any, **kwargs: Any
    ) -> Any:
        reason = original(scheduler, node, *args, **kwargs)
        if reason and config.triton.cudagraphs and node.node is not None:
            left_out[str(reason), min(filter(None, map(stack_text, node.node.origins)), default="")] = None
        return reason

    # A log handler would not do: torch logs only some of these skips, and some only once.
    def post_compile(
        original: Callable[..., None], graph: Any, inputs: Any, constants: Any, options: Any
    ) -> None:
        was_on = bool(options["cudagraphs"])
        original(graph, inputs, constants, options)
        parts = list(left_out)
        left_out.clear()
        if not config.triton.cudagraphs:
            return
        if options["cudagraphs"]:
            for setting in ("cudagraph_capture_sizes", "cudagraph_dynamic_shape_rerecord_limit"):
                if getattr(config.triton, setting, None) is not None:
                    listener.note(f"Calls that {setting} keeps out of CUDA graphs are not in run.cudagraphs.")
            for reason, stack in parts:
                listener.on_cudagraph_skip(reason, parse_stack(stack), False)
        elif was_on or not options["is_backward"]:  # else backward is skipped only because forward was
            reason, stack = _why_skipped(graph, parts)
            listener.on_cudagraph_skip(reason, parse_stack(stack), True)

    table.CUDAGRAPH_SKIPS.observe(stack, "should_partition", should_partition)
    table.CUDAGRAPH_SKIPS.observe(stack, "post_compile", post_compile)


def _why_skipped(graph: Any, parts: list[tuple[str, str]]) -> tuple[str, str]:
    if "cuda" not in graph.device_types:
        return "no tensor on a GPU", ""
    # Torch 2.16 also decides at run time, and does not store that reason.
    at_run_time = getattr(output_code, "_get_runtime_cudagraph_fail_reason", lambda graph: None)
    if message := graph.disabled_cudagraphs_reason or at_run_time(graph):
        reason = message.removeprefix("skipping cudagraphs due to ").partition("Found from")[0]
        return " ".join(reason.split()).rstrip("."), message
    if failed := getattr(graph.cudagraph_info, "cudagraph_fail_reasons", None):
        return ", ".join(failed), ""
    return parts[0] if parts else ("a setting that rules them out", "")
