"""Causes and fixes for Dynamo's graph breaks, guard failures and errors, in the user's terms."""

import re
from collections.abc import Sequence
from dataclasses import replace

from jointscope.analysis.findings.libraries import known_cause
from jointscope.model.frames import Break, Failure, Guard
from jointscope.model.source import package_of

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
        r"making fake tensor call",
        "calls an op that fails on fake tensors",
        "If that is a custom op, mend its register_fake function, which js.check tests.",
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

NO_FIX = "None is needed."
_MODE = (
    "Training and evaluation, like autocast on and off, each need a compile. If you meant that, "
    'accept it with assert_clean(ignore=["recompile"]); else use the same mode in every call.'
)
# A pattern for what a guard is about and its condition; the cause, if the condition leaves it open; the fix.
_GUARDS = (
    (r"GLOBAL_STATE.*(grad_mode|autocast)|\.training\b", "", _MODE),
    (
        r"^carried .*(requires_grad|type of| is None)",
        "The tensor carries the autograd graph of an earlier step into this one. Backward will go on into "
        "that graph, which was freed, and raise.",
        "Call .detach() on the tensor where you keep it for the next step.",
    ),
    (
        r"^parameter .*requires_grad",
        "A Parameter is frozen in one call and trained in another.",
        "Freeze parameters before the first call, and alike in all blocks of a class. If you meant that, "
        'accept it with assert_clean(ignore=["recompile"]).',
    ),
    (
        r"requires_grad",
        "An input needs a gradient in only some calls, as when the first of several blocks gets raw data or "
        "frozen embeddings.",
        "Call .requires_grad_() on the input that needs none (in transformers, "
        "model.enable_input_require_grads()), or accept one more compile with "
        'assert_clean(ignore=["recompile"]).',
    ),
    (
        r"^parameter .*size mismatch",
        "It is a Parameter, whose shape stays static even with dynamic=True.",
        "Set torch._dynamo.config.force_parameter_static_shapes = False and compile with dynamic=True, or "
        "compile the model that holds these modules as a whole.",
    ),
    (
        r"type of .*expected (Parameter, actual Tensor|Tensor, actual Parameter)",
        "It is a Parameter in one call and a plain tensor in another.",
        "Pass the same kind in every call: parameter.view_as(parameter) is a plain tensor with its gradient.",
    ),
    (
        r"size mismatch|\.size\(\)",
        "",
        "Mark the dimension with torch._dynamo.mark_dynamic(tensor, dim) before the first call, "
        "compile with dynamic=True, or pad inputs to one shape.",
    ),
    (r"stride mismatch|\.stride\(\)", "", "Call .contiguous() on the tensor before the compiled call."),
    (r"dtype mismatch|dispatch key|device", "", "Give the tensor the same dtype and device in every call."),
    (r"BACKEND_MATCH", "", "Call torch.compile once, with one set of options, and reuse what it returns."),
    (
        r"param_groups.*'lr'\] ==",
        "",
        "Give the optimizer lr=torch.tensor(...). Schedulers update that in place; by hand, use "
        'group["lr"].fill_(value).',
    ),
    (
        r"param_groups.*'(betas|momentum)'\].* ==",
        "",
        "Keep the momentum fixed: give OneCycleLR or CyclicLR cycle_momentum=False.",
    ),
    (r"param_groups", "", "Keep this option of the optimizer fixed, or leave its step uncompiled."),
    (r"self\.state\[", "An optimizer makes its state in its first step.", NO_FIX),
    (
        r"_hooks\b",
        "A hook was added or removed.",
        "Add and remove hooks before the first compiled call, or accept one more compile with "
        'assert_clean(ignore=["recompile"]).',
    ),
    (
        r"^other len\(",
        "",
        "Keep its length the same in every call: append to it outside the compiled function, or stack its "
        "items into one tensor.",
    ),
    (
        r"== -?[\d.]+",
        "",
        "Pass the number as a tensor, so that its value is not baked into the graph. If it only indexes a "
        "list or decides a branch, do that outside the compiled function.",
    ),
    (r"", "", "Keep this the same in every call, or move what depends on it out of the compiled function."),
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


def fix_for_library_break(package: str, general: str) -> str:
    """Of the `general` fix, only a setting of torch's is of use for code that the user cannot edit."""
    setting = re.search(r"torch\._dynamo\.config\.\w+ = True", general)
    first = f"Try {setting[0]}. Otherwise call" if setting else "Call"
    return (
        f"{first} this part of {package} outside the compiled function, or compile only the modules below "
        f'it. To accept the break, use assert_clean(ignore=["graph-break:{package}"]).'
    )


def explain_guards(guards: Sequence[Guard]) -> list[tuple[Guard, str, str]]:
    """The guards that matter in one recompile, the main one first, each with its cause and its fix."""
    rows = [
        (
            next(
                at for at, row in enumerate(_GUARDS) if re.search(row[0], f"{each.guarded} {each.condition}")
            ),
            each,
        )
        for each in guards
    ]
    # Another mode needs a compile of its own, whatever else changes with it.
    if modes := [(replace(guard, inside=None), "", _MODE) for at, guard in rows if _GUARDS[at][2] is _MODE]:
        return modes[:1]
    explained = []
    for at, guard in sorted(rows, key=lambda each: each[0]):
        _, cause, fix = _GUARDS[at]
        if known := known_cause(guard.inside, guard.condition):
            cause, fix = known.cause, known.fix
        elif guard.scheduler:
            cause = f"{guard.scheduler} sets a new Python number in every step."
        elif guard.set_at:
            cause += f" The value is probably set at {guard.set_at}."
            guard = replace(guard, inside=None)
        elif guard.inside and guard.guarded == "other":
            cause += f" Code of {package_of(guard.inside.file)} reads it."
        else:  # the caller's tensors are at fault, so ignoring the library must not accept this
            guard = replace(guard, inside=None)
        explained.append((not known, guard, cause.strip(), fix))
    # A library's own state fails many guards at once, and its setting ends them all.
    has_known = not all(each[0] for each in explained)
    kept = (each for each in explained if not (has_known and each[0] and each[1].guarded == "other"))
    return [each[1:] for each in sorted(kept, key=lambda each: each[0])]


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
