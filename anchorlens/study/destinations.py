"""Where `score` and `report` may write. Each replaces only its own earlier output."""

import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile

from anchorlens.errors import AnchorlensError


def real_path(path: str | os.PathLike[str]) -> Path:
    """The file that a path names, once `~` and links are followed. It need not exist."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def check_writable(path: Path, kind: str, is_ours: Callable[[Path], bool]) -> None:
    """Refuse a path that cannot be written, or that holds a file of another kind.

    Args:
        path: As `real_path` gives it.
        kind: What is to be written, as in "a file of scores".
        is_ours: Whether an existing file is of that kind.
    """
    try:
        if os.path.lexists(path):
            if not path.is_file() or (path.stat().st_size and not is_ours(path)):
                raise AnchorlensError(
                    f"{path} is not {kind}, so it was left as it is. Name another file with --out."
                )
            # Renaming over a file would succeed even if its owner had made it read-only.
            path.open("ab").close()
        path.exists()  # This raises if the name is too long.
        nearest_folder = next(folder for folder in path.parents if folder.exists())
        TemporaryFile(dir=nearest_folder).close()
    except OSError as error:
        raise AnchorlensError(
            f"Cannot write {path}: {error.strerror}. Name another file with --out."
        ) from None
