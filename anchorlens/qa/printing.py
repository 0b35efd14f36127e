"""Text from a user's files, made safe to print."""


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that it cannot rewrite a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """As `printable`, for text whose line breaks are meant."""
    return "\n".join(map(printable, text.split("\n")))
