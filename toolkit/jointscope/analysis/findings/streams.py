"""Findings on races between CUDA streams, and on stream annotations that the backend ignores."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jointscope.analysis.races import Cause, Race, mark_races, races_across, races_of
from jointscope.model.frames import RegionChain
from jointscope.model.records import CALLER, Command, Finding, Graph, Region, Run, Severity, find_region

_OMISSIONS: dict[Cause, str] = {
    "merged": "it merged equal ops of the two streams into one",
    "write-back": "it moved the write to the end of the graph, past your waits",
    "dropped": "your code has it, but the compiled forward does not",
    "rewritten": "its rewriting made one op depend on the other",
    "freed": "it frees the tensor right after launching its last reader",
    "backward": "it wrote backward, where eager autograd would wait",
    "backward's ends": "its backward neither forks from the caller's stream nor joins it",
}
# One fault of these kinds causes many races, so they share a finding.
_GROUPED_CAUSES: tuple[Cause, ...] = ("dropped", "freed", "backward's ends")
_MAX_LISTED = 4
_MAX_FINDINGS = 20


def with_stream_findings(run: Run, is_whole: bool, region_chains: Sequence[RegionChain]) -> Run:
    """`is_whole` means that there was no graph break, so no unseen wait can run between two regions."""
    regions = []
    findings = [*run.findings]
    unchecked = [*run.unchecked]
    across = {chain: list(races_across(chain)) for chain in region_chains}
    findings += _across_breaks(run, [each for races in across.values() for each in races])
    # Where nothing runs at the breaks, only the ends of the whole chain are left to the calling code.
    at_ends = {
        name: [
            race
            for earlier, later, race in races
            if race.is_with_caller and name == (earlier if race.later.action == "leave" else later)
        ]
        for chain, races in across.items()
        for name, _ in chain.parts
        if chain.is_complete
    }
    for region in run.regions:
        if region.schedule:
            races = races_of(region)
            unsure = [race for race in races if not is_whole and _may_wait_outside(race)]
            unsure = at_ends.get(region.compile_id, unsure)
            groups = _grouped(race for race in races if is_whole or not _may_wait_outside(race))
            query = _query(region)
            findings += (_race_finding(run, region, group, query) for group in groups[:_MAX_FINDINGS])
            findings += _ignored(run, region)
            if left_out := len(groups[_MAX_FINDINGS:]):
                unchecked.append(
                    f"{left_out:,} more races in {region.name} are not listed. Its pictures show all."
                )
            unchecked += _unchecked(region, unsure)
            region = mark_races(region, [race for group in groups for race in group])
        regions.append(region)
    return replace(
        run,
        regions=tuple(regions),
        findings=tuple(dict.fromkeys(findings)),
        unchecked=tuple(dict.fromkeys(unchecked)),
    )


def _across_breaks(run: Run, races: list[tuple[str, str, Race]]) -> Iterator[Finding]:
    crossing = [each for each in races if each[0] != each[1] and not each[2].is_with_caller]
    for earlier, later, race in crossing:
        first, second = find_region(run, earlier), find_region(run, later)
        if first and second:  # the tensor has the later one's name, and that may have no streams of its own
            region = replace(second, schedule=second.schedule or first.schedule)
            yield _race_finding(run, region, [race], _query(first) or _query(second))


def _query(region: Region) -> str | None:
    """Its first call of a stream's or an event's `query`, in words."""
    return next((f"query() at {node.source}" for node in region.dynamo.nodes if node.op == "query"), None)


def _use_js_compile(query: str | None) -> str:
    use = f"Move the {query} out of the compiled function, and use" if query else "Use"
    return f'{use} js.compile(fn, streams="annotated")'


def _may_wait_outside(race: Race) -> bool:
    return race.cause == "user" and race.is_with_caller


def _grouped(races: Iterable[Race]) -> list[list[Race]]:
    groups: dict[object, list[Race]] = {}
    for race in races:
        places = race.earlier.source, race.later.source, race.earlier.stream, race.later.stream
        groups.setdefault((race.cause, race.cause in _GROUPED_CAUSES or places), []).append(race)
    return sorted(groups.values(), key=lambda group: group[0].cause in _GROUPED_CAUSES)


def _race_finding(run: Run, region: Region, group: list[Race], query: str | None) -> Finding:
    # A race between two ops is more informative than one with the caller's stream.
    race, *others = sorted(group, key=lambda race: race.is_with_caller)
    severity, consequence = _consequence(run, region, race, query)
    omission = _OMISSIONS.get(race.cause)
    blame = f"The compiler left the wait out: {omission}" if omission else "Your code leaves the wait out"
    message = f"{_describe_race(region, race)}. {blame}. {consequence}"
    if others and race.cause in _GROUPED_CAUSES:
        waits = _waits(others)
        more = f"; and {len(waits) - _MAX_LISTED:,} more" if waits[_MAX_LISTED:] else ""
        message += f" Also missing are waits of {'; of '.join(waits[:_MAX_LISTED])}{more}."
    source = race.later.source or race.earlier.source or region.source
    node = race.later.node or race.earlier.node
    return Finding("stream-race", severity, message, source, _fix(race, query), node=node)


def _describe_race(region: Region, race: Race) -> str:
    tensor = _tensor(region, race)
    earlier = _op(race.earlier)
    later = _op(race.later)
    if race.hazard == "reuse":
        return f"{tensor} is freed while {earlier} may still be using it, and {later} can get its memory"
    second, _, first = race.hazard.split()
    return f"{later} {second}s {tensor} while {earlier} may still be {first.removesuffix('e')}ing it"


def _op(command: Command) -> str:
    if command.action in ("enter", "leave"):
        moment = "the call" if command.phase == "forward" else "backward"
        return f"{CALLER} ({'before' if command.action == 'enter' else 'after'} {moment})"
    place = f"{'backward of ' * (command.phase == 'backward')}{command.source or command.node}"
    return f"{command.op} on {_stream(command)} ({place})"


def _stream(command: Command) -> str:
    return command.stream or CALLER


def _waits(races: list[Race]) -> list[str]:
    return list(dict.fromkeys(f"{_stream(race.later)} for {_stream(race.earlier)}" for race in races))


def _tensor(region: Region, race: Race) -> str:
    """The user's name for the tensor, if it has one."""
    stages = ["dynamo"] if race.cause == "user" else [race.later.phase, "forward"]
    graphs: list[Graph] = [getattr(region, stage) for stage in stages]
    node = next((node for graph in graphs for node in graph.nodes if node.name == race.tensor), None)
    if node is None or race.cause == "user":
        return f"`{(node and node.label) or race.tensor}`"
    if node.kind == "tangent":
        return "the incoming gradient"
    if node.label:
        return f"`{node.label}`"
    if node.phase == "forward" or node.fate:
        return f"`{node.origin or node.name}`"
    returned = next((output.label for output in graphs[0].outputs if output.node == node.name), None)
    return f"the {returned}" if returned else f"the gradient `{node.name}`"


