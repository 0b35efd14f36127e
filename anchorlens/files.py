"""Atomic writes, checksums, and safe names for files."""

import hashlib
import json
import os
import re
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from anchorlens.errors import AnchorlensError

# A scratch file is named `.<target>.<number>.partial`.
_SCRATCH = re.compile(r"\.(.+)\.\d+\.partial")
# File systems allow a name 255 bytes, and a character takes up to four. These leave room for what
# is added to a name. The length of a slug is part of the run folder's format.
_SCRATCH_NAME_LENGTH, _SLUG_LENGTH = 50, 60
_READ_BYTES = 2**20  # A large file is read in blocks, so that it is never in memory as a whole.


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path`, such as a full disk, into a short message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise AnchorlensError(
            f"Could not write {path}: {cause}. Earlier work is kept. Fix that, then try again."
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Write a file so that a reader sees either its old content or all of the new.

    Yields a scratch path to write to. When the block ends without an error, that file is flushed
    to disk and renamed to `path`. Missing folders are made. Several threads or processes may write
    the same path at once, and the last to finish wins.

    Raises:
        AnchorlensError: If the file cannot be written. Its `__cause__` is the original error.
    """
    scratch = path.with_name(f".{path.name[:_SCRATCH_NAME_LENGTH]}.{secrets.randbits(64)}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def scratch_target(path: Path) -> str | None:
    """If `path` is a scratch file of `atomic`, the name of the file that was being written."""
    found = _SCRATCH.fullmatch(path.name)
    return found[1] if found else None


def checksum(path: Path) -> str:
    """The CRC-32 of a file. It detects damage, and costs little more than reading the file."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


def write_json(path: Path, value: Any) -> None:
    """Write JSON atomically."""
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def digest(*values: Any) -> str:
    """A hash of JSON-like values, as 16 hex digits. Run folders use these as keys and names."""
    text = json.dumps(values, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def short_digest(value: Any) -> str:
    """Six hex digits, to tell apart folders whose names would otherwise be the same."""
    return digest(value)[:6]


def slug(name: str) -> str:
    """A name that is safe as one component of a path."""
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")[:_SLUG_LENGTH] or "unnamed"


def folder_name(dataset: str) -> str:
    """A data set's name as a folder. Two names never share one, even where case is ignored."""
    safe = slug(dataset).lower()
    return safe if safe == dataset else f"{safe}-{short_digest(dataset)}"
