"""The command line. It imports torch and pandas only after the arguments have been parsed."""

import io
import os
import sys
from collections.abc import Sequence

from anchorlens.cli import commands
from anchorlens.cli.parser import parse_arguments
from anchorlens.errors import AnchorlensError
from anchorlens.qa.printing import printable_lines

# A shell reports a program that a signal ended as 128 plus the number of that signal.
_SIGINT_STATUS, _SIGPIPE_STATUS = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe may default to a code page, which lacks the summary's Δ and most of a user's text.
        sys.stdout.reconfigure(encoding="utf-8")
    command, arguments = parse_arguments(argv)
    try:
        getattr(commands, command)(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Python flushes stdout again as it exits,
        # which would raise the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGPIPE_STATUS
    except AnchorlensError as error:
        print(printable_lines(f"anchorlens: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resume = " The same command resumes it." if command == "study" else ""
        print(f"\nanchorlens: Stopped.{resume}", file=sys.stderr)
        return _SIGINT_STATUS
    return 0
