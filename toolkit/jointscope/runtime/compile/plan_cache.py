"""Keeps each plan that fitted on disk, so that another process neither solves nor checks it again."""

import contextlib
import hashlib
import pickle
from typing import NamedTuple

from torch import fx

from jointscope.internals import fx_meta
from jointscope.measure import benchmarks
from jointscope.model import runfile
from jointscope.passes.plan.problem import Decision, Usage


class Entry(NamedTuple):
    decision: Decision
    usage: Usage  # of the generated code


class PlanFile:
    """The file starts with a checksum of the rest. `settings` are all else that the plan depends on."""

    def __init__(self, joint: fx.GraphModule, settings: object) -> None:
        inputs = fx_meta.tensors_of(*joint.graph.find_nodes(op="placeholder"))
        layouts = [(each.dtype, *map(fx_meta.size_hint, (*each.shape, *each.stride()))) for each in inputs]
        device = benchmarks.device_key(fx_meta.device_of(joint.graph))
        self._key = repr((joint.code, layouts, device, settings)).encode()
        self._path = benchmarks.cache_folder() / f"{hashlib.sha256(self._key).hexdigest()[:32]}.plan"

    def read(self) -> Entry | None:
        # Unpickling what another version wrote can raise nearly anything.
        with contextlib.suppress(Exception):
            checksum, _, data = self._path.read_bytes().partition(b"\n")
            if checksum == self._checksum(data):
                return Entry(*pickle.loads(data))
        return None

    def write(self, entry: Entry) -> None:
        data = pickle.dumps(entry)
        with contextlib.suppress(OSError):  # without the file, it is planned again
            self._path.parent.mkdir(parents=True, exist_ok=True)
            runfile.write_atomically(self._checksum(data) + b"\n" + data, self._path)

    def _checksum(self, data: bytes) -> bytes:
        return hashlib.sha256(self._key + data).hexdigest().encode()
