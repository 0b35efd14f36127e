"""Seeded choices among rows: the split, samples and donors.

Each comes from a hash of what a row holds, so none depends on the order or the sharding of rows.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.cluster.hierarchy import DisjointSet

from anchorlens.arguments import instance, integer, number
from anchorlens.errors import AnchorlensError

# A row looks at this many possible donors, so that the time does not grow with the pool.
DONOR_CANDIDATES = 64
# Subjects and questions may join this many passages, or a quarter of all if that is more.
MOST_PASSAGES = 20

LinkKey = tuple[int, str]


def split_by_subject(table: pd.DataFrame, seed: int = 0, test_share: float = 0.5) -> pd.DataFrame:
    """Divide rows into train and test so that the two share no passage, subject or question.

    Rows are linked by `context`, `question`, `subject_id` and `subject` (or else the text of
    `subject_spans`), ignoring case and spacing. A linked group goes to one side by a hash of its
    passage, or else of its subject. So a subject falls on the same side in every data set without
    passages, and adding rows moves no earlier row unless a new one joins two groups.

    Common subjects such as "the city" can chain most passages of a large set together, which would
    leave one side almost empty. Rows with a passage are then linked by that alone.

    Args:
        table: Rows with at least a `question`.
        seed: Chooses the split.
        test_share: The expected share of groups that go to test.

    Returns:
        The columns `group` and `split`, with the index of `table`.

    Raises:
        AnchorlensError: If `test_share` is not between 0 and 1.

    Example:
        >>> rows = pd.DataFrame({"question": ["Capital?", "Currency?"], "subject": "Peru"})
        >>> al.pathways.split_by_subject(rows)["group"].tolist()
        ['peru', 'peru']
    """
    instance(table, "table", pd.DataFrame, "Give the rows as a DataFrame.")
    seed = integer(seed, "seed")
    if not 0 < number(test_share, "test_share") < 1:
        raise AnchorlensError(f"The test share must lie between 0 and 1, not {test_share}.")
    keys = [_keys(row) for row in _records(table)]
    groups = _groups(keys)
    passages = {row[0]: group for row, group in zip(keys, groups, strict=True) if row[0][0] < 0}
    if max(Counter(passages.values()).values(), default=0) > max(MOST_PASSAGES, len(passages) / 4):
        groups = _groups([row[:1] if row[0] in passages else row for row in keys])
    split = np.where(hash_uniform(groups, f"split {seed}") < test_share, "test", "train")
    return pd.DataFrame({"group": groups, "split": split}, index=table.index)


def choose_donors(rows: pd.DataFrame, pool: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Choose the questions whose words are swapped in by token patching.

    A donor has another subject, and other relation words where the pool offers them.

    Args:
        rows: The rows to patch, with `id`, `question` and `group`.
        pool: The rows to choose from, with the same columns.
        seed: Chooses among the donors that suit equally well.

    Returns:
        A row of `pool` for each of `rows`.

    Example:
        >>> rows = pd.DataFrame({"id": ["a", "b"], "question": ["Peru?", "Chad?"], "group": [1, 2]})
        >>> al.pathways.choose_donors(rows, rows)["id"].tolist()
        ['b', 'a']
    """
    # The pool is put in a random order, and each row looks at a stretch of it from a random start.
    places = hash_uniform(pool["id"], f"donor {seed}")
    pool = pool.iloc[np.argsort(places)]
    starts = np.searchsorted(np.sort(places), hash_uniform(rows["id"], f"recipient {seed}"))
    offered = _records(pool)
    chosen = []
    for row, start in zip(_records(rows), starts, strict=True):
        nearby = (start + np.arange(min(len(pool), DONOR_CANDIDATES))) % len(pool)
        suitability = [_suitability(row, offered[index]) for index in nearby]
        chosen.append(nearby[suitability.index(max(suitability))])
    return pool.iloc[chosen]


def hash_uniform(names: Iterable[str], salt: str) -> Float[np.ndarray, " name"]:
    """A number in [0, 1) for each name, which depends on nothing but that name and `salt`."""
    digests = (hashlib.blake2b(f"{salt}\n{name}".encode(), digest_size=6) for name in names)
    return np.array([int.from_bytes(digest.digest()) for digest in digests], float) / 2**48


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    names = ["id", "question", "group", "subject", "subject_id", "subject_spans", "relation_spans"]
    return table.filter(items=[*names, "context"]).to_dict("records")


def _keys(row: dict[str, Any]) -> list[LinkKey]:
    """What links a row to others, ranked by how well each names a group. Passages rank below 0."""
    passage = _plain(row.get("context"))
    digest = hashlib.blake2b(passage.encode(), digest_size=8).hexdigest()
    subject = _plain(row.get("subject")) or words_at(row, "subject_spans")
    named = [passage and f"passage {digest}", subject, _plain(row.get("subject_id"))]
    return [*((i, text) for i, text in enumerate(named, -1) if text), (2, _plain(row["question"]))]


def _groups(keys: list[list[LinkKey]]) -> list[str]:
    """Each row's group, which is named by the best key of all the rows that are linked to it."""
    linked = DisjointSet(key for row in keys for key in row)
    for first, *others in keys:
        for other in others:
            linked.merge(first, other)
    names = {linked[first := min(subset)]: first[1] for subset in linked.subsets()}
    return [names[linked[row[0]]] for row in keys]


def _suitability(row: dict[str, Any], donor: dict[str, Any]) -> tuple[bool, bool, bool]:
    relation = words_at(donor, "relation_spans")
    return (
        donor["group"] != row["group"],
        bool(words_at(donor, "subject_spans")),
        relation not in ("", words_at(row, "relation_spans")),
    )


def words_at(row: dict[str, Any], column: str) -> str:
    """The words of a row's question that a column of spans names, in lower case."""
    spans = row.get(column, ())
    if not np.iterable(spans):
        return ""
    return _plain(" ".join(row["question"][start:end] for start, end in spans))


def _plain(text: Any) -> str:
    return "" if pd.isna(text) else " ".join(str(text).casefold().split())
