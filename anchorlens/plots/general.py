"""What serves any figure, a sweep's as well as a study's."""

from anchorlens.drawing.canvas import to_figure
from anchorlens.drawing.export import save, to_frame
from anchorlens.sweeps.curves import plot_curve

__all__ = ["plot_curve", "save", "to_figure", "to_frame"]
