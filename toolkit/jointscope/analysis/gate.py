"""Decides whether a run fails a test: by its findings, or by being worse than a baseline."""

import difflib
import importlib.util
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

from jointscope.analysis.changes import finding_key
from jointscope.model import step_memory
from jointscope.model.records import FINDING_CODES, Finding, Run, Source
from jointscope.model.text import byte_size, count, duration

_SEVERITIES = ("info", "warning", "error")
_CHANGE_THE_REGIONS = ("graph-break", "recompile", "nothing-compiled", "compile-error", "out-of-memory")
_FROM_A_PROFILE = ("unused-output", "dense-mask")
_ABOUT_TIME = ("host-bound", "host-sync", "worse-than-eager")
_FILE = re.compile(r".*([/\\].*|\.py|\])(:\d+)?")  # a notebook's cell is a file such as In[3]


class Verdict(NamedTuple):
    worse: list[str]
    unchecked: list[str]


def problems(findings: Sequence[Finding], ignore: str | Iterable[str]) -> list[Finding]:
    """The errors and warnings that `ignore` does not accept."""
    rules = [
        _parse(str(each), findings)
        for each in ([ignore] if isinstance(ignore, str | os.PathLike) else ignore)
    ]
    return [
        finding
        for finding in findings
        if finding.severity != "info" and not any(_accepts(code, where, finding) for code, where in rules)
    ]


def compare(run: Run, baseline: Run, tolerance: float, ignore: str | Iterable[str], time: bool) -> Verdict:
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not tolerance >= 0:
        raise ValueError(f"tolerance must be a share from 0 up, such as 0.02, not {tolerance!r:.60}.")
    new, gone = _unmatched(run, baseline), _unmatched(baseline, run)
    left_out = (*_ABOUT_TIME * (not time), *_FROM_A_PROFILE * (not baseline.profile))
    failing = problems(run.findings, ignore)
    worse = [f"new: {each}" for each in new if each in failing and each.code not in left_out]
    # A break that is accepted adds regions. So does mending one that left a whole function eager.
    excuses = [*gone, *(each for each in new if each not in failing and each.severity != "info")]
    if len(run.regions) > len(baseline.regions) and not any(it.code in _CHANGE_THE_REGIONS for it in excuses):
        worse.append(f"It has {count(len(run.regions), 'region')}, and the baseline {len(baseline.regions)}.")
    unchecked = []
    if peaks := _peaks(run, baseline):
        if peaks[0] > (1 + tolerance) * peaks[1]:
            worse.append(_rise("Its peak is", *peaks, *map(byte_size, peaks)))
    else:
        unchecked.append(
            "Peak memory was not compared. That needs two captures or two profiles, from one kind of device."
        )
    if time:
        if not (run.profile and baseline.profile and run.profile.spans and baseline.profile.spans):
            raise ValueError(
                "Times cannot be compared without two profiles. Record both runs with profile=True."
            )
        if _model(run) != _model(baseline):
            raise ValueError(f"Times on {run.device} and on {baseline.device} cannot be compared.")
        times = run.profile.seconds, baseline.profile.seconds
        if times[0] > (1 + tolerance) * times[1]:
            worse.append(_rise("Its step takes", *times, *map(duration, times)))
    return Verdict(worse, unchecked)


def _unmatched(run: Run, other: Run) -> list[Finding]:
    """Those for which `other` has none that is as severe."""

    def rank(finding: Finding) -> int:
        # These are warnings by their share of the step, so mending something else can make them one.
        return 0 if finding.code in (*_FROM_A_PROFILE, *_ABOUT_TIME) else _SEVERITIES.index(finding.severity)

    spare = Counter((finding_key(each), rank(each)) for each in other.findings)
    found = []
    for finding in sorted(run.findings, key=rank, reverse=True):
        keys = ((finding_key(finding), at) for at in range(rank(finding), len(_SEVERITIES)))
        if key := next((each for each in keys if spare[each]), None):
            spare[key] -= 1
        else:
            found.append(finding)
    return found


def _peaks(run: Run, baseline: Run) -> tuple[int, int] | None:
    if run.device.startswith("cuda") != baseline.device.startswith("cuda"):
        return None
    if run.profile and baseline.profile and run.profile.is_estimate == baseline.profile.is_estimate:
        now, before = (
            step_memory.peak(it.allocations)[1] + it.pool_bytes for it in (run.profile, baseline.profile)
        )
        return now, before
    return (
        None
        if run.peak_bytes is None or baseline.peak_bytes is None
        else (run.peak_bytes, baseline.peak_bytes)
    )


def _model(run: Run) -> str:
    return run.device.partition(" ")[2]


def _rise(subject: str, now: float, before: float, now_text: str, before_text: str) -> str:
    share = f": {now / before - 1:.1%} more" if before else ""
    return f"{subject} {now_text}, and the baseline's {before_text}{share}."


def _parse(entry: str, findings: Sequence[Finding]) -> tuple[str | None, str | None]:
    """A code, a place, or both with a colon between."""
    known = {*FINDING_CODES, *(each.code for each in findings)}
    code, colon, where = entry.partition(":")
    if code in known:
        return code, where if colon else None
    is_package = all(map(str.isidentifier, entry.split("."))) and (
        any(_accepts(None, entry, each) for each in findings) or importlib.util.find_spec(entry.split(".")[0])
    )
    if is_package or (_FILE.fullmatch(entry) and not re.match(r"[\w-]{2,}:", entry)):
        return None, entry
    closest = difflib.get_close_matches(code, known, n=1, cutoff=0)[0]
    raise ValueError(
        f"There is no finding {code!r} to ignore. Did you mean {closest!r}? A file ends in .py, and a "
        "package that is not installed here in a slash."
    )


def _accepts(code: str | None, where: str | None, finding: Finding) -> bool:
    if code not in (None, finding.code):
        return False
    if where is None or (code and where == finding.function):
        return True
    return any(_is_in(each, where) for each in (finding.source, finding.inside) if each)


def _is_in(source: Source, where: str) -> bool:
    if line := re.fullmatch(r"(.+):(\d+)", where):
        return source.line == int(line[2]) and _is_in(source, line[1])
    path = PureWindowsPath(source.file)
    if (
        _FILE.fullmatch(where)
        and not where.endswith(("/", "\\"))
        and PureWindowsPath(where).suffix in (".py", "")
    ):
        wanted = PureWindowsPath(where).parts
        if path.parts[-len(wanted) :] == wanted:
            return True
    # The folders above an installed package are not part of its name.
    installed = PureWindowsPath(re.split(r"-packages[/\\]", source.file)[-1])
    folders = PureWindowsPath(where).parts if _FILE.fullmatch(where) else tuple(where.split("."))
    parts = (*installed.parent.parts, installed.stem)
    return any(parts[at : at + len(folders)] == folders for at in range(len(parts)))
