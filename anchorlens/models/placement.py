"""Moved. Delete this file once nothing imports it."""

from anchorlens.models.checkpoints.placement import Placement as Placement
