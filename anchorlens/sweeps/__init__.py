"""Sweeps: an edit at each step of a schedule, measured exactly or estimated from gradients."""
