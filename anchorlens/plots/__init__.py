"""Plotly figures from tables. Each is an ordinary figure that also gives back its data."""

from anchorlens.plots.canvas import to_figure
from anchorlens.plots.catalog import CHARTS
from anchorlens.plots.curves import plot_curve
from anchorlens.plots.export import save, to_frame
from anchorlens.plots.figures import figure

__all__ = ["CHARTS", "figure", "plot_curve", "save", "to_figure", "to_frame"]
