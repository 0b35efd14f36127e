from .catalog import CHARTS as CHARTS
from .catalog import figure as figure
from .general import plot_curve as plot_curve
from .general import save as save
from .general import to_figure as to_figure
from .general import to_frame as to_frame
