"""Redraw the figures of the docs from the summary tables that are kept beside them.

    python scripts/draw_results.py                   # docs/results/ -> docs/figures/
    python scripts/draw_results.py runs/a runs/b     # first copy these runs' tables

Needs `anchorlens[export]` and Chrome or Chromium. No model is loaded.
"""

import json
from pathlib import Path

import kaleido
import pandas as pd
import tyro

from anchorlens import plots
from anchorlens.plots.figures import DEFAULT_POSITION
from anchorlens.plots.style import dataset_colours
from anchorlens.study import load_study
from anchorlens.study.files import slug, write_json
from anchorlens.study.report.runs import Runs

DOCS = Path(__file__).parents[1] / "docs"
SOURCES = ("summary", "detectors", "transfer")
# The settings and paths of a run describe one machine; these describe the result.
KEPT_INFO = ("model", "prompt", "versions", "experiments", "datasets", "seconds")


def main(
    runs: tyro.conf.Positional[tuple[Path, ...]] = (),
    results: Path = DOCS / "results",
    figures: Path = DOCS / "figures",
    only: tuple[str, ...] = (),
    tables: tuple[str, ...] = (),
    prefix: str = "",
    depth: bool = False,
) -> None:
    """Copy the tables of some runs, if any are given, and draw the figures.

    Args:
        runs: Run folders. Each one's tables go to a folder of the same name under `results`.
        results: Where the tables are kept.
        figures: Where the PNG files go.
        only: Draw these figures (default: all that have data).
        tables: Draw from these folders of `results`, in this order (default: all, smallest first).
        prefix: Put this before each file's name.
        depth: Put relative depth on the x axis instead of the layer.
    """
    for run in runs:
        keep(run, results / slug(run.resolve().name))
    folders = [results / name for name in tables] or sorted(results.glob("*/"), key=_size)
    kept = {source: _read(folders, source) for source in SOURCES}
    if kept["summary"].empty:
        raise SystemExit(f"{results} holds no tables. Give the run folders to copy them from.")
    colours = dataset_colours(kept["summary"]["dataset"].unique())
    for name in only or [n for n, c in plots.CHARTS.items() if len(c.rows(kept[c.source]))]:
        figure = plots.figure(name, kept[plots.CHARTS[name].source], depth=depth, colours=colours)
        print(plots.save(figure, figures / f"{prefix}{name}.png", scale=1.25))


def keep(run: Path, folder: Path) -> None:
    """Copy what the figures need: no questions, and the default probe position alone."""
    study = load_study(run)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "study.json", {key: study.info[key] for key in KEPT_INFO})
    for source in SOURCES:
        table = Runs.of(study).table(source)
        if "position" in table:
            table = table[table["position"].fillna(DEFAULT_POSITION) == DEFAULT_POSITION]
        table.round(4).to_parquet(folder / f"{source}.parquet", index=False, compression="zstd")


def _read(folders: list[Path], source: str) -> pd.DataFrame:
    tables = [pd.read_parquet(folder / f"{source}.parquet") for folder in folders]
    return pd.concat([table for table in tables if len(table)] or [pd.DataFrame()])


def _size(folder: Path) -> tuple[int, str]:
    model = json.loads((folder / "study.json").read_bytes())["model"]
    return model["n_layers"] * model["d_model"] ** 2, folder.name


if __name__ == "__main__":
    kaleido.start_sync_server()  # one browser for all the figures
    try:
        tyro.cli(main)
    finally:
        kaleido.stop_sync_server()
