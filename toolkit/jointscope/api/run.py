"""`Run`, which holds everything that one `capture` or `watch` recorded, and `load`."""

import os
import warnings
from collections.abc import Callable, Iterable

from jointscope.analysis import gate
from jointscope.api.memory import Memory
from jointscope.api.profile import Profile
from jointscope.api.records import Checkpoints, CudaGraphs, Function, Region, regions_of, with_display
from jointscope.api.streams import Streams
from jointscope.model import records, runfile
from jointscope.model.records import Finding
from jointscope.model.text import count
from jointscope.view import summary


class Run:
    """What `torch.compile` did. Get one from `capture`, `watch` or `load`."""

    def __init__(self, current: Callable[[], records.Run]) -> None:
        # A function that returns the record, because under `watch` the record grows until the block ends.
        self._current = current

    @property
    def regions(self) -> tuple[Region, ...]:
        """The compiled frames, in order of first appearance."""
        return regions_of(self._current())

    @property
    def profile(self) -> Profile | None:
        """The time and memory of one warm step. None without `profile=`, or if `unchecked` says why."""
        record = self._current().profile
        return Profile(**vars(record)) if record else None

    @property
    def memory(self) -> Memory:
        """The memory timeline of the region with the highest peak."""
        return largest_region(self).memory

    @property
    def checkpoints(self) -> Checkpoints:
        """Activation checkpointing in eager code: how often each checkpointed function ran."""
        return Checkpoints(self._current().checkpoints)

    @property
    def functions(self) -> tuple[Function, ...]:
        """Every `autograd.Function` call that Dynamo captured, then those that it could not."""
        captured = (function for region in self.regions for function in region.functions)
        return (*captured, *with_display(self._current().uncaptured))

    @property
    def cudagraphs(self) -> CudaGraphs:
        """The cudagraph tree, which is empty if no CUDA graph was used."""
        tree: CudaGraphs = with_display(self._current().cudagraphs)
        return tree

    @property
    def streams(self) -> Streams:
        """The ops scheduled on each CUDA stream, and the kernels that the profiler measured there."""
        return Streams(self._current())

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self._current().findings

    @property
    def unchecked(self) -> tuple[str, ...]:
        """What this run could not see, and how to see it."""
        return self._current().unchecked

    @property
    def peak_bytes(self) -> int | None:
        """The step's peak memory, above what was allocated before it. None under `watch`."""
        return self._current().peak_bytes

    @property
    def torch_version(self) -> str:
        return self._current().torch_version

    @property
    def device(self) -> str:
        return self._current().device

    @property
    def rank(self) -> int | None:
        """This process's rank in the default process group. None if there was none during the run."""
        return self._current().rank

    def assert_clean(self, ignore: str | Iterable[str] = ()) -> None:
        """Raises AssertionError for errors and warnings.

        `ignore` takes a code, a place, or both as "code:place". A place is a file, a line such as
        "model.py:12", a package, or after a code also a Function's name.
        """
        __tracebackhide__ = True
        if problems := gate.problems(self.findings, ignore):
            raise AssertionError("\n".join([f"{count(len(problems), 'finding')}:", *map(str, problems)]))

    def assert_no_worse(
        self,
        baseline: "Run | str | os.PathLike[str]",
        *,
        tolerance: float = 0.02,
        ignore: str | Iterable[str] = (),
        time: bool = False,
    ) -> None:
        """Raises AssertionError for a new error or warning, more regions, or a higher measured peak.

        The peak may rise by the share `tolerance`. With `time`, the same holds for the step's time, which
        needs two profiles. `ignore` is as for `assert_clean`.
        """
        __tracebackhide__ = True
        if not isinstance(baseline, Run | str | os.PathLike):
            raise TypeError(f"baseline must be a run or the path of one, not {baseline!r:.60}.")
        before = (baseline if isinstance(baseline, Run) else load(baseline))._current()
        verdict = gate.compare(self._current(), before, tolerance, ignore, time)
        if verdict.worse:
            raise AssertionError("\n".join(["The run is worse than its baseline.", *verdict.worse]))
        if before.peak_bytes is not None or before.profile:  # else nobody expects it
            for line in verdict.unchecked:
                warnings.warn(line, stacklevel=2)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the run to one file, which holds graphs and source lines but no tensor data."""
        runfile.write(self._current(), path)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the explorer as one file, which needs no kernel and no network."""
        from jointscope.view.explorer import page

        runfile.write_atomically(page.as_html(self._current()).encode(), path)

    def __repr__(self) -> str:
        return summary.as_text(self._current())

    def _repr_html_(self) -> str:
        return summary.as_html(self._current())

    def _ipython_display_(self) -> None:
        from jointscope.view.explorer import widget

        widget.show(self._current())


def largest_region(run: Run) -> Region:
    if not (regions := run.regions):
        raise ValueError("This run has no compiled region, and so no memory timeline. Its findings say why.")
    return max(regions, key=lambda region: region.memory.peak_bytes if region.allocations else -1)


def load(path: str | os.PathLike[str], *, max_bytes: int = runfile.MAX_BYTES) -> Run:
    """Opens a saved run, without importing torch. Refuses one that decompresses to over `max_bytes`.

    >>> import torch, jointscope as js
    >>> js.capture(torch.nn.Linear(4, 2), (torch.ones(3, 4),), backend="aot_eager").save("step.json.gz")
    >>> len(js.load("step.json.gz").regions)
    1
    """
    record = runfile.read(path, max_bytes)
    return Run(lambda: record)
