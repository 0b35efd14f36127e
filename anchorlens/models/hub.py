"""Moved. Delete this file once nothing imports it."""

from anchorlens.models.checkpoints.files import Checkpoint as Checkpoint
