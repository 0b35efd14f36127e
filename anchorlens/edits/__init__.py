"""Edits say what happens to an anchor's tokens. Each is a small value that serves every route."""

from anchorlens.edits.attention import Knockout, Rescale
from anchorlens.edits.base import Change, Context, Edit
from anchorlens.edits.layout import Layout
from anchorlens.edits.tokens import Ablate, Patch, Where
from anchorlens.edits.transform import Transform

__all__ = [
    "Ablate",
    "Change",
    "Context",
    "Edit",
    "Knockout",
    "Layout",
    "Patch",
    "Rescale",
    "Transform",
    "Where",
]
