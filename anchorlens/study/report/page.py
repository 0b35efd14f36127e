"""The report as one HTML file, and its opening as a view for Jupyter."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from anchorlens.detect import figures as detector_figures
from anchorlens.drawing.style import TEMPLATE
from anchorlens.files import atomic
from anchorlens.pathways import DEFAULT_POSITION, POSITIONS, style
from anchorlens.pathways.bands import FEWEST_ROWS
from anchorlens.plots.catalog import CHARTS, position_name
from anchorlens.study.report import facts
from anchorlens.study.report.examples import Record, collect
from anchorlens.study.report.markup import assets, render
from anchorlens.study.report.packing import compress, pack, to_json
from anchorlens.study.report.runs import Runs, figure_names
from anchorlens.study.report.terms import DATASETS, Glossary
from anchorlens.study.report.variants import draw_variants, drawn_series
from anchorlens.study.saved import SavedRun

#: The page stays under 15 MB, unless its figures alone leave the examples less than the next.
MOST_BYTES = 14_900_000
FEWEST_EXAMPLE_BYTES = 2_000_000
#: The figure of the first screen.
MAIN_FIGURE = "knockout"
_SCRIPTS = ("data", "export", "figures", "points", "example", "table", "overlays", "page")


def write_report(
    studies: SavedRun | Iterable[SavedRun], path: str | PathLike[str], *, depth: bool = False
) -> Path:
    """Write one page that opens offline, with a panel for each model in every figure.

    Figures and findings always use every row. If the examples would take the file past 15 MB, some
    of them lose their probabilities by layer, and the page says so. Rows are the last thing to go.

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
    measured = {name for _, study in runs.named for name in facts.positions(study)}
    sections = groupby(variants, key=lambda name: CHARTS[name].section)
    outlines = {name: [each.outline() for each in drawn] for name, drawn in variants.items()}
    opening = render(
        "page.html",
        **_opening(runs, [name for name in POSITIONS if name in measured] or [DEFAULT_POSITION]),
        detectors=_records(runs, facts.detectors),
        exclusions=_records(runs, facts.exclusions),
        skipped=_records(runs, facts.skipped),
        settings=[(study, facts.settings(study)) for _, study in runs.named],
        charts={name: CHARTS[name] for name in variants},
        sections={title: list(names) for title, names in sections},
        fewest_rows=FEWEST_ROWS,
        main_figure=MAIN_FIGURE,
        main_section=style.MAIN,
        detector_section=detector_figures.SECTION,
        style=assets("shared.css", "example.css", "page.css", "table.css"),
        script=assets(*(f"{name}.js" for name in _SCRIPTS)),
        index={"template": TEMPLATE, "cards": outlines},
    )
    # The browser draws the first screen while it still reads the rest, so what that needs is first.
    blocks = {"plotly": _plotly()} if variants else {}
    for name in sorted(variants, key=lambda name: name != MAIN_FIGURE):
        blocks[f"figure-{name}"] = compress(to_json([each.figure for each in variants[name]]))
    taken = len(opening.encode()) + sum(map(len, blocks.values()))
    drawn = drawn_series(variants)
    datasets = [each for model, study in runs.named for each in collect(model, study, drawn)]
    blocks["examples"], blocks["arrays"] = pack(
        datasets, max(MOST_BYTES - taken, FEWEST_EXAMPLE_BYTES)
    )
    path = Path(path).expanduser()
    with atomic(path) as scratch:
        scratch.write_text(opening + render("data.html", blocks=blocks), encoding="utf-8")
    return path


def is_report(path: Path) -> bool:
    """Whether `write_report` wrote this file."""
    with path.open("rb") as file:
        return "· anchorlens</title>".encode() in file.read(2**16)


def notebook_html(study: SavedRun) -> str:
    """Returns a `study`'s conclusion, claims and figure names as HTML without scripts.

    Example:
        >>> from anchorlens.study import report
        >>> "A linear probe" in report.notebook_html(al.load_study("runs/example"))
        True
    """
    return render(
        "notebook.html",
        **_opening(Runs(study), [DEFAULT_POSITION]),
        names=figure_names(study),
        charts={},
        style=assets("shared.css"),
    )


def _opening(runs: Runs, positions: list[str]) -> dict[str, Any]:
    """What the page and the notebook view have in common."""

    def at_each_position(make: Callable[..., Iterable[Record]]) -> list[Record]:
        return [line for at in positions for line in _records(runs, partial(make, position=at))]

    return {
        "models": list(dict.fromkeys(model for model, _ in runs.named)),
        "colours": runs.colours,
        "about": DATASETS,
        "overview": _records(runs, facts.overview),
        "positions": {name: position_name(name) for name in positions},
        "default_position": DEFAULT_POSITION,
        "conclusions": at_each_position(facts.conclusion),
        "findings": at_each_position(facts.judged),
        "glossary": Glossary(),
    }


def _records(runs: Runs, make: Callable[[SavedRun], Iterable[Record]]) -> list[Record]:
    return [
        {"model": model, "datasets": list(study.info["datasets"]), **record}
        for model, study in runs.named
        for record in make(study)
    ]


@cache
def _plotly() -> str:
    return compress(get_plotlyjs().encode())
