"""Redraw the figures of the docs from the summary tables that are kept beside them.

    python scripts/draw_results.py                   # docs/results/ -> docs/figures/
    python scripts/draw_results.py runs/a runs/b     # first copy these runs' tables

Needs `anchorlens[docs]` and Chrome or Chromium. No model is loaded.
"""

import json
import warnings
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path

import kaleido
import pandas as pd
from PIL import Image

from anchorlens import plots
from anchorlens.files import slug, write_json
from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.plots import catalog
from anchorlens.study import load_study
from anchorlens.study.report.runs import Runs

DOCS = Path(__file__).parents[1] / "docs"
SOURCES = ("summary", "detectors", "transfer")
# The settings and paths of a run describe one machine; these describe the result.
KEPT_INFO = ("model", "prompt", "versions", "experiments", "datasets", "seconds")


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("runs", nargs="*", type=Path, help="run folders whose tables to copy first")
    add("--results", type=Path, default=DOCS / "results", help="where the tables are kept")
    add("--figures", type=Path, default=DOCS / "figures", help="where the PNG files go")
    add("--only", nargs="+", choices=plots.CHARTS, metavar="FIGURE", help="draw just these")
    add("--tables", nargs="+", default=[], help="draw from just these folders of --results")
    add("--prefix", default="", help="put this before each file's name")
    add("--depth", action="store_true", help="relative depth on the x axis")
    options = parser.parse_args()
    for run in options.runs:
        keep(run, options.results / slug(run.resolve().name))
    folders = [options.results / name for name in options.tables]
    if not (folders := folders or sorted(options.results.glob("*/"), key=_size)):
        parser.error(f"{options.results} holds no tables. Name the run folders to copy them from.")
    draw(folders, options)


def draw(folders: list[Path], options: Namespace) -> None:
    """Write each figure, with a panel for each model."""
    kept = {source: _read(folders, source) for source in SOURCES}
    shared = catalog.chart_options(kept["summary"], options.depth)
    measured = [name for name, chart in plots.CHARTS.items() if len(chart.rows(kept[chart.source]))]
    warnings.filterwarnings("ignore", "The kopts argument")
    kaleido.start_sync_server()  # one browser for all the figures
    try:
        for name in options.only or measured:
            chart = plots.CHARTS[name]
            rows = catalog.select(name, kept[chart.source], None, None)
            figure = plots.to_figure(catalog.draw(chart, rows, shared))
            path = plots.save(figure, options.figures / f"{options.prefix}{name}.png", scale=1.5)
            _shrink(path)
            print(f"{path} ({path.stat().st_size // 1000} kB)")
    finally:
        kaleido.stop_sync_server()


def keep(run: Path, folder: Path) -> None:
    """Copy what the figures need: no questions, and the default probe position alone."""
    study = load_study(run)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "study.json", {key: study.info[key] for key in KEPT_INFO})
    for source in SOURCES:
        table = Runs(study).table(source)
        if "position" in table:
            table = table[table["position"].fillna(DEFAULT_POSITION) == DEFAULT_POSITION]
        table.round(4).to_parquet(folder / f"{source}.parquet", index=False, compression="zstd")


def _shrink(path: Path) -> None:
    """A palette makes the file several times smaller."""
    with Image.open(path) as image:
        small = image.convert("RGB").quantize(256, Image.Quantize.MEDIANCUT, kmeans=1)
    small.save(path, optimize=True)


def _read(folders: list[Path], source: str) -> pd.DataFrame:
    tables = [pd.read_parquet(folder / f"{source}.parquet") for folder in folders]
    return pd.concat([table for table in tables if len(table)] or [pd.DataFrame()])


def _size(folder: Path) -> tuple[int, str]:
    model = json.loads((folder / "study.json").read_bytes())["model"]
    return model["n_layers"] * model["d_model"] ** 2, folder.name


if __name__ == "__main__":
    main()
