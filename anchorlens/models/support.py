"""Moved. Delete this file once nothing imports it."""

from anchorlens.models.adapters.checks import other_mixers as other_mixers
from anchorlens.models.adapters.checks import run_trials as run_trials
