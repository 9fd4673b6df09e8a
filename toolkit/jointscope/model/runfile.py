"""Reads and writes run files, which are gzipped JSON objects (docs/reference.md)."""

import dataclasses
import gzip
import json
import os
import uuid
import zlib
from pathlib import Path
from typing import Any

from jointscope.model.decoding import decoder
from jointscope.model.records import Run

FORMAT = "jointscope-run"
VERSION = 4
MAX_BYTES = 256 * 2**20


class RunFileError(ValueError):
    """A file that cannot be opened as a run."""


def write(run: Run, path: str | os.PathLike[str]) -> None:
    document = {"format": FORMAT, "version": VERSION, "run": run}
    text = json.dumps(document, default=_non_default_fields, separators=(",", ":"))
    write_atomically(gzip.compress(text.encode(), compresslevel=6, mtime=0), path)


def target_of(path: str | os.PathLike[str]) -> Path:
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise OSError(f"Cannot save to {path}: give a file name in a folder that exists.")
    return target


def write_atomically(data: bytes, path: str | os.PathLike[str]) -> None:
    """Writes to a temporary file and renames it, so that a failure leaves the old file intact."""
    target = target_of(path)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> Run:
    try:
        with gzip.open(path) as file:
            text = file.read(max_bytes + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RunFileError(
            f"{path} is truncated, damaged or not a jointscope run file ({error}). "
            "Copy it again, or write it again with run.save(path)."
        ) from None
    if len(text) > max_bytes:
        raise RunFileError(
            f"{path} unpacks to more than the limit of {max_bytes:,} bytes. "
            "If you trust it, pass a larger max_bytes to load."
        )
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise RunFileError(f"{path} is not a jointscope run file. Open a file that run.save(path) wrote.")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise RunFileError(
            f"{path} has format version {version}, newer than the {VERSION} that this jointscope reads. "
            "Upgrade jointscope."
        )
    try:
        if version not in range(1, VERSION + 1):
            raise TypeError(f"unknown format version {version!r:.20}")
        run: Run = decoder(Run)(document.get("run"))
    except TypeError as error:
        raise RunFileError(f"{path} is damaged ({error}). Write it again with run.save(path).") from None
    return run


def _non_default_fields(record: Any) -> dict[str, Any]:
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != _default(field)}


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
