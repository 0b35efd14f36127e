"""The command line. Nothing heavy is imported until the arguments have been understood."""

import sys
from collections.abc import Sequence

from anchorlens.cli import commands
from anchorlens.cli.parser import make_parser
from anchorlens.errors import AnchorlensError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    arguments = vars(make_parser().parse_args(argv))
    command = arguments.pop("command")
    try:
        getattr(commands, command)(**arguments)
    except AnchorlensError as error:
        print(f"anchorlens: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resume = " The same command resumes it." if command == "study" else ""
        print(f"\nanchorlens: Stopped.{resume}", file=sys.stderr)
        return 130
    return 0
