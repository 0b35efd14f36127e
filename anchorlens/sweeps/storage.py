"""An effect curve on disk: one safetensors file, with the other fields as JSON in its header."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from anchorlens.errors import AnchorlensError, error_summary
from anchorlens.files import atomic

FORMAT = "1"
_FORMAT_KEY = "anchorlens_curve_format"


def write(path: Path, fields: Mapping[str, Any]) -> None:
    """Write fields that are tensors, or that JSON can hold."""
    # Copies, because safetensors refuses tensors that share memory.
    tensors = {
        name: value.detach().cpu().contiguous().clone()
        for name, value in fields.items()
        if isinstance(value, Tensor)
    }
    others = json.dumps({name: value for name, value in fields.items() if name not in tensors})
    header = {_FORMAT_KEY: FORMAT, "fields": others, "sha256": _checksum(others, tensors)}
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, header))


def read(path: Path) -> dict[str, Any]:
    """The fields that `write` was given."""
    if not path.is_file():
        raise AnchorlensError(f"There is no file {path}. Name one that curve.save wrote.")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            names = file.keys() if _FORMAT_KEY in header else []
            # Copies, so that the curve does not depend on the file after this.
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (OSError, SafetensorError) as error:
        raise AnchorlensError(
            f"{path} is damaged, or was not written by curve.save ({error_summary(error)})."
        ) from error
    if _FORMAT_KEY not in header:
        raise AnchorlensError(f"{path} holds no curve: it was not written by curve.save.")
    if header[_FORMAT_KEY] != FORMAT:
        raise AnchorlensError(
            f"The curve in {path} has format {header[_FORMAT_KEY]:.20}, and this anchorlens reads "
            f"format {FORMAT}. Upgrade anchorlens."
        )
    if header.get("sha256") != _checksum(header.get("fields", ""), tensors):
        raise AnchorlensError(f"{path} is damaged: its checksum is wrong. Save the curve again.")
    return json.loads(header["fields"]) | tensors


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        checksum.update(tensor.flatten().view(torch.uint8).numpy().data)
    return checksum.hexdigest()
