"""What each command calls and prints. The library's names load on first use."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anchorlens import study as library
from anchorlens.qa.printing import printable_lines
from anchorlens.study.settings import ANALYSES, make_settings


def study(dry_run: bool = False, quiet: bool = False, **given: Any) -> None:
    """Run a study and print its summary, or with `dry_run` only its budget."""
    given = _checked(given)
    if quiet:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if dry_run:
        _say(library.dry_run(**given))
        return
    result = library.run_study(progress=not quiet, **given)
    if os.environ.get("RANK", "0") == "0":
        _say(result)


def preview(rows: int = 5, answers: bool = False, **given: Any) -> None:
    """Print the first rows of each data set as the model will see them."""
    given = _checked(given)
    previews = library.preview_study(rows=rows, answers=answers, **given)
    _say("\n\n".join(f"== {name} ==\n{shown}" for name, shown in previews.items()))


def report(folders: Sequence[Path], out: Path | None = None, depth: bool = False) -> None:
    """Write one report of the runs."""
    _say(f"Report: {library.report_studies(folders, out, depth=depth)}")


def score(out: Path | None = None, **given: Any) -> None:
    """Score questions into a file, or else onto the terminal, or as CSV into a pipe."""
    if out:
        library.check_destination(out, given.get("data"))
    table, abstention = library.score_questions(**given)
    if abstention:
        print(abstention, file=sys.stderr)
    if out:
        library.write_scores(table, out)
        _say(f"Scored {table['p_correct'].count():,} of {len(table):,} rows: {out}")
    else:
        sys.stdout.write(library.format_scores(table, aligned=sys.stdout.isatty()))


def analyse(folder: Path, redo: Sequence[str] = ANALYSES) -> None:
    """Redo a run's analysis and print its summary."""
    _say(library.analyse_study(folder, redo))


def _say(text: object) -> None:
    """Print text that may hold a user's names, paths or cells."""
    print(printable_lines(str(text)))


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    """Refuse bad settings at once, rather than after torch has loaded."""
    make_settings(**given)
    # A shell has no handy way to type the line break that most templates need.
    return given | ({"prompt": given["prompt"].replace(r"\n", "\n")} if "prompt" in given else {})
