"""Sweeps and their results."""
