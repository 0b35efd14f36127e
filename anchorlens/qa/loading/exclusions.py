"""The reasons to exclude a row that can be seen in its own cells."""

from anchorlens.qa.loading.cells import Row
from anchorlens.qa.text.words import has_words

#: Far above any factual question or answer, and low enough that no one row can stall a run.
MAX_CHARACTERS = 20_000
#: The same for a passage, which may be a whole article.
MAX_PASSAGE_CHARACTERS = 200_000


def question_problem(row: Row, loading: bool = False) -> str | None:
    """Why a row's question cannot be used.

    Args:
        row: A row with a `question`.
        loading: Whether the row is being loaded. Only then can it be a spreadsheet's row of totals.
            Otherwise it is about to be asked, so its question needs words and a bounded length.
    """
    question = row["question"] or ""
    is_empty = not question if loading else not has_words(question)
    if is_empty:
        return "empty question"
    if loading and question.lower().removesuffix(":") in ("total", "totals", "grand total"):
        return "row of totals"
    if not loading and len(question) > MAX_CHARACTERS:
        return "question too long"
    if not loading and len(str(row.get("context") or "")) > MAX_PASSAGE_CHARACTERS:
        return "passage too long"
    return "empty subject" if row.get("subject") == "" and not row.get("subject_spans") else None


def gold_problem(row: Row) -> str | None:
    """Why a response to a row could not be graded."""
    can_be_graded = row.get("correct") is not None or any(map(has_words, row["aliases"]))
    return None if can_be_graded else "no gold answer"


def response_problem(row: Row) -> str | None:
    """Why a row's response cannot be used."""
    if len(row["response"]) > MAX_CHARACTERS:
        return "response too long"
    return None if has_words(row["response"]) else "empty response"
