"""Moved. Delete this file once nothing imports it."""

from anchorlens.models.checkpoints import Checkpoint as Checkpoint
