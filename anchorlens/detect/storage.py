"""A detector on disk: settings in JSON, and parameters in safetensors.

The settings hold a hash of the parameters' file. If a save stops between the two files, or two
saves interleave, `read` therefore notices that the files do not belong together.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from anchorlens.errors import AnchorlensError
from anchorlens.files import atomic

# Format 2 added the parameters of `one_pass`. The others mean what they meant in format 1.
FORMAT = 2
SETTINGS = "detector.json"
WEIGHTS = "detector.safetensors"


def write(folder: Path, settings: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    """Write both files, replacing an earlier detector only once both are whole."""
    if (folder / SETTINGS).exists():
        _read_settings(folder)  # Refuses to replace a newer format or an unrelated file.
    weights = safetensors.torch.save({name: t.contiguous() for name, t in tensors.items()})
    header = {"format": FORMAT, **settings, "sha256": hashlib.sha256(weights).hexdigest()}
    with atomic(folder / SETTINGS) as new_settings:
        new_settings.write_bytes(json.dumps(header, indent=2).encode())
        with atomic(folder / WEIGHTS) as new_weights:
            new_weights.write_bytes(weights)


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The settings and tensors that `write` was given."""
    settings, weights = _read_settings(folder), _read_bytes(folder / WEIGHTS)
    if hashlib.sha256(weights).hexdigest() != settings.get("sha256"):
        raise AnchorlensError(
            f"{folder / WEIGHTS} is damaged, or belongs to another detector. Save it again."
        )
    return settings, safetensors.torch.load(weights)


def _read_settings(folder: Path) -> dict[str, Any]:
    content = _read_bytes(folder / SETTINGS)
    try:
        settings = json.loads(content)
        version = settings["format"]
    except (ValueError, LookupError, TypeError) as error:
        raise AnchorlensError(f"{folder / SETTINGS} does not describe a detector.") from error
    if version not in range(1, FORMAT + 1):
        raise AnchorlensError(
            f"The detector in {folder} has format {version}, and this anchorlens reads formats "
            f"up to {FORMAT}. Upgrade anchorlens, or use another folder."
        )
    return settings


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise AnchorlensError(
            f"No detector in {path.parent} ({path.name}: {error.strerror}). Name a folder that "
            "Detector.save wrote; a run's detector is load_study(folder).detector()."
        ) from error
