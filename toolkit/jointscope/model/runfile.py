"""Reads and writes run files, which are gzipped JSON objects (docs/reference.md)."""

import dataclasses
import gzip
import json
import os
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any

from jointscope.model.decoding import decoder
from jointscope.model.records import Run

FORMAT = "jointscope-run"
VERSION = 8
MAX_BYTES = 256 * 2**20
_CHUNK_BYTES = 2**20
# Each JSON object or array takes far more memory than text. A real run has one in 27 bytes at the most.
_MIN_BYTES_PER_CONTAINER = 12


class RunFileError(ValueError):
    """A file that cannot be opened as a run."""


def write(run: Run, path: str | os.PathLike[str]) -> None:
    document = {"format": FORMAT, "version": VERSION, "run": run}
    text = json.dumps(document, default=_non_default_fields, separators=(",", ":"))
    write_atomically(gzip.compress(text.encode(), compresslevel=6, mtime=0), path)


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Whether it is a FIFO or a device, which is written to and never replaced."""
    return Path(path).is_fifo() or Path(path).is_char_device()


def target_of(path: str | os.PathLike[str]) -> Path:
    target = Path(path).absolute() if is_stream(path) else Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise OSError(f"Cannot save to {path}: give a file name in a folder that exists.")
    return target


def write_atomically(data: bytes, path: str | os.PathLike[str]) -> None:
    """Writes to a temporary file and renames it, so that a failure leaves the old file intact."""
    target = target_of(path)
    if is_stream(target):
        target.write_bytes(data)
        return
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> Run:
    try:
        return _parse(_unzip(path, max_bytes), path)
    except MemoryError:
        pass  # raising here would keep what was read alive
    raise RunFileError(f"There is not enough memory to open {path}. Free some, or record fewer regions.")


def _unzip(path: str | os.PathLike[str], max_bytes: int) -> bytearray:
    text = bytearray()
    containers = 0
    try:
        with gzip.open(path) as file:
            while chunk := file.read(_CHUNK_BYTES):
                text += chunk
                containers += chunk.count(b"{") + chunk.count(b"[")
                if len(text) > max_bytes:
                    raise RunFileError(
                        f"{path} unpacks to more than the limit of {max_bytes:,} bytes. "
                        "If you trust it, pass a larger max_bytes to load, or --max-bytes."
                    )
                if containers * _MIN_BYTES_PER_CONTAINER > len(text) + _CHUNK_BYTES:
                    raise RunFileError(f"{path} is not a jointscope run file: it is mostly brackets.")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RunFileError(
            f"{path} is truncated, damaged or not a jointscope run file ({error}). "
            "Copy it again, or write it again with run.save(path)."
        ) from None
    return text


def _parse(text: bytearray, path: str | os.PathLike[str]) -> Run:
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
