"""The arguments of each command. Each field of `Settings` becomes a flag.

This is plain argparse, because the libraries that make flags from a pydantic model read other
forms than the documented ones. tyro takes `--columns a=b c=d` as one key and its value.
pydantic-settings refuses `--skip a b`, and splits a file name at its commas.
"""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_origin

from anchorlens.qa.printing import printable
from anchorlens.study.settings import ANALYSES, EXPERIMENTS, ModelOptions, Settings

_FIELDS = Settings.model_fields
_DICT_SETTINGS = {name for name, field in _FIELDS.items() if get_origin(field.annotation) is dict}
_METAVARS = {"data": "NAME_OR_FILE", "out": "DIR", "skip": "EXPERIMENT", "limit": "N"}


def parse_arguments(argv: Sequence[str] | None) -> tuple[str, dict[str, Any]]:
    """The command's name and its arguments.

    A flag that was not given is left out, so that it does not override the settings file.
    """
    parser = _make_parser()
    parsed, unknown = parser.parse_known_args(argv)
    if unknown:
        # A shell pattern can expand to file names with control characters in them.
        parser.error(f"unrecognized arguments: {printable(' '.join(unknown))}")
    arguments = vars(parsed)
    for name in _DICT_SETTINGS & arguments.keys():
        arguments[name] = dict(arguments[name])
    if "prompt" in arguments:
        # Most templates need a line break, which is awkward to type in a shell.
        arguments["prompt"] = arguments["prompt"].replace(r"\n", "\n")
    return arguments.pop("command"), arguments


def _make_parser() -> ArgumentParser:
    about = "Find what a model's sense of being right hangs on, and detect its errors."
    parser = ArgumentParser(prog="anchorlens", description=about)
    parser.add_argument("--version", action="version", version=version("anchorlens"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_arguments) in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, argument_default=SUPPRESS, allow_abbrev=False
        )
        add_arguments(command)
    return parser


def _study_arguments(parser: ArgumentParser) -> None:
    _add_study_settings(parser)
    add = parser.add_argument
    add("--dry-run", action="store_true", help="State memory, disk and work, and stop.")
    add("--quiet", action="store_true", help="Show no progress.")


def _preview_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--rows", type=_positive_int, help="How many rows to show (default: 5).")
    add("--answers", action="store_true", help="Load the model and answer them.")
    _add_study_settings(parser)


def _report_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="Run folders.")
    default = "the run's own report, or for several runs report.html"
    add("--out", type=Path, metavar="FILE", help=f"Where to write (default: {default}).")
    add("--depth", action="store_true", help="Relative depth on the x axis.")


def _score_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    where = "A run folder, or a detector's. Without it, a detector is fitted for --model."
    add("folder", nargs="?", metavar="DIR", help=where)
    one_of = parser.add_mutually_exclusive_group(required=True).add_argument
    one_of("--data", metavar="FILE", help="Questions, with or without responses.")
    one_of("--question", nargs="+", action="extend", metavar="TEXT", help="Questions to answer.")
    add("--out", type=Path, metavar="FILE", help="A .csv, .tsv, .json, .jsonl or .parquet file.")
    add("--dataset", help="Whose detector to use (default: the run's first).")
    rate = "Mark which answers to give so that at most this share of them is wrong, such as 0.1."
    add("--max-error", type=float, metavar="RATE", help=rate)
    add("--model", help="The model. With DIR, it is needed only if the model has moved.")
    add("--save", type=Path, metavar="DIR", help="Keep the detector in this new or empty folder.")
    quick = "Skip the knockout, and score from the passes in which the model answers."
    add("--no-pathway", dest="pathway", action="store_false", help=quick)
    _add_settings(parser, ["columns"])


def _analyse_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="A run folder.")
    add("--redo", nargs="+", choices=ANALYSES, help="What to compute again (default: all three).")


_COMMANDS = {
    "study": ("Ask a model questions, run the experiments and write a report.", _study_arguments),
    "preview": ("Show the prompt and anchors of a few rows, before a run.", _preview_arguments),
    "report": ("Write one report of several runs, with a panel for each.", _report_arguments),
    "score": ("Answer questions, and say how far to trust each answer.", _score_arguments),
    "analyse": ("Redo a run's analysis from its shards, without the model.", _analyse_arguments),
}


def _add_study_settings(parser: ArgumentParser) -> None:
    text = "A TOML file of settings. Flags override it."
    parser.add_argument("--config", type=Path, metavar="FILE", help=text)
    _add_settings(parser, [name for name in _FIELDS if name not in ModelOptions.model_fields])


def _add_settings(parser: ArgumentParser, names: Iterable[str]) -> None:
    """Add a flag for each of these settings, and for each setting that loads the model.

    A flag's value stays text. pydantic converts and checks it, as it does a value from a file.
    """
    loading = parser.add_argument_group("loading the model")
    for name in (*names, *ModelOptions.model_fields):
        field = _FIELDS[name]
        options: dict[str, Any] = {"metavar": _METAVARS.get(name)}
        if field.annotation is bool:
            options = {"action": BooleanOptionalAction}
        elif name in _DICT_SETTINGS:
            options = {"nargs": "+", "action": "extend", "type": _key_value, "metavar": "KEY=VALUE"}
        elif get_origin(field.annotation) is tuple:
            options |= {"nargs": "+", "action": "extend"}
        text = field.description or ""
        if name == "skip":
            text += f" Choose from {', '.join(EXPERIMENTS)}."
        elif type(field.default) in (str, int, float):
            text = f"{text.removesuffix('.')} (default: {field.default})."
        group = loading if name in ModelOptions.model_fields else parser
        group.add_argument(f"--{name.replace('_', '-')}", help=text, **options)


def _key_value(text: str) -> list[str]:
    if "=" not in text:
        raise ArgumentTypeError(f"takes KEY=VALUE, not {text!r}")
    return text.split("=", 1)


def _positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)
