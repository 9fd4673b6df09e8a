"""Reports AOTAutograd's graphs, under any backend that uses it."""

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import fx
from torch._inductor import compile_fx

from jointscope.internals.listener import Listener
from jointscope.internals.patches import table


def observe(stack: ExitStack, listener: Listener) -> None:
    being_partitioned: dict[fx.GraphModule, list[str | None]] = {}

    def partition(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        config = call.arguments["aot_config"]
        partitioner = call.arguments.get("partition_fn") or config.partition_fn
        expressions = _input_expressions(config)
        is_inductor = getattr(partitioner, "func", partitioner) is compile_fx.partition_fn

        def report_joint(joint: fx.GraphModule, *inputs: Any, **options: Any) -> Any:
            being_partitioned[joint] = expressions
            try:
                if is_inductor:
                    listener.on_joint_passes(joint)
                else:
                    listener.on_joint_graph(joint, expressions)
                return partitioner(joint, *inputs, **options)
            finally:
                del being_partitioned[joint]

        if "partition_fn" in call.arguments:  # torch 2.11 has it in the config
            call.arguments["partition_fn"] = report_joint
        else:
            call.arguments["aot_config"] = dataclasses.replace(config, partition_fn=report_joint)
        result = original(*call.args, **call.kwargs)
        listener.on_partition(config.aot_id, *result[:3])
        return result

    # Inductor rewrites the joint graph first, and only the rewritten one shares its names with
    # forward and backward.
    def run_joint_passes(original: Callable[..., Any], joint: Any, *args: Any, **kwargs: Any) -> Any:
        result = None
        try:
            result = original(joint, *args, **kwargs)
        finally:
            if joint in being_partitioned:
                listener.on_joint_graph(result or joint, being_partitioned[joint])
        return result

    def compile_inference(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        expressions = _input_expressions(given["aot_config"])
        listener.on_inference_graph(given["fw_module"], expressions)
        return original(*args, **kwargs)

    table.AOT_GRAPHS.observe(stack, "_aot_stage2a_partition", partition)
    table.AOT_GRAPHS.observe(stack, "_aot_stage2b_inference_compile", compile_inference)
    table.AOT_GRAPHS.observe(stack, "_recursive_joint_graph_passes", run_joint_passes)
    # A cache hit builds no graphs. Forcing a miss changes no setting, so the usual entry is written.
    table.CACHE_MISSES.wrap(stack, "_lookup", lambda *args, **kwargs: None)


def _input_expressions(config: Any) -> list[str | None]:
    return [source.name if source else None for source in config.aot_autograd_arg_pos_to_source or ()]
