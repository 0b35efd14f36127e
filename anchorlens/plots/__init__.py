"""Plotly figures from tables. Each is an ordinary figure that also gives back its data."""

from anchorlens.drawing.canvas import to_figure
from anchorlens.drawing.export import save, to_frame
from anchorlens.plots.catalog import CHARTS
from anchorlens.plots.figures import figure
from anchorlens.sweeps.curves import plot_curve

__all__ = ["CHARTS", "figure", "plot_curve", "save", "to_figure", "to_frame"]
