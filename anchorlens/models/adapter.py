"""Moved. Delete this file once nothing imports it."""

from anchorlens.models.adapters.sites import EDGE_SITES as EDGE_SITES
from anchorlens.models.adapters.sites import HOOK_NAMES as HOOK_NAMES
from anchorlens.models.adapters.sites import TOKEN_SITES as TOKEN_SITES
