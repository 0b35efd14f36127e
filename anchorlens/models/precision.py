"""Moved. Delete this file once nothing imports it."""

from anchorlens.models.adapters.precision import HALF as HALF
from anchorlens.models.adapters.precision import widened as widened
