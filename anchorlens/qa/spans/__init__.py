"""The exact question and exact answer words."""
