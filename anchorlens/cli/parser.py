"""The arguments of each command. Those that are settings come from the fields of `Settings`."""

import textwrap
from argparse import (
    SUPPRESS,
    Action,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_origin

from anchorlens.study.settings import ANALYSES, EXPERIMENTS, ModelOptions, Settings

_MACHINE = list(ModelOptions.model_fields)
_STUDY = [name for name in Settings.model_fields if name not in _MACHINE]
_METAVARS = {"data": "NAME_OR_FILE", "out": "DIR", "skip": "EXPERIMENT", "limit": "N"}


def make_parser() -> ArgumentParser:
    """The parser. A setting that is not given is absent from what it returns."""
    parser = ArgumentParser(
        prog="anchorlens",
        description="Find what a model's sense of being right hangs on, and detect its errors.",
    )
    parser.add_argument("--version", action="version", version=version("anchorlens"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_arguments) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            argument_default=SUPPRESS,
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        add_arguments(command)
    return parser


def _study(parser: ArgumentParser) -> None:
    _add_study_settings(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="State memory, disk and work, and stop."
    )
    parser.add_argument("--quiet", action="store_true", help="Show no progress bars.")
    parser.epilog = textwrap.fill(f"experiments: {', '.join(EXPERIMENTS)}", subsequent_indent="  ")


def _preview(parser: ArgumentParser) -> None:
    parser.add_argument("--rows", type=_positive, help="How many rows to show (default: 5).")
    parser.add_argument("--answers", action="store_true", help="Load the model and answer them.")
    _add_study_settings(parser)


def _report(parser: ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="Run folders.")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="Where to write (default: the run's own report, or for several runs report.html).",
    )
    parser.add_argument("--depth", action="store_true", help="Relative depth on the x axis.")


def _score(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="A run folder, or a detector's.")
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--data", metavar="FILE", help="Questions, with or without responses.")
    asked.add_argument(
        "--question", nargs="+", action="extend", metavar="TEXT", help="Questions to answer."
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="A .csv, .tsv, .json, .jsonl or .parquet file."
    )
    parser.add_argument("--dataset", help="Whose detector to use (default: the run's first).")
    parser.add_argument(
        "--max-error",
        type=float,
        metavar="RATE",
        help="Mark which answers to give so that at most this share of them is wrong, such as 0.1.",
    )
    parser.add_argument("--model", help="Where the detector's model is, if it has moved.")
    _add_settings(parser, ["columns"])
    _add_settings(parser.add_argument_group("loading the model"), _MACHINE)


def _analyse(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="A run folder.")
    parser.add_argument(
        "--redo", nargs="+", choices=ANALYSES, help="What to compute again (default: all three)."
    )


_COMMANDS = {
    "study": ("Ask a model questions, run the experiments and write a report.", _study),
    "preview": ("Show the prompt and anchors of a few rows, before a long run.", _preview),
    "report": ("Write one report of several runs, with a panel for each model.", _report),
    "score": ("Answer questions, and say how far to trust each answer.", _score),
    "analyse": ("Redo a run's analysis from its stored shards, without the model.", _analyse),
}


def _add_study_settings(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="A TOML file of settings. Flags override it."
    )
    _add_settings(parser, _STUDY)
    _add_settings(parser.add_argument_group("loading the model"), _MACHINE)


def _add_settings(parser: Any, names: Iterable[str]) -> None:
    """One flag for each setting. Values stay text, for pydantic to read as it does a file's."""
    for name in names:
        field = Settings.model_fields[name]
        text = field.description or ""
        if field.default or field.annotation is int:
            text = f"{text.removesuffix('.')} (default: {field.default})."
        how: dict[str, Any] = {"metavar": _METAVARS.get(name)}
        if field.annotation is bool:
            how = {"action": BooleanOptionalAction}
        elif get_origin(field.annotation) is dict:
            how = {"nargs": "+", "action": _Pairs, "metavar": "KEY=VALUE"}
        elif get_origin(field.annotation) is tuple:
            how |= {"nargs": "+", "action": "extend"}
        parser.add_argument(f"--{name.replace('_', '-')}", help=text, default=SUPPRESS, **how)


class _Pairs(Action):
    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, flag: str | None = None
    ) -> None:
        if bare := [value for value in values if "=" not in value]:
            parser.error(f"{flag} takes KEY=VALUE, not {bare[0]!r}")
        pairs = dict(value.split("=", 1) for value in values)
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | pairs)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)
