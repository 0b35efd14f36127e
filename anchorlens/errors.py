"""The error that anchorlens raises for anything that its caller can put right."""

from collections.abc import Iterator
from contextlib import contextmanager

# Other libraries may put a whole state dict or a list of all their classes on one line.
_LONGEST_SUMMARY = 300


class AnchorlensError(ValueError):
    """Bad input or settings. The message names the cause; the command line prints only that.

    Example:
        >>> try:
        ...     batch.mask("verb")
        ... except al.AnchorlensError as error:
        ...     print(error)
        Unknown anchor 'verb'. This batch has: all, bos, prompt, question, subject, ...
    """


def out_of_memory(error: BaseException) -> bool:
    """Whether an error says that an allocation failed, on any device."""
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return said or _is_memory_error(error)


def _is_memory_error(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def error_summary(error: BaseException) -> str:
    """The first line of another library's error message."""
    return str(error).strip().partition("\n")[0][:_LONGEST_SUMMARY]


@contextmanager
def reraised_as(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn errors of these kinds into an `AnchorlensError` that starts with `problem`.

    Running out of memory is not the caller's mistake, so that error passes unchanged.
    """
    try:
        yield
    except kinds as error:
        if _is_memory_error(error):
            raise
        raise AnchorlensError(f"{problem}: {error_summary(error)}") from error
