"""Causes and fixes for Dynamo's graph breaks, guard failures and errors, in the user's terms."""

import re

from jointscope.model.frames import Break, Failure

# A pattern for torch's name and explanation of a break; what the code does; the fix.
_BREAKS = (
    (
        r"data-dependent (branching|jump)|guard on data-dependent",
        "branches on a tensor's value",
        "Drop the branch and always do the work, or choose with torch.where or torch.cond.",
    ),
    (
        r"side.effect|mutating a variable",
        "changes a Python object that was made outside it",
        "Return the value instead, and store it in the caller.",
    ),
    (
        r"tensor\.item\(\)|tolist|data.dependent operator",
        "reads a tensor's value into Python",
        "Keep the value in a tensor and read it after the compiled call, or set "
        "torch._dynamo.config.capture_scalar_outputs = True.",
    ),
    (
        r"dynamic shape operator",
        "makes a tensor whose shape depends on values",
        "Use a mask and keep the shape fixed, or set "
        "torch._dynamo.config.capture_dynamic_output_shape_ops = True.",
    ),
    (
        r"`print`|\bprint\b|logging|logger",
        "prints or logs",
        "Return the value and print it after the compiled call.",
    ),
    (
        r"tensor\.backward|autograd\.(grad|backward)",
        "calls backward",
        "Compile only forward and the loss, and call backward outside: it is compiled along with them.",
    ),
    (
        r"graph_break\(\)",
        "asks for a graph break",
        'Remove the call, or accept it with assert_clean(ignore=["graph-break"]).',
    ),
    (
        r"compiler\.disable",
        "calls a function that is excluded from compiling",
        "Move the call out of the compiled function, or register the callee with torch.library.custom_op.",
    ),
    (
        r"observed exception",
        "raises an exception",
        "If the exception is expected, test for its condition outside the compiled function.",
    ),
)

# A pattern for a guard that failed; the fix.
_GUARDS = (
    (
        r"size mismatch|stride mismatch|\.size\(\)|\.stride\(\)",
        "Mark the dimension with torch._dynamo.mark_dynamic(tensor, dim) before the first call, "
        "compile with dynamic=True, or pad inputs to one shape.",
    ),
    (
        r"GLOBAL_STATE|grad_mode|requires_grad|\.training",
        "Training and evaluation, like autocast on and off, each need a compile. If you meant that, "
        'accept it with assert_clean(ignore=["recompile"]); else use the same mode in every call.',
    ),
    (r"dtype mismatch|dispatch key|device", "Give the tensor the same dtype and device in every call."),
    (r"BACKEND_MATCH", "Call torch.compile once, with one set of options, and reuse what it returns."),
    (r"== -?[\d.]+", "Pass the number as a tensor, so that its value is not baked into the graph."),
)


def explain_break(found: Break) -> tuple[str, str]:
    """What the code does, as the rest of a sentence about it, and the fix."""
    for text in (found.kind, found.explanation):
        for pattern, cause, fix in _BREAKS:
            if re.search(pattern, text, re.IGNORECASE):
                return cause, fix
    detail = f"{found.kind}: {found.explanation.rstrip('.')}" if found.explanation else found.kind
    return (
        f"does something that Dynamo cannot trace ({detail})",
        "Move this line out of the compiled function, write it with torch ops, or wrap it in "
        "torch.library.custom_op.",
    )


def fix_for_guard(guard: str) -> str:
    general = "Keep this the same in every call, or move what depends on it out of the compiled function."
    return next((fix for pattern, fix in _GUARDS if re.search(pattern, guard)), general)


def fix_for_failure(failure: Failure) -> str:
    if failure.exception == "FailOnRecompileLimitHit":
        return "Remove the cause of the recompiles, or raise torch._dynamo.config.recompile_limit."
    if failure.exception in ("Unsupported", "UserError", "UncapturedHigherOrderOpError"):
        return "This code must be captured whole. Remove the graph break, or allow it with fullgraph=False."
    if failure.exception == "ConstraintViolationError":
        return "The code fixes a size that is marked dynamic. Mark it with torch._dynamo.maybe_mark_dynamic."
    if failure.exception == "StreamError":
        return "Do as the message says."
    if re.search("streams|record_stream|user_object_weakref|User object", failure.message):
        return 'This torch cannot compile the stream ops. Use js.compile(fn, streams="annotated").'
    if failure.stage == "Dynamo":
        return (
            "If this line also fails without torch.compile, fix it. If not, give any custom op on it a "
            "fake implementation (register_fake), or exclude it with torch.compiler.disable."
        )
    return (
        'Try backend="aot_eager", then "eager", to find the stage at fault. To go on meanwhile, exclude '
        "this code with torch.compiler.disable."
    )
