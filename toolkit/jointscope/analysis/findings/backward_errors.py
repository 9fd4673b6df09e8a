"""Findings on a backward that fails because a compiled region is one autograd node with its own saved set."""

from collections.abc import Iterable, Iterator, Sequence

from jointscope.model.autograd import BackwardError
from jointscope.model.records import Finding, Graph, Node, Region, Run, Severity, find_region, frame_name
from jointscope.model.source import package_of

_ONE_NODE = "A compiled region is one autograd node"


def backward_error_findings(run: Run, facts: Sequence[object]) -> Iterator[Finding]:
    errors = [fact for fact in facts if isinstance(fact, BackwardError)]
    raised = {error.source for error in errors if error.kind == "double"}
    found: dict[object, Finding] = {}
    for error in errors:
        region = find_region(run, error.region)
        name = frame_name(region) if region else error.region
        if error.kind in ("double", "constant"):
            finding = None if error.kind == "constant" and error.source in raised else _double(error, name)
        else:
            explain = {"carried": _carried, "freed": _freed, "modified": _modified}[error.kind]
            finding = explain(error, name, region)
        if finding:
            found.setdefault((error.kind, finding.source), finding)
    yield from found.values()


def _double(error: BackwardError, name: str) -> Finding:
    outcome = "so torch raised"
    if error.kind == "constant":
        outcome = "and here it returns a constant: a loss on this gradient silently trains nothing in it"
    message = (
        f"This call has create_graph=True, and goes through {name}. A compiled backward cannot be "
        f"differentiated again (double backward), {outcome}."
    )
    fix = (
        f"Run the forward that this call differentiates eagerly: call the uncompiled {name}, or use "
        '`with torch.compiler.set_stance("force_eager"):` outside any compiled function.'
    )
    severity: Severity = "error" if error.kind == "double" else "warning"
    return Finding("backward-error", severity, message, error.source, fix)


def _carried(error: BackwardError, name: str, region: Region | None) -> Finding:
    tensor, source, eager = "An input", error.source, "Eager does so only if the loss depends on it."
    joint = region.joint if region else None
    inputs = [each for each in joint.nodes if not each.computes and each.shape is not None] if joint else []
    if joint and error.position is not None and error.position < len(inputs):
        carried = inputs[error.position]
        tensor = f"`{carried.label}`" if carried.label else tensor
        readers = (node.source for node in joint.nodes if carried.name in node.inputs and node.source)
        source = next((each for each in readers if not package_of(each.file)), source)
        if carried in _ancestors(joint, error.outputs) and not error.eager_passes:
            eager = "The loss depends on it, so eager goes there too, and most likely raises as well."
        else:
            eager = f"Eager does not, since the loss does not depend on it. {_ONE_NODE}, with all its inputs."
    message = (
        f"{tensor} carries the autograd graph of an earlier step into {name}. The backward at "
        f"{error.source} went on into that graph, which was freed already, and raised. {eager}"
    )
    fix = "Call .detach() on the tensor where you keep it for the next step."
    return Finding("backward-error", "error", message, source, fix)


def _freed(error: BackwardError, name: str, region: Region | None) -> Finding | None:
    if not (error.eager_passes or (region and region.joint and _has_separate_branch(region.joint, error))):
        return None  # eager raises too
    message = (
        f"An earlier backward through other outputs of {name} freed all that it saved, so this one raised. "
        f"{_ONE_NODE}, while eager frees only the branch that it went through."
    )
    fix = "Add the losses and call backward once, or compile each branch as a function of its own."
    return Finding("backward-error", "error", message, error.source, fix)


def _has_separate_branch(joint: Graph, error: BackwardError) -> bool:
    """Whether some output has a gradient path that shares no op with those that the call used."""
    labels = {each.label for each in joint.outputs}
    used = {node for node in _ancestors(joint, error.outputs) if node.computes}
    others = (at for at, each in enumerate(joint.outputs) if each.label.startswith("output"))
    branches = (_ancestors(joint, [at]) for at in others if at not in error.outputs)
    return any(
        not used & branch and any(f"gradient of {node.label}" in labels for node in branch)
        for branch in branches
    )


def _modified(error: BackwardError, name: str, region: Region | None) -> Finding | None:
    tensor = "a tensor"
    is_eagers_too = True
    if region and region.joint and error.position is not None and error.position < len(region.saved):
        saved = region.saved[error.position]
        tensor = f"`{saved.name}`"
        bases: dict[str, str] = {}
        for node in region.joint.nodes:
            bases[node.name] = bases[node.inputs[0]] if node.is_view else node.name
        read = {bases[each] for node in region.joint.nodes if _is_backward_op(node) for each in node.inputs}
        is_eagers_too = bases.get(saved.node) in read
    if is_eagers_too and not error.eager_passes:
        return None
    message = (
        f"The graph of {name} saves {tensor} for backward, which eager does not. It was changed in place "
        "after the forward, so this call raised."
    )
    fix = 'Change a clone of it, or change it after backward. Or use js.compile(fn, partition="ordered").'
    return Finding("backward-error", "error", message, error.source, fix)


def _is_backward_op(node: Node) -> bool:
    return node.computes and node.phase == "backward"


def _ancestors(joint: Graph, outputs: Iterable[int]) -> set[Node]:
    """The nodes that eager's backward would reach from these outputs."""
    names = {joint.outputs[at].node for at in outputs if at < len(joint.outputs)}
    for node in reversed(joint.nodes):
        if node.name in names and "detach" not in node.op:
            names.update(node.inputs)
    return {node for node in joint.nodes if node.name in names}
