"""Plotly figures from tables. Nothing here knows of the paper."""
