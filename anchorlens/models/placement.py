"""Moved. Delete this file once nothing imports it."""

from anchorlens.models.checkpoints import Placement as Placement
