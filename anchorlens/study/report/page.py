"""The report as one HTML file, and its opening as a view for Jupyter."""

import base64
import gzip
import json
from collections.abc import Iterable
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from plotly.offline import get_plotlyjs

from anchorlens.drawing.chart import View
from anchorlens.drawing.style import TEMPLATE
from anchorlens.files import atomic
from anchorlens.pathways import DEFAULT_POSITION, POSITIONS
from anchorlens.study.report import facts
from anchorlens.study.report.cards import draw_cards
from anchorlens.study.report.examples import Bytes, Examples, collect
from anchorlens.study.report.runs import Runs, figure_names

if TYPE_CHECKING:
    from anchorlens.study.results import Study

MOST_BYTES = 14_500_000
FEWEST_EXAMPLE_BYTES = 2_000_000
_MARKUP_BYTES = 700_000  # a generous allowance for findings, tables, style and script

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(
    studies: "Study | Iterable[Study]", path: str | PathLike[str], *, depth: bool = False
) -> Path:
    """Write one page that opens offline, with a panel for each model in every figure.

    Figures and findings always use every row. If the examples that a click lists would take the
    file past 15 MB, it keeps an evenly spread share of them, and says so above each list.

    Args:
        studies: One study or several.
        path: The file to write.
        depth: Put relative depth on the x axes instead of the layer.
    """
    runs = Runs.of(studies)
    context = _opening(runs, _positions(runs))
    sections = draw_cards(runs, View.of(runs.table("summary"), depth, runs.colours))
    variants = {card.name: card.variants for cards in sections.values() for card in cards}
    figures, plotly = _squeeze(_json({"template": TEMPLATE, "cards": variants})), get_plotlyjs()
    room = max(MOST_BYTES - len(plotly) - len(figures) - _MARKUP_BYTES, FEWEST_EXAMPLE_BYTES)
    examples, arrays = _pack([examples for run in runs.runs for examples in collect(run)], room)
    page = _TEMPLATES.get_template("page.html").render(
        **context,
        **_closing(runs),
        sections=sections,
        drawn=variants,
        data={"figures": figures, "examples": examples, "arrays": arrays},
        scripts=[plotly, _asset("figures.js"), _asset("examples.js"), _asset("page.js")],
        style=_asset("findings.css") + _asset("page.css"),
    )
    path = Path(path).expanduser()
    with atomic(path) as scratch:
        scratch.write_text(page, encoding="utf-8")
    return path


def is_report(path: Path) -> bool:
    """Whether `write_report` wrote this file."""
    with path.open("rb") as file:
        return "· anchorlens</title>".encode() in file.read(2**16)


def notebook_html(study: "Study") -> str:
    """A study's data sets and findings as HTML without scripts, and the names of its figures."""
    return _TEMPLATES.get_template("notebook.html").render(
        **_opening(Runs.of(study), [DEFAULT_POSITION]),
        names=figure_names(study),
        drawn={},
        style=_asset("findings.css"),
    )


def _opening(runs: Runs, positions: list[str]) -> dict[str, Any]:
    return {
        "runs": runs.runs,
        "models": list(dict.fromkeys(run.model for run in runs.runs)),
        "colours": runs.colours,
        "overview": [line for run in runs.runs for line in facts.overview(run)],
        "positions": positions,
        "default_position": DEFAULT_POSITION,
        "findings": [f for at in positions for run in runs.runs for f in facts.judge(run, at)],
        "figure_of": facts.figure_of,
    }


def _closing(runs: Runs) -> dict[str, Any]:
    return {
        "detectors": [line for run in runs.runs for line in facts.detectors(run)],
        "exclusions": [line for run in runs.runs for line in facts.exclusions(run)],
        "skipped": [line for run in runs.runs for line in facts.skipped(run)],
        "settings": [(run, facts.settings(run)) for run in runs.runs],
    }


def _positions(runs: Runs) -> list[str]:
    summary = runs.table("summary", scores=False)
    measured = set(summary["position"].unique()) if len(summary) else set()
    return [name for name in POSITIONS if name in measured]


def _pack(examples: list[Examples], room: int) -> tuple[str, str]:
    """The text and the arrays of as many examples as fit in `room` bytes."""
    share = 1.0
    while True:
        store = Bytes()
        text = _squeeze(_json([part.pack(store, share) for part in examples]))
        arrays = _squeeze(bytes(store))
        size = len(text) + len(arrays)
        if size <= room or all(len(part.table) * share < 2 for part in examples):
            return text, arrays
        share *= 0.95 * room / size


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def _squeeze(content: bytes) -> str:
    """Small, and in an alphabet that cannot close a tag whatever a question holds."""
    return base64.b64encode(gzip.compress(content, compresslevel=4, mtime=0)).decode()


def _asset(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")
