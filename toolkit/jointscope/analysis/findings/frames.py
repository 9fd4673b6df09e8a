"""Findings on Dynamo's frames: graph breaks, recompiles and compile errors."""

import re
from collections.abc import Iterator, Sequence

from jointscope.analysis.findings import advice
from jointscope.analysis.findings.libraries import known_cause
from jointscope.model.frames import Break, Frame, Guard, OtherMethod
from jointscope.model.records import Finding, Function, Severity, Source
from jointscope.model.source import package_of
from jointscope.model.text import byte_size, listed

_GUARDS_LISTED = 4


def frame_findings(frames: Sequence[Frame]) -> tuple[Finding, ...]:
    return (*_failures(frames), *_breaks(frames), *_ddp_splits(frames), *_recompiles(frames))


def uncaptured_functions(frames: Sequence[Frame]) -> tuple[Function, ...]:
    functions = (
        Function(found.function, found.source, False, definition=found.function_definition)
        for frame in frames
        for found in frame.breaks
        if found.function
    )
    return tuple(dict.fromkeys(functions))


def nothing_compiled(
    frames: Sequence[Frame], entry: tuple[str, Source | None] | None, caller: Source | None
) -> Finding:
    """For a run in which no compiled graph was built or called. `entry` is what torch.compile was given."""
    found = next((found for frame in frames for found in frame.breaks if not found.intended_by), None)
    if entry is None:
        message = "Nothing was compiled: no function or module from torch.compile was called."
        fix = (
            "Call what torch.compile returns, not the original, and check that compiling is not turned off. "
            "Of a module, only the call model(x) is compiled: compile any other method itself."
        )
        return Finding("nothing-compiled", "error", message, caller, fix)
    name, source = entry
    if found:
        cause, fix = _explain(found)
        message = f"None of {name} was compiled, and all of it runs eagerly, because {cause}."
        return Finding(
            "nothing-compiled", "error", message, found.source, fix, found.function, inside=found.inside
        )
    wrapper = next((found for frame in frames for found in frame.breaks), None)
    if wrapper and source and re.search(r"torch[/\\]nn[/\\]", source.file):
        message = (
            f"None of {name} was compiled. {wrapper.intended_by} calls it eagerly, and Dynamo then starts "
            "only at a forward that is written outside torch.nn."
        )
        fix = "Compile the module before you wrap it, as in DistributedDataParallel(torch.compile(model))."
        return Finding("nothing-compiled", "error", message, wrapper.source, fix)
    message = f"None of {name} was compiled: Dynamo found no tensor work in it, or did not trace it."
    fix = "Give it tensors, remove any torch.compiler.disable, and check that TORCHDYNAMO_DISABLE is not set."
    return Finding("nothing-compiled", "error", message, source or caller, fix)


def bypasses(methods: Sequence[OtherMethod], ran_compiled_code: bool) -> tuple[Finding, ...]:
    return tuple(
        Finding(
            "nothing-compiled",
            "warning" if ran_compiled_code else "error",
            f"{method.name} bypasses the compiled forward, and runs eagerly. torch.compile(model) compiles "
            "only the call model(x), and hands every other method to the original module.",
            method.source,
            "Compile the method itself, as in torch.compile(model.method). If it calls self(...), "
            "model.compile() in place of torch.compile(model) also does.",
        )
        for method in methods
    )


def _breaks(frames: Sequence[Frame]) -> Iterator[Finding]:
    # Dynamo reports one break again for each frame on the stack between the compiled function and its line.
    by_line: dict[tuple[Source | None, object], list[tuple[Frame, Break]]] = {}
    for frame in frames:
        for found in frame.breaks:
            known = known_cause(found.inside)
            reason = found.intended_by or known or (found.inside, advice.explain_break(found)[1])
            by_line.setdefault((found.source, reason), []).append((frame, found))
    for (source, _), occurrences in by_line.items():
        frame, found = occurrences[0]
        if found.intended_by:
            message = (
                f"The graph breaks inside {found.intended_by}, which runs part of itself eagerly by design."
            )
            yield Finding("graph-break", "info", message, source, "None is needed.")
            continue
        cause, fix = _explain(found)
        eager = list(dict.fromkeys(frame.name for frame, _ in occurrences if frame.runs_eagerly))
        if found.function:
            message = f"{found.function} is not captured, because {cause}. "
            message += f"The step splits around {found.function}.apply, and its backward runs eagerly."
        else:
            message = f"The graph of {frame.name} breaks, because {cause}."
        if eager:
            where = "inside a loop" if any(each.in_loop for _, each in occurrences) else "there"
            message += f" Dynamo cannot resume {where}, so all of {' and '.join(eager)} runs eagerly."
        if known := known_cause(found.inside):
            message += f" {known.cause}"
        yield Finding("graph-break", "warning", message, source, fix, found.function, inside=found.inside)


