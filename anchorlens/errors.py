"""The error that anchorlens raises for anything that its caller can put right."""


class AnchorlensError(ValueError):
    """Bad input or settings. The message names the cause; the command line prints only that."""


def out_of_memory(error: BaseException) -> bool:
    """Whether an error says that an allocation failed, on any device."""
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
