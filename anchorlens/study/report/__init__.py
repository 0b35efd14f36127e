"""Studies shown: their figures, the report as one offline page, and views for Jupyter."""

from anchorlens.study.report.example_view import ExampleView
from anchorlens.study.report.page import notebook_html, write_report
from anchorlens.study.report.runs import figure, figure_names

__all__ = ["ExampleView", "figure", "figure_names", "notebook_html", "write_report"]
