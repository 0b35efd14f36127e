"""Moved. Delete this file once nothing imports it."""

from anchorlens.models.checkpoints import count_parameters as count_parameters
from anchorlens.models.checkpoints import quantisation as quantisation
from anchorlens.models.checkpoints import weight_bytes as weight_bytes
