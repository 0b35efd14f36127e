"""A response without the Markdown, LaTeX and tags that chat models put around their words."""

import re

_REWRITES = [
    (re.compile(pattern), plain)
    for pattern, plain in [
        (r"(?i)<answer>\s*", "\nAnswer: "),
        (r"(?i)</answer>", "\n"),
        (r"(?<![\w*)])(\*{1,3}|_{1,2})(?=[^\s*_])([^*_\n]{1,300})(?<=\S)\1(?![\w*(])", r"\2"),
        (r"`+|\\(?=[$%])", ""),
        (r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]{0,80})\}", r"\1"),
        (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3}(?!\d))", ","),
    ]
]


def without_markup(text: str) -> str:
    """The text as it would be read aloud. The stars of "2*3*4" and a blank "____" stay."""
    for pattern, plain in _REWRITES:
        text = pattern.sub(plain, text)
    return text
