"""What one cell of a question file means, in whichever way it was written."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime, time
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.errors import AnchorlensError

Row = dict[str, Any]

#: Parses JSON, and keeps its numbers as they were typed.
JSON_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None)

_LABELS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "correct", "right"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "incorrect", "wrong"], False),
}
_SHEET_ERRORS = {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
_BLANKS = {"", "na", "n/a", "nan", "null", "none", "-", *_SHEET_ERRORS}
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ANSWER_KEYS = ("value", "text", "answer", "aliases")
_PASSAGE_KEYS = ("sentences", "text", "content", "contexts", "passage_text", "paragraph_text")
# The ways in which a worked solution marks its result, as in GSM8K and MATH.
_MARKED_RESULTS = (
    re.compile(r"####[ \t]*+([^#\s].*)"),
    re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"),
)
_STATED_RESULT = re.compile(
    r"(?i)[.\n] *+(?:\w++,? )?(?:the )?(?:final )?answer(?: is\b:?|:) *+(.+?)\.?$"
)


def is_missing(cell: Any) -> bool:
    """Whether a cell is null. No text is: "None" is an answer."""
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or cell is pd.NA or cell is pd.NaT


def is_blank(cell: Any) -> bool:
    """Whether a cell is null or only spaces."""
    return not cell.strip() if isinstance(cell, str) else is_missing(cell)


def is_list(cell: Any) -> bool:
    """Whether a cell holds several values in order."""
    return isinstance(cell, list | tuple | np.ndarray)


def is_filled(cell: Any) -> bool:
    """Whether a cell is neither blank nor an empty list."""
    return len(cell) > 0 if is_list(cell) else not is_blank(cell)


def as_text(cell: Any) -> str:
    """A cell as text. A column with gaps turns 1984 into 1984.0, which is undone."""
    if isinstance(cell, str) and cell.isascii():  # Most cells are, and need no more checks.
        return str(cell)
    if is_missing(cell):
        return ""
    if isinstance(cell, list | dict | np.ndarray):
        raise AnchorlensError(f"{str(cell)[:60]} is not text")
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    # JSON can hold half of a surrogate pair, which neither Arrow nor a tokenizer accepts.
    return re.sub("[\ud800-\udfff]", "\ufffd", str(cell))


def as_clean_text(cell: Any) -> str:
    """A cell as text without padding, in the Unicode form (NFC) that models have mostly seen."""
    return unicodedata.normalize("NFC", as_text(cell).strip())


def as_line(cell: Any) -> str:
    """A cell as `as_clean_text` gives it, with single spaces for all line breaks and gaps."""
    return " ".join(as_clean_text(cell).split())


def as_aliases(cell: Any, several: bool = False) -> list[str]:
    """The gold answers in a text, a list or a struct, or in a list or struct written as text.

    A bar separates answers in a text. With `several`, which is for a column with a plural name,
    semicolons and line breaks do so too.
    """
    if isinstance(cell := unpack(cell), str):
        cell = _final_result(cell, several) or _split_aliases(cell, several)
    found = dict.fromkeys(_flat_aliases(cell))
    return [alias for alias in found if alias.lower() not in ("", "<unk>", *_SHEET_ERRORS)]


def _final_result(text: str, several: bool) -> str | None:
    """The result of a worked solution. Among `several` answers, "the answer is" marks none."""
    patterns = _MARKED_RESULTS if several else (*_MARKED_RESULTS, _STATED_RESULT)
    return next((found[-1] for pattern in patterns if (found := pattern.findall(text))), None)


def _split_aliases(text: str, several: bool) -> list[str]:
    parts = text.split("|")
    if len(parts) == 1 and several:
        return re.split(r"(?<!&amp);|\n", text)
    # The bars in |x| and P(A|B) are mathematics.
    is_formula = not parts[0] or (parts[0].count("(") > parts[0].count(")") and ")" in parts[-1])
    return [text] if is_formula else parts


def _flat_aliases(cell: Any) -> list[str]:
    if isinstance(cell, Mapping):
        known = lower_keys(cell)
        if cell and not known.keys() & _ANSWER_KEYS:
            raise AnchorlensError(f"an answer needs one of the keys {', '.join(_ANSWER_KEYS)}")
        cell = [known.get(key) for key in _ANSWER_KEYS]
    if is_list(cell):
        return [alias for part in cell for alias in _flat_aliases(part)]
    if isinstance(cell, bool | np.bool_):
        return ["yes", "true"] if cell else ["no", "false"]
    return [as_line(cell)]


def lower_keys(struct: Mapping[Any, Any]) -> Row:
    """A struct with its keys in lower case."""
    return {str(key).strip().lower(): value for key, value in struct.items()}


def transposed(lists: Mapping[str, Any]) -> list[Row]:
    """A struct for each position in some parallel lists."""
    if len({len(part) for part in lists.values()}) > 1:
        raise AnchorlensError(f"the lists {', '.join(lists)} differ in length")
    return [dict(zip(lists, items, strict=True)) for items in zip(*lists.values(), strict=True)]


def unpack(cell: Any) -> Any:
    """A list or struct that JSON, Python or NumPy wrote as text. Other cells stay as they are."""
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{", "('", '("')):
        return cell.strip() if isinstance(cell, str) else cell
    with suppress(ValueError, RecursionError):
        return JSON_DECODER.decode(text)
    # NumPy prints a list with no commas, and Python would read that as one long string.
    if re.fullmatch(rf"[\[(]\s*+(?:(?:{_QUOTED})[\s,]*+)+[\])]", text):
        return [_literal(item) for item in re.findall(_QUOTED, text)]
    if re.fullmatch(r"\[\s*+[-+−]?[$.]?\d[-+−\d\s.,/eE$%]*+\]", text):
        # The comma in 1,000 separates no items.
        numbers = re.findall(r"[^\s,]+(?:,\d{3}\b[^\s,]*)*", text[1:-1].replace("−", "-"))
        return [number.rstrip(".") for number in numbers]
    if not re.match(r"""[\[{]+\s*['"]|\[(True|False)\]""", text):
        return text
    # NumPy writes a struct's list as array([...], dtype=object), and structs as {...} {...}.
    marks = rf"({_QUOTED})|(\}})\s+(?=\{{)|array(?=\()|,\s*dtype=\w+"
    return _literal(re.sub(marks, lambda match: match[1] or ("}," if match[2] else ""), text))


def _literal(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise AnchorlensError(f'write {text[:60]!r} as a JSON list, like ["a", "b"]') from None


def as_passage(cell: Any) -> str | None:
    """A passage from a text, or from a list of paragraphs that may have titles."""
    if isinstance(cell, str) and re.match(r"""\s*[\[{]+\s*['"]""", cell):
        with suppress(AnchorlensError):
            cell = unpack(cell)
    return _passage(cell) or None


def _passage(cell: Any) -> str:
    if isinstance(cell, Mapping):
        parts = lower_keys(cell)
        if not (key := next((key for key in _PASSAGE_KEYS if key in parts), None)):
            raise AnchorlensError(f"a passage needs one of the keys {', '.join(_PASSAGE_KEYS)}")
        title, text = parts.get("title", ""), parts[key]
        if is_list(title) and is_list(text):
            return "\n\n".join(map(_with_title, title, text))
        return _with_title(title, text) if isinstance(title, str) and title else _passage(text)
    if not is_list(cell):
        return as_clean_text(cell)
    if len(cell) == 2 and isinstance(cell[0], str) and is_list(cell[1]):
        return _with_title(*cell)  # HotpotQA's own files hold [title, sentences].
    return "\n\n".join(filter(None, map(_passage, cell)))


def _with_title(title: Any, text: Any) -> str:
    return (
        f"{as_clean_text(title)}: {' '.join(map(as_clean_text, text if is_list(text) else [text]))}"
    )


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
        return as_clean_text(cell)
    return "marked as excluded" if as_label(cell) else None


def as_number(cell: Any, decimal_mark: str = ".") -> float | None:
    """A finite number, or None where it is blank. `decimal_mark` settles 1,200 and 1.200."""
    text = as_text(cell).strip()
    if text.lower() in _BLANKS:
        return None
    values = _number_values(text)
    if not values:
        raise AnchorlensError(f"write {cell!r} as a plain number, like 1234.5")
    return values.get(decimal_mark if isinstance(cell, str) else ".", min(values.values()))


def _number_values(text: str) -> dict[str, float]:
    """The values of a text, by the decimal mark under which it is a number."""
    if text.isdecimal() and len(text) < 20:  # The usual case, and too short to overflow.
        return dict.fromkeys(".,", float(text))
    values, text = {}, text.replace("．", ".").replace("，", ",")
    for mark, thousands in (".,", ",."):
        is_grouped = re.fullmatch(rf"[1-9]\d{{0,2}}([{thousands}\s'’]\d{{3}})+([{mark}]\d+)?", text)
        plain = re.sub(rf"[^\d{mark}]", "", text) if is_grouped else text
        with suppress(ValueError):
            if thousands not in plain and math.isfinite(number := float(plain.replace(",", "."))):
                values[mark] = number
    return values


def find_decimal_mark(texts: Collection[str]) -> str:
    """The decimal mark of a column. Refuses 88 beside 1.200, where the point may mark thousands."""
    values_of = {text: _number_values(text) for text in texts}
    certain = {mark for values in values_of.values() if len(values) == 1 for mark in values}
    if len(certain) == 1:
        return certain.pop()
    for text, values in values_of.items():
        is_doubtful = certain or ("." in text and any(map(str.isdigit, texts)))
        if is_doubtful and len(set(values.values())) > 1:
            raise AnchorlensError(f"The number {text} is ambiguous. Write it as in 1200 or 1.2.")
    return "."


def as_spans(cell: Any) -> list[tuple[int, int]] | str | None:
    """Character spans from a pair or a list of pairs; other text is the span's own words."""
    if is_list(cell):
        cell = str([np.asarray(part).tolist() for part in cell]).replace("'", "")
    text = as_text(cell).strip()
    if not re.fullmatch(r"[\[(][-\d\s,.()\[\]]*[\])]", text):
        return text or None
    ends = [int(end) for end in re.findall(r"(-?\d+)(?:\.0)?", text)]
    if len(ends) % 2:
        raise AnchorlensError(f"{text[:60]} is not a list of [start, end] pairs")
    return list(zip(ends[::2], ends[1::2], strict=True)) or None
