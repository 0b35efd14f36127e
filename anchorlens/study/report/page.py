"""The report as one HTML file, and its opening as a view for Jupyter."""

import base64
import gzip
import json
from collections.abc import Callable, Iterable
from functools import partial
from importlib.resources import files
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from anchorlens.drawing.style import TEMPLATE
from anchorlens.files import atomic
from anchorlens.pathways import DEFAULT_POSITION, POSITIONS
from anchorlens.plots import CHARTS
from anchorlens.study.report import facts
from anchorlens.study.report.examples import ArrayBuffer, pack_examples
from anchorlens.study.report.runs import Runs, figure_names
from anchorlens.study.report.variants import draw_variants
from anchorlens.study.saved import SavedRun

#: The page stays under 15 MB, unless its figures alone leave the examples less than the next.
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
    studies: SavedRun | Iterable[SavedRun], path: str | PathLike[str], *, depth: bool = False
) -> Path:
    """Write one page that opens offline, with a panel for each model in every figure.

    Figures and findings always use every row. If the examples that a click lists would take the
    file past 15 MB, it keeps an evenly spread share of them, and says so above each list.

    Args:
        studies: One study or several.
        path: The file to write.
        depth: Put relative depth on the x axes instead of the layer.

    Returns:
        The path of the file.

    Example:
        >>> from anchorlens.study import report
        >>> report.write_report(al.load_study("runs/example"), "copy.html").name
        'copy.html'
    """
    runs = Runs(studies)
    variants = draw_variants(runs, depth)
    figures, plotly = _compress(_json({"template": TEMPLATE, "cards": variants})), get_plotlyjs()
    room = max(MOST_BYTES - len(plotly) - len(figures) - _MARKUP_BYTES, FEWEST_EXAMPLE_BYTES)
    examples, arrays = _pack(runs, room)
    sections = groupby(variants, key=lambda name: CHARTS[name].section)
    page = _TEMPLATES.get_template("page.html").render(
        **_opening(runs, _positions(runs)),
        detectors=_records(runs, facts.detectors),
        exclusions=_records(runs, facts.exclusions),
        skipped=_records(runs, facts.skipped),
        settings=[(study, facts.settings(study)) for _, study in runs.named],
        sections={title: {name: CHARTS[name] for name in names} for title, names in sections},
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


def notebook_html(study: SavedRun) -> str:
    """Returns a `study`'s data sets, findings and figure names as HTML without scripts.

    Example:
        >>> from anchorlens.study import report
        >>> "A linear probe" in report.notebook_html(al.load_study("runs/example"))
        True
    """
    return _TEMPLATES.get_template("notebook.html").render(
        **_opening(Runs(study), [DEFAULT_POSITION]),
        study=study,
        names=figure_names(study),
        drawn={},
        style=_asset("findings.css"),
    )


def _opening(runs: Runs, positions: list[str]) -> dict[str, Any]:
    """What the page and the notebook view have in common."""
    judged = (partial(facts.judged, position=position) for position in positions)
    return {
        "models": list(dict.fromkeys(model for model, _ in runs.named)),
        "colours": runs.colours,
        "overview": _records(runs, facts.overview),
        "positions": positions,
        "default_position": DEFAULT_POSITION,
        "findings": [record for make in judged for record in _records(runs, make)],
    }


def _records(runs: Runs, make: Callable[[SavedRun], Iterable[facts.Record]]) -> list[facts.Record]:
    return [record | {"model": model} for model, study in runs.named for record in make(study)]


def _positions(runs: Runs) -> list[str]:
    summary = runs.table("summary", scores=False)
    measured = set(summary["position"].unique()) if len(summary) else set()
    return [name for name in POSITIONS if name in measured]


def _pack(runs: Runs, room: int) -> tuple[str, str]:
    """The text and the arrays of as many examples as fit in `room` bytes."""
    share = 1.0
    while True:
        buffer = ArrayBuffer()
        parts = [part for run in runs.named for part in pack_examples(*run, buffer, share)]
        text, arrays = _compress(_json(parts)), _compress(bytes(buffer))
        size = len(text) + len(arrays)
        if size <= room or all(len(part["rows"]) == 1 for part in parts):
            return text, arrays
        # Size is not quite in proportion to the rows, so aim a little lower.
        share *= 0.95 * room / size


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def _compress(content: bytes) -> str:
    """Small, and in an alphabet that cannot close a tag whatever a question holds."""
    return base64.b64encode(gzip.compress(content, compresslevel=4, mtime=0)).decode()


def _asset(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")
