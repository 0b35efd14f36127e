"""Studies shown: their figures, the report as one offline page, and a view for Jupyter."""

from anchorlens.study.report.page import notebook_html, write_report
from anchorlens.study.report.runs import figure, figure_names

__all__ = ["figure", "figure_names", "notebook_html", "write_report"]