def _ddp_splits(frames: Sequence[Frame]) -> Iterator[Finding]:
    splits = {(frame.name, frame.source): frame.ddp_split for frame in frames if frame.ddp_split}
    for (name, source), split in splits.items():
        message = (
            f"DDP cut the graph of {name} into {split.pieces} pieces at its gradient buckets of "
            f"{byte_size(split.bucket_bytes)}, so that a bucket's all-reduce can run during the rest of "
            "backward. Ops are not fused across a cut."
        )
        fewer = "Raise DDP's bucket_cap_mb for fewer pieces, down to two. " * (split.pieces > 2)
        fix = (
            f"None is needed. {fewer}For one graph, set torch._dynamo.config.optimize_ddp = False; "
            "its gradients are then reduced only after its whole backward."
        )
        yield Finding("graph-break", "info", message, source, fix)


def _explain(found: Break) -> tuple[str, str]:
    cause, fix = advice.explain_break(found)
    subject = "a block under checkpoint()" if found.in_checkpoint else "this line"
    if found.inside:
        package = package_of(found.inside.file)
        subject = f"code of {package}, which this line calls{' under checkpoint()' * found.in_checkpoint},"
        known = known_cause(found.inside)
        fix = known.fix if known else advice.fix_for_library_break(str(package), fix)
    return f"its {found.function_phase} {cause}" if found.function else f"{subject} {cause}", fix


def _recompiles(frames: Sequence[Frame]) -> Iterator[Finding]:
    by_cause: dict[tuple[str, Source, str], list[Frame]] = {}
    for frame in frames:
        if frame.failed_guards or frame.hit_recompile_limit:
            causes = advice.explain_guards(frame.failed_guards)
            main = next((guard.scheduler or fix for guard, _, fix in causes), "")
            by_cause.setdefault((frame.name, frame.source, main), []).append(frame)
    for (name, source, _), repeats in by_cause.items():
        # Of the guards on one value, such as lr == 0.1 and lr == 0.2, the first stands for all.
        by_value: dict[str, tuple[Guard, str, str]] = {}
        for frame in repeats:
            for each in advice.explain_guards(frame.failed_guards):
                by_value.setdefault(re.sub(r"\[\d+\]|( == |\. expected).*", "", each[0].condition), each)
        explained = list(by_value.values())
        guards = [guard for guard, _, _ in explained]
        count = sum(not frame.hit_recompile_limit for frame in repeats)
        sentences = []
        if count:
            times = "once" if count == 1 else f"{count} times"
            which = "this guard" if len(guards) == 1 else "these guards"
            conditions = listed([f"`{guard.condition}`" for guard in guards], _GUARDS_LISTED)
            sentences.append(f"{name} was recompiled {times}, because {which} failed: {conditions}.")
        sentences += dict.fromkeys(cause for _, cause, _ in explained if cause)
        fix = " ".join(dict.fromkeys(fix for _, _, fix in explained if fix != advice.NO_FIX))
        is_needed = bool(explained) and not fix and len(repeats) == 1
        gave_up = count < len(repeats)
        if gave_up:
            sentences.append(
                f"{name} hit the recompile limit: calls that match no compiled variant run eagerly."
            )
        if repeats[0].shares_code:
            sentences.append(
                "All that runs under the same decorator, or wrapper of torch's, shares that limit."
            )
        severity: Severity = "error" if gave_up else "info" if is_needed else "warning"
        first = next(iter(guards), Guard("", "other", source))
        yield Finding(
            "recompile",
            severity,
            " ".join(sentences),
            first.set_at or first.source,
            fix or (advice.NO_FIX if severity == "info" else "Raise torch._dynamo.config.recompile_limit."),
            inside=first.inside,
        )


def _failures(frames: Sequence[Frame]) -> Iterator[Finding]:
    for name, failure in dict.fromkeys((frame.name, frame.failure) for frame in frames):
        if failure:
            message = f"{name} failed in {failure.stage} with {failure.exception}: {failure.message}"
            yield Finding("compile-error", "error", message, failure.source, advice.fix_for_failure(failure))
