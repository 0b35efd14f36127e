"""Edits say what happens to an anchor's tokens. Each is a small value that works on every route."""

from anchorlens.edits.attention import Knockout, Rescale
from anchorlens.edits.base import Edit
from anchorlens.edits.directions import Add, Project
from anchorlens.edits.hooks import intervene
from anchorlens.edits.patching import Ablate, Patch
from anchorlens.edits.tokens import Where
from anchorlens.edits.transform import Transform

__all__ = [
    "Ablate",
    "Add",
    "Edit",
    "Knockout",
    "Patch",
    "Project",
    "Rescale",
    "Transform",
    "Where",
    "intervene",
]
