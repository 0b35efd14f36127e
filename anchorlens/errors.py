"""The error that anchorlens raises for anything that its caller can put right."""


class AnchorlensError(ValueError):
    """Bad input or settings. The message names the cause; the command line prints only that."""
