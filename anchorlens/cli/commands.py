"""One function for each command. It calls the library and prints the result."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anchorlens import study as library  # Its names, and torch with them, load on first use.
from anchorlens.qa.printing import printable_lines
from anchorlens.study.settings import ANALYSES, make_settings


def study(dry_run: bool = False, quiet: bool = False, **settings: Any) -> None:
    """Run a study and print its summary, or with `dry_run` only its budget."""
    make_settings(**settings)  # Bad settings are refused without waiting for torch to load.
    if quiet:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if dry_run:
        _print(library.dry_run(**settings))
        return
    result = library.run_study(progress=not quiet, **settings)
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, only the main process prints.
        _print(result)


def preview(rows: int = 5, answers: bool = False, **settings: Any) -> None:
    """Print the first rows of each data set as the model will see them."""
    make_settings(**settings)
    previews = library.preview_study(rows=rows, answers=answers, **settings)
    _print("\n\n".join(f"== {name} ==\n{shown}" for name, shown in previews.items()))


def report(folders: Sequence[Path], out: Path | None = None, depth: bool = False) -> None:
    """Write one report of the runs."""
    _print(f"Report: {library.report_studies(folders, out, depth=depth)}")


def score(out: Path | None = None, **arguments: Any) -> None:
    """Write scores to `out`. Without it, a terminal gets a table and a pipe gets CSV."""
    if out:
        library.check_destination(out, arguments.get("data"))
    table, abstention = library.score_questions(**arguments)
    if abstention:
        print(abstention, file=sys.stderr)
    if out:
        library.write_scores(table, out)
        _print(f"Scored {table['p_correct'].count():,} of {len(table):,} rows: {out}")
    else:
        sys.stdout.write(library.format_scores(table, aligned=sys.stdout.isatty()))


def analyse(folder: Path, redo: Sequence[str] = ANALYSES) -> None:
    """Redo a run's analysis and print its summary."""
    _print(library.analyse_study(folder, redo))


def _print(text: object) -> None:
    """Print with control characters escaped, since the text may come from a user's files."""
    print(printable_lines(str(text)))
