"""Observes the compiler for a while, and sums up what it did."""

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import cast

import torch

from jointscope.internals import errors, support
from jointscope.internals.listener import Listener, forgive
from jointscope.internals.patches import observers, table
from jointscope.model.autograd import Restrided
from jointscope.model.frames import Frame
from jointscope.model.records import Run, Source
from jointscope.record import history
from jointscope.record.draft import Draft
from jointscope.record.graph_steps import MAX_EVENTS
from jointscope.record.recorder import Recorder, with_failure

_TO_SEE_IT = "Call torch.compiler.reset() before the block so that it recompiles, or use js.capture."


@dataclass(frozen=True)
class Observed:
    """A run without its findings, and what they are drawn from."""

    run: Run
    frames: tuple[Frame, ...]
    ran_compiled_code: bool
    entry: tuple[str, Source | None] | None
    input_names: dict[int, str]
    autograd: tuple[object, ...]


class Session:
    def __init__(self, stack: ExitStack) -> None:
        self.recorder = Recorder()
        self._escaped: tuple[Frame, ...] = ()
        observers.observe(stack, cast(Listener, _Forgiving(self.recorder)))
        # Without one of these, the absence of a call or a graph means nothing.
        needed = table.CALLS, table.FRAMES, table.AOT_GRAPHS, table.CACHE_MISSES, table.INDUCTOR_CODE
        self._is_blind = not all(feature.is_available() for feature in needed)

    def blame_compiler(self, error: BaseException) -> None:
        """Records an exception that escaped the step, if it is the compiler's and was not reported yet."""
        if (made_by := errors.overwritten_output(error)) is not None:
            self.recorder.tree.read_overwritten(made_by, traceback.extract_tb(error.__traceback__))
            return
        if not errors.involves_compiler(error) or errors.has_own_finding(error):
            return
        if isinstance(error, AssertionError) and Restrided in map(type, self.recorder.autograd.facts):
            return
        if frames := [draft.frame for draft in self.recorder.drafts]:
            failed = with_failure(Frame(frames[-1].name, frames[-1].source), error)
            reported = {frame.failure.exception for frame in frames if frame.failure}
            self._escaped = (failed,) if failed.failure and failed.failure.exception not in reported else ()

    def observed(self) -> Observed:
        recorder = self.recorder
        for entry in recorder.entries.values():
            earlier = history.by_entry_code.get(entry.code, []) if entry.code else []
            if not entry.reached_compiler and earlier and not any(draft.dynamo for draft in earlier):
                entry.reached_compiler = True
                recorder.recall(earlier)
        labels = stream_labels(recorder.drafts)
        regions = tuple(
            region for draft in recorder.drafts for region in draft.regions(recorder.calls(draft), labels)
        )
        tree, skips = (
            recorder.tree.tree(),
            (skip for draft in recorder.drafts for skip in draft.cudagraph_skips),
        )
        run = Run(
            torch_version=str(torch.__version__),
            device=_device(recorder.drafts),
            regions=regions,
            cudagraphs=replace(tree, skips=(*skips, *tree.skips)),
            checkpoints=recorder.autograd.checkpoints(),
            unchecked=tuple(dict.fromkeys(self._gaps())),
        )
        frames = tuple(
            # A recompile belongs to the run that paid for it.
            replace(draft.frame, failed_guard=None) if draft in recorder.recalled else draft.frame
            for draft in recorder.drafts
        )
        first = next(iter(recorder.entries.values()), None)
        ran = bool(regions or recorder.tallies or recorder.compiled_unseen or tree.counts or self._is_blind)
        return Observed(
            run,
            frames + self._escaped,
            ran,
            (first.name, first.source) if first else None,
            recorder.input_names,
            tuple(recorder.autograd.facts),
        )

    def _gaps(self) -> Iterator[str]:
        recorder = self.recorder
        yield from recorder.notes
        if support.is_untested_torch():
            yield f"jointscope is untested on torch {torch.__version__}, and may have missed something."
        if not self._is_blind:
            yield from self._unseen_code()
        planned = [draft for draft in recorder.drafts for each in draft.lowerings if each.plan]
        if len(planned) > 1:
            yield "peak= limits each region by itself. What several hold together was not checked."
        nodes = (node for draft in planned if draft.dynamo for node in draft.dynamo.nodes)
        if any(isinstance(size, str) for node in nodes for size in node.shape or ()):
            yield (
                "peak= holds for the sizes that a region was compiled with. Larger ones go over it, and "
                "those that depend on data are not counted."
            )
        if recorder.tree.steps.is_cut_short:
            yield f"Only the first {MAX_EVENTS:,} cudagraph events are listed. Counts cover all."

    def _unseen_code(self) -> Iterator[str]:
        recorder = self.recorder
        for name, source in recorder.compiled_unseen.items():
            yield (
                f"{name} ({source}) ran code that was compiled before the block, so those graphs and "
                f"their breaks were not seen. {_TO_SEE_IT}"
            )
        for entry in recorder.entries.values():
            if not entry.reached_compiler:
                yield (
                    f"{entry.name} ran eagerly, and Dynamo traced none of it: it has no tensor work, "
                    f"compiling is turned off, or Dynamo gave up on it earlier. {_TO_SEE_IT}"
                )
        for draft in recorder.drafts:
            if draft.dynamo and not draft.frame.failure:
                yield from _missing_stages(draft)


class _Forgiving:
    """Passes each event on to the recorder, and keeps a bug there from failing the user's compile."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getattr__(self, event: str) -> Callable[..., None]:
        setattr(self, event, handler := functools.partial(forgive, getattr(self._recorder, event)))
        return handler


def _missing_stages(draft: Draft) -> Iterator[str]:
    if not draft.lowerings:
        yield f"The {draft.backend} backend did not use AOTAutograd, so its regions have a Dynamo graph only."
    if any(low.backward and False in low.code and True not in low.code for low in draft.lowerings):
        yield (
            f"Inductor's backward code for {draft.frame.name} [{draft.compile_id}] was not seen: it is "
            "generated by the first backward(), which must run while jointscope is recording."
        )


def stream_labels(drafts: list[Draft]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for draft in drafts:
        for key, name in draft.copier.stream_names.items() if draft.copier else ():
            if key not in labels:
                number = len(labels) + 1
                label = name or f"stream {number}"
                labels[key] = f"{label} ({number})" if label in labels.values() else label
    return labels


def _device(drafts: list[Draft]) -> str:
    device = next((draft.device for draft in drafts if draft.device != "cpu"), "cpu")
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.startswith("cuda") else device
