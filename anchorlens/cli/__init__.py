"""The command line. Nothing heavy is imported until the arguments have been understood."""

import io
import os
import sys
from collections.abc import Sequence

from anchorlens.cli import commands
from anchorlens.cli.parser import make_parser
from anchorlens.errors import AnchorlensError
from anchorlens.qa.printing import printable, printable_lines


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe may default to a code page, which lacks the summary's Δ and most of a user's text.
        sys.stdout.reconfigure(encoding="utf-8")
    parser = make_parser()
    parsed, unknown = parser.parse_known_args(argv)
    if unknown:
        # A shell pattern can expand to file names, which argparse would print as they are.
        parser.error(f"unrecognized arguments: {printable(' '.join(unknown))}")
    arguments = vars(parsed)
    command = arguments.pop("command")
    try:
        getattr(commands, command)(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except AnchorlensError as error:
        print(printable_lines(f"anchorlens: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resume = " The same command resumes it." if command == "study" else ""
        print(f"\nanchorlens: Stopped.{resume}", file=sys.stderr)
        return 130
    return 0
