"""Files that appear whole or not at all, and names for what goes in them."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from anchorlens.errors import AnchorlensError

_SCRATCH = re.compile(r"\.(.+)\.\d+\.partial")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path`, such as a full disk, into a short message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise AnchorlensError(
            f"Could not write {path}: {cause}. Finished work is kept. "
            "Put that right, then run the same command again."
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once it is safely on disk."""
    scratch = path.with_name(f".{path.name[:60]}.{os.getpid()}.partial")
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
    """If `atomic` could have left this file behind, the name that it was to be given."""
    found = _SCRATCH.fullmatch(path.name)
    return found[1] if found else None


def checksum(path: Path) -> str:
    """The CRC-32 of a file, which notices damage and is about as fast as reading it."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


def write_json(path: Path, value: Any) -> None:
    """Write JSON atomically."""
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def digest(*values: Any) -> str:
    """A short name that changes whenever any of the JSON-like values does."""
    text = json.dumps(values, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def slug(name: str) -> str:
    """A name that is safe as one component of a path."""
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")[:60] or "unnamed"


def folder_name(dataset: str) -> str:
    """A data set's name as a folder. Two names never share one, even where case is ignored."""
    safe = slug(dataset).lower()
    return safe if safe == dataset else f"{safe}-{digest(dataset)[:6]}"
