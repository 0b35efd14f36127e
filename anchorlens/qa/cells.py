"""What one cell of a question file means, in whichever way it was written."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.errors import AnchorlensError

Row = dict[str, Any]

_LABELS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "correct", "right"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "incorrect", "wrong"], False),
}
_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ANSWER_KEYS = ("value", "text", "answer", "aliases")


def is_missing(cell: Any) -> bool:
    """Whether a cell is null. No text is: "None" is an answer."""
    return (
        cell is None
        or cell is pd.NA
        or cell is pd.NaT
        or (isinstance(cell, float) and cell != cell)
    )


def as_text(cell: Any) -> str:
    """A cell as text. A column with gaps turns 1984 into 1984.0, which is undone."""
    if is_missing(cell):
        return ""
    if isinstance(cell, list | dict | np.ndarray):
        raise AnchorlensError(f"{str(cell)[:60]} is not text")
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    # JSON can hold half of a surrogate pair, which neither Arrow nor a tokenizer accepts.
    return re.sub("[\ud800-\udfff]", "\ufffd", str(cell))


def as_name(cell: Any) -> str:
    """A cell as text without padding, its accents composed as a model has mostly seen them."""
    return unicodedata.normalize("NFC", as_text(cell).strip())


def as_aliases(cell: Any) -> list[str]:
    """The gold answers in a text, a list or a struct, or in a list or struct written as text."""
    if isinstance(cell, str):
        cell = _unpack(cell.strip())
    return list(dict.fromkeys(alias for alias in _flatten(cell) if alias and alias != "<unk>"))


def _flatten(cell: Any) -> list[str]:
    if isinstance(cell, Mapping):
        known = {str(key).strip().lower(): value for key, value in cell.items()}
        if cell and not known.keys() & _ANSWER_KEYS:
            raise AnchorlensError(f"an answer needs one of the keys {', '.join(_ANSWER_KEYS)}")
        cell = [known.get(key) for key in _ANSWER_KEYS]
    if isinstance(cell, list | tuple | np.ndarray):
        return [alias for part in cell for alias in _flatten(part)]
    if isinstance(cell, bool | np.bool_):
        return ["yes", "true"] if cell else ["no", "false"]
    return [" ".join(as_name(cell).split())]


def _unpack(text: str) -> Any:
    if not re.match(r"""[\[{]\s*['"\d\[\]{]""", text):
        return text.split("|")
    try:
        return json.loads(text, parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        pass
    # NumPy prints a list with no commas, and Python would read that as one long string.
    if re.fullmatch(rf"\[\s*+(?:(?:{_QUOTED})[\s,]*+)+\]", text):
        return [_literal(item) for item in re.findall(_QUOTED, text)]
    return _literal(text) if re.match(r"""[\[{]+\s*['"]""", text) else text


def _literal(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise AnchorlensError(f'write {text[:60]!r} as a JSON list, like ["a", "b"]') from None


def as_label(cell: Any) -> bool | None:
    """Right, wrong, or None where the cell is blank."""
    text = as_text(cell).strip().lower()
    if text not in _LABELS and text not in _BLANKS:
        raise AnchorlensError(f"{cell!r} is neither true nor false")
    return _LABELS.get(text)


def is_label(cell: Any) -> bool:
    """Whether a cell could be a label rather than an answer."""
    return is_missing(cell) or str(cell).strip().lower() in _LABELS.keys() | _BLANKS


def as_reason(cell: Any) -> str | None:
    """Why a row is excluded, from a column of reasons or of yes and no. None if it is not."""
    if not is_label(cell):
        return as_name(cell)
    return "marked as excluded" if as_label(cell) else None


def as_number(cell: Any) -> float | None:
    """A finite number, with or without separators of thousands, or None where it is blank."""
    text = as_text(cell).strip()
    if text.lower() in _BLANKS:
        return None
    if re.fullmatch(r"[1-9]\d{0,2}([,\s'’]\d{3})+(\.\d+)?", text):
        text = re.sub(r"[^\d.]", "", text)
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise AnchorlensError(f"write {cell!r} as a plain number, like 1234.5")


def check_points(column: Sequence[Any]) -> None:
    """Refuse numbers such as 88 and 1.200, where the point may well mark thousands."""
    texts = [cell.strip() for cell in column if isinstance(cell, str)]
    pointed = [text for text in texts if "." in text]
    is_grouped = all(re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text) for text in pointed)
    if pointed and is_grouped and any(map(str.isdigit, texts)):
        raise AnchorlensError(
            f"The point in {pointed[0]} is ambiguous. Write it as in 1200 or 1.2."
        )


def as_spans(cell: Any) -> list[tuple[int, int]] | str | None:
    """Character spans from a pair or a list of pairs; other text is the span's own words."""
    if isinstance(cell, list | tuple | np.ndarray):
        cell = str([np.asarray(part).tolist() for part in cell]).replace("'", "")
    text = as_text(cell).strip()
    if not re.fullmatch(r"[\[(][-\d\s,.()\[\]]*[\])]", text):
        return text or None
    ends = [int(end) for end in re.findall(r"(-?\d+)(?:\.0)?", text)]
    if len(ends) % 2:
        raise AnchorlensError(f"{text[:60]} is not a list of [start, end] pairs")
    return list(zip(ends[::2], ends[1::2], strict=True)) or None
