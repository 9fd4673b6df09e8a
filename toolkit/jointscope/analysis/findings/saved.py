"""Compares what Functions and activation checkpoints ask to save with what the partitioner saved."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from jointscope.model.records import Finding, Graph, Region, Run, Saved, Severity
from jointscope.model.text import byte_size, listed

_FIX = 'js.compile(fn, partition="ordered") keeps to what was asked for.'
# A warning needs both. Below them, a finding is only noted.
_LEAST_BYTES = 2**14
_LEAST_SHARE = 0.02  # of the region's saved activations


def with_saved_findings(run: Run) -> Run:
    """Fills in `Saved.asked`, and adds the `saved-overridden` findings."""
    regions: list[Region] = []
    found: dict[tuple[object, ...], Finding] = {}
    for region in run.regions:
        if region.joint and region.backward:
            requests = _Requests(region, region.joint, region.backward)
            for each in (*requests.function_findings(), *requests.checkpoint_findings()):
                found.setdefault((each.function, each.source, each.severity), each)
            saved = requests.annotate(region.saved)
            region = replace(region, saved=saved, recomputed=requests.annotate(region.recomputed))
        regions.append(region)
    return replace(run, regions=tuple(regions), findings=(*run.findings, *found.values()))


class _Requests:
    """Tensors are identified by their base node, since saving a view keeps the base's storage alive."""

    def __init__(self, region: Region, joint: Graph, backward: Graph) -> None:
        self._region = region
        self._joint = {node.name: node for node in joint.nodes}
        self._backward = backward.nodes
        self._bases: dict[str, str] = {}
        self._asked_by: dict[int, set[str]] = defaultdict(set)
        self._leaves_checkpoint = set()
        for node in joint.nodes:
            self._bases[node.name] = self._base(node.inputs[0]) if node.is_view else node.name
            for source in (self._joint[self._base(name)] for name in node.inputs):
                if source.phase == "forward" and node.phase == "backward":
                    for number in node.functions:
                        self._asked_by[number].add(source.name)
                elif source.checkpoint != node.checkpoint:
                    self._leaves_checkpoint.add(source.name)
        self._leaves_checkpoint |= {self._base(each.node) for each in joint.outputs}
        self._savers = {name: number for number, names in self._asked_by.items() for name in names}

    def annotate(self, tensors: Iterable[Saved]) -> tuple[Saved, ...]:
        return tuple(replace(each, asked=self._asked(self._base_of(each))) for each in tensors)

    def function_findings(self) -> Iterator[Finding]:
        kept = self._activations(self._region.saved)
        recomputed = self._activations(self._region.recomputed)
        needed_by = self._needed_by() if self._asked_by else {}
        for number, asked in self._asked_by.items():
            function = self._region.functions[number]
            extra = [
                each for name, each in kept.items() if name not in asked and needed_by.get(name) == {number}
            ]
            dropped = [
                recomputed[name]
                for name in sorted(asked)
                if name in recomputed and not self._checkpoint_asks(name)
            ]
            # Recomputing without saving anything extra is the min-cut partitioner's job, and no finding.
            if any(map(self._checkpoint_asks, asked)) or not extra:
                continue
            clauses = [f"keeps {_listed(extra)}, which {function.name} does not save"]
            clauses += [f"recomputes {_listed(dropped)}, which {function.name} saves"] * bool(dropped)
            more = sum(each.nbytes for each in extra) - sum(each.nbytes for each in dropped)
            # An input may be an activation of the calling code, which is freed if the graph does not save it.
            released = (self._joint[name] for name in asked - set(map(self._base_of, self._region.saved)))
            more -= sum(node.nbytes or 0 for node in released if node.kind == "input")
            cost = f" That holds {byte_size(more)} more." if more > 0 else ""
            message = f"The graph {', and '.join(clauses)}.{cost}"
            calls = sum(each.source == function.source for each in self._region.functions)
            severity = self._severity(more * calls)
            yield Finding("saved-overridden", severity, message, function.source, _FIX, function.name)

    def checkpoint_findings(self) -> Iterator[Finding]:
        shared = self._in_several_checkpoints()
        kept = [
            each
            for name, each in self._activations(self._region.saved).items()
            if self._checkpoint_asks(name) == "recompute"
            and name not in self._leaves_checkpoint
            and name not in shared
            and "seed" not in self._joint[name].op
        ]
        if kept:
            message = f"The graph keeps {_listed(kept)}, which a checkpoint asks to recompute."
            severity = self._severity(sum(each.nbytes for each in kept))
            yield Finding("saved-overridden", severity, message, kept[0].source, _FIX)
        recomputed = [each for each in self._region.recomputed if self._checkpoint_asks(each.node) == "save"]
        if recomputed:
            message = f"The graph recomputes {_listed(recomputed)}, which a checkpoint's policy asks to save."
            fix = f"Return MUST_SAVE. Or: {_FIX}"
            yield Finding("saved-overridden", "info", message, recomputed[0].source, fix)

    def _severity(self, nbytes: int) -> Severity:
        is_large = nbytes >= max(_LEAST_BYTES, _LEAST_SHARE * self._region.activation_bytes)
        return "warning" if is_large else "info"

    def _in_several_checkpoints(self) -> set[str]:
        """Values that several checkpoints compute alike, such as attention's mask. Torch keeps one."""
        first: dict[object, str] = {}
        same_as: dict[str, str] = {}
        checkpoints: dict[str, set[int | None]] = defaultdict(set)
        for name, node in self._joint.items():
            key = node.op, node.source, node.shape, node.dtype, tuple(same_as[each] for each in node.inputs)
            same_as[name] = first.setdefault(key, name) if node.computes else name
            if node.phase == "forward":
                checkpoints[same_as[name]].add(node.checkpoint)
        return {name for name, value in same_as.items() if len(checkpoints[value]) > 1}

    def _needed_by(self) -> dict[str, set[int | None]]:
        """For each saved tensor, the Functions whose backward depends on it, and None for any other op."""
        needs: dict[str, set[int | None]] = defaultdict(set)
        for node in reversed(self._backward):
            passes_need_on = node.fate == "recomputed" or node.hook or not node.computes
            for name in node.inputs:
                needs[name] |= needs[node.name] if passes_need_on else {*node.functions[-1:]} or {None}
        by_base: dict[str, set[int | None]] = defaultdict(set)
        for each in self._region.saved:
            by_base[self._base_of(each)] |= needs[each.node]
        return by_base

    def _activations(self, tensors: Iterable[Saved]) -> dict[str, Saved]:
        return {self._base_of(each): each for each in tensors if each.kind == "activation" and each.nbytes}

    def _asked(self, name: str) -> str | None:
        if asks := self._checkpoint_asks(name):
            is_output = asks == "recompute" and name in self._leaves_checkpoint
            return None if is_output else f"checkpoint: {asks}"
        return f"{self._region.functions[self._savers[name]].name}: save" if name in self._savers else None

    def _checkpoint_asks(self, name: str) -> str | None:
        return self._joint[name].checkpoint_asks if name in self._joint else None

    def _base_of(self, tensor: Saved) -> str:
        return self._base(tensor.packs or tensor.node)

    def _base(self, name: str) -> str:
        return self._bases.get(name, name)


def _listed(tensors: list[Saved]) -> str:
    return listed([f"{each.name} ({byte_size(each.nbytes)}, {each.source})" for each in tensors])
