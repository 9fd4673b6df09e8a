"""Reports each frame that Dynamo compiles: its graph breaks, its graph and its autograd.Functions."""

import inspect
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._C._dynamo import eval_frame as c_eval_frame
from torch._dynamo import eval_frame
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext, TracingContext

from jointscope.internals import errors
from jointscope.internals.failed_guards import failed_guards
from jointscope.internals.listener import (
    DynamoGraph,
    FrameStart,
    FunctionCall,
    GraphInput,
    Listener,
    call_or_report,
)
from jointscope.internals.patches import calls, table
from jointscope.model.frames import DdpSplit


def current_compile_id() -> str:
    return str(CompileContext.current_compile_id())


def current_frame() -> FrameStart:
    translator = InstructionTranslator.current_tx()
    return _frame(current_compile_id(), translator.f_code, translator.f_globals, translator.f_locals)


def ends_at_graph_break(module: fx.GraphModule) -> bool:
    reason: Any = module.compile_subgraph_reason
    return bool(reason.graph_break)


def is_split_by_ddp() -> bool:
    """Whether the backend is called once for each of several gradient buckets of the frame being compiled."""
    splitter = _ddp_optimizer(InstructionTranslator.current_tx().output)
    return splitter is not None and len(splitter.buckets) > 1


def is_last_compile(code: CodeType) -> bool:
    """Whether Dynamo would run `code` eagerly rather than compile it once more after this."""
    return len(eval_frame._debug_get_cache_entry_list(code)) + 1 >= torch._dynamo.config.recompile_limit


def drop_compiled_code(code: CodeType) -> None:
    """Its next call compiles it again. Unlike a failing guard, this adds nothing to the recompile count."""
    c_eval_frame.reset_code(code)


def is_compiling() -> bool:
    return CompileContext.try_get() is not None


def _frame(
    compile_id: str, code: CodeType, global_names: dict[str, Any], local_names: dict[str, Any]
) -> FrameStart:
    variables = {name: global_names[name] for name in code.co_names if name in global_names} | local_names
    return FrameStart(compile_id, code, calls.code_before_break(code), variables, calls.calling_modules())


def graph_inputs(module: fx.GraphModule, examples: list[Any]) -> dict[str, GraphInput]:
    return {
        node.name: GraphInput(node.meta["grapharg"].source.name, value)
        for node, value in zip(module.graph.find_nodes(op="placeholder"), examples, strict=False)
        if "grapharg" in node.meta and node.meta["grapharg"].source
    }


