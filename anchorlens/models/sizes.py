"""Moved. Delete this file once nothing imports it."""

from anchorlens.models.checkpoints.sizes import count_parameters as count_parameters
from anchorlens.models.checkpoints.sizes import quantisation as quantisation
from anchorlens.models.checkpoints.sizes import weight_bytes as weight_bytes