def _consequence(run: Run, region: Region, race: Race, query: str | None) -> tuple[Severity, str]:
    assert region.schedule
    if region.schedule.by_jointscope and race.cause == "user":
        return "info", "js.compile adds it, so the race is there only without js.compile."
    if query and race.cause == "user" and race.earlier.action != "enter":
        why = f"The {query} can stand for it only in eager: Dynamo keeps the answer from tracing."
        return ("error" if region.schedule.honoured and run.device != "cpu" else "warning"), why
    if run.device == "cpu":
        return "warning", "The race is latent on the CPU, which does everything in order."
    if race.cause == "user":
        if race.is_with_caller:
            return "warning", "That is safe only if the calling code has the wait."
        return "error", "It can give wrong results in eager."
    if region.schedule.honoured is False:
        return "warning", "The race is latent, since this torch and backend run everything on one stream."
    return "error", "It can give wrong results."


def _fix(race: Race, query: str | None) -> str:
    waiting, awaited = (each.stream or "torch.cuda.current_stream()" for each in (race.later, race.earlier))
    wait = f"{waiting}.wait_stream({awaited})"
    if race.cause == "write-back" and race.is_with_caller:
        return f"{_use_js_compile(query)}, or call {wait} again after the compiled function returns."
    if race.cause != "user":
        return f"{_use_js_compile(query)}, which leaves no race. The missing wait is {wait}."
    if race.hazard == "reuse":
        return f"Call {race.tensor}.record_stream({awaited}), or add {wait} before {race.later.source}."
    return f"Add {wait} before {'returning' if race.later.action == 'leave' else race.later.source}."


def _ignored(run: Run, region: Region) -> Iterator[Finding]:
    assert region.schedule
    on_side_streams = [each for each in region.schedule.written if each.action == "run" and each.stream]
    if not on_side_streams or region.schedule.honoured is not False:
        return
    counts = Counter(each.stream for each in on_side_streams)
    ops = ", ".join(f"{number} on {stream}" for stream, number in counts.items())
    who = f"{region.backend} on torch {run.torch_version}"
    if region.schedule.by_jointscope:
        who = "js.compile with streams=None"
    yield Finding(
        "stream-ignored",
        "warning",
        f"{who} runs all of {region.name} on {CALLER}, in forward and in backward, so nothing overlaps. "
        f"Eager would run these ops, and their backward, elsewhere: {ops}.",
        on_side_streams[0].source,
        f"{_use_js_compile(_query(region))}.",
    )


def _unchecked(region: Region, unsure: list[Race]) -> Iterator[str]:
    assert region.schedule
    if unsure:
        waits = ", ".join(_waits(unsure))
        yield f"Not all waits are followed across graph breaks. {region.name} relies on those of {waits}."
    if region.schedule.honoured is None:
        yield f"Whether the {region.backend} backend runs ops on their streams is not known."
    if region.backward and not any(command.phase == "backward" for command in region.schedule.compiled):
        reason = "it has not run" if region.schedule.by_jointscope else "torch gives CPU tensors no events"
        yield f"The backward of {region.name} was not checked for races, because {reason}."