def observe(stack: ExitStack, listener: Listener) -> None:
    # Dynamo starts over with a new OutputGraph after a break, and discards the old one's calls.
    function_calls: dict[str, list[tuple[OutputGraph, FunctionCall]]] = {}

    def compile_frame(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        compile_id = str(given["compile_id"])
        listener.on_frame_start(_frame(compile_id, given["code"], given["globals"], given["locals"]))
        rewritten = None
        try:
            result = original(*args, **kwargs)
            rewritten = result.guarded_code and result.guarded_code.code
            return result
        except Exception as error:
            listener.on_frame_error(compile_id, error, given["one_graph"])
            raise
        finally:
            function_calls.pop(compile_id, None)
            listener.on_frame_end(compile_id, rewritten)

    def explain_recompile(
        original: Callable[..., Any], entries: Any, frame: Any, *args: Any, **kwargs: Any
    ) -> Any:
        reasons = original(entries, frame, *args, **kwargs)
        if reasons:
            listener.on_recompile(frame.f_code, failed_guards(entries, reasons, frame.f_locals))
        return reasons

    def log_break(original: Callable[..., Any], tx: Any, code_options: Any, reason: str, exc: Any) -> Any:
        listener.on_graph_break(exc)
        return original(tx, code_options, reason, exc)

    def apply_function(original: Callable[..., Any], variable: Any, tx: Any, *args: Any) -> Any:
        result, call = trace_call(lambda: original(variable, tx, *args), variable.fn_cls, tx.output)
        function_calls.setdefault(current_compile_id(), []).append((tx.output, call))
        return result

    def call_backend(
        original: Callable[..., Any], output: OutputGraph, module: fx.GraphModule, examples: list[Any]
    ) -> Any:
        functions = [call for owner, call in function_calls.get(current_compile_id(), ()) if owner is output]
        for call in functions:
            call.inlined[:] = [node for node in call.inlined if not node._erased]
        graph = DynamoGraph(module, backend_name(output), graph_inputs(module, examples), functions)
        listener.on_dynamo_graph(graph)
        compiled = original(output, module, examples)
        if (splitter := _ddp_optimizer(output)) and len(splitter.buckets) > 1:
            listener.on_ddp_split(DdpSplit(len(splitter.buckets), splitter.bucket_bytes_cap))
        if graph.on_results and ends_at_graph_break(module):
            return _reporting_results(compiled, graph.on_results)
        return compiled

    table.FRAMES.observe(stack, "_compile", compile_frame)
    table.RECOMPILES.observe(stack, "get_and_maybe_log_recompilation_reasons", explain_recompile)
    table.GRAPH_BREAKS.observe(stack, "log_graph_break", log_break)
    table.FUNCTIONS.observe(stack, "call_apply", apply_function)
    table.FRAMES.observe(stack, "call_user_compiler", call_backend)


def _reporting_results(compiled: Callable[..., Any], callbacks: list[Callable[[Any], None]]) -> Any:
    numbers = itertools.count()

    def call(*args: Any) -> Any:
        results, number = compiled(*args), next(numbers)
        for callback in callbacks if number < 2 else ():
            call_or_report(callback, None if number else results)
        return results

    return call


def _ddp_optimizer(output: OutputGraph) -> DDPOptimizer | None:
    """Under DDP, Dynamo wraps the user's backend in this, which calls it once for each gradient bucket."""
    backend: Any = output.compiler_fn
    owner = getattr(eval_frame.innermost_backend(backend), "__self__", None)
    return owner if isinstance(owner, DDPOptimizer) else None


def backend_name(output: OutputGraph) -> str:
    splitter = _ddp_optimizer(output)
    backend = splitter.backend_compile_fn if splitter else output.compiler_fn
    return str(getattr(backend, "__name__", None) or getattr(backend, "_compiler_name", "custom"))


def trace_call(trace: Callable[[], Any], function: type, output: Any) -> tuple[Any, FunctionCall]:
    """Runs `trace`, in which Dynamo traces one call of an autograd.Function, and describes that call."""
    graph = output.current_tracer.graph
    last = next(iter(reversed(graph.nodes)), None)
    on_ctx: dict[str, fx.Node | str] = {}

    def trace_backward(
        original: Callable[..., Any], variable: Any, tx: Any, ctx: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # Read ctx now, because Dynamo later points these variables at nodes outside the body.
        attributes = tx.output.side_effects.store_attr_mutations.get(ctx, {})
        on_ctx.clear()
        on_ctx.update((name, _node_or_text(value)) for name, value in attributes.items())
        on_ctx.pop("needs_input_grad", None)  # Dynamo's own
        return original(variable, tx, ctx, *args, **kwargs)

    try:
        with ExitStack() as patches:
            table.FUNCTIONS.observe(patches, "trace_backward_graph", trace_backward)
            result = trace()
    except Exception as error:
        errors.blame_function(error, function)
        raise
    added = itertools.takewhile(lambda node: node is not last, reversed(graph.nodes))
    nodes = [node for node in added if node.op != "placeholder"][::-1]
    stack = TracingContext.extract_stack()
    apply = next(
        (node for node in nodes if node.target is torch.ops.higher_order.autograd_function_apply), None
    )
    if apply is None:
        return result, FunctionCall(function, stack, None, (), nodes, {})
    bodies = tuple(output.nn_modules[str(body.target)] for body in apply.all_input_nodes[:2])
    return result, FunctionCall(function, stack, apply, bodies, [], on_ctx)


def _node_or_text(variable: Any) -> fx.Node | str:
    """The node of a traced value, or else the value as text."""
    if not variable.is_realized():  # realising it would add a guard
        value = variable.peek_value()
        return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
    if isinstance(proxy := getattr(variable.unwrap(), "proxy", None), fx.Proxy):
        return proxy.node
    return (
        repr(variable.as_python_constant()) if variable.is_python_constant() else variable.python_type_name()
    )
