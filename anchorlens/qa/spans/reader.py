"""The reader: a small extractive QA model that scores where a response's answer starts and ends."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from safetensors import SafetensorError
from transformers import AutoModelForQuestionAnswering, AutoTokenizer
from transformers.utils import has_file

from anchorlens.engine import fast_products
from anchorlens.engine.settings import progress_bar
from anchorlens.errors import AnchorlensError
from anchorlens.models import default_device
from anchorlens.tokens.spans import Span

READER = "distilbert/distilbert-base-cased-distilled-squad"
_FILES = ("model.safetensors", "config.json", "tokenizer.json")
# The model reads this many tokens of a question and response. An answer usually comes early.
_MAX_TOKENS = 256
# The padded tokens in one batch. It must hold at least one row of the greatest length.
_BATCH_TOKENS = 1024


class SpanLogits(NamedTuple):
    """For each token of a response, its characters and its logits as the answer's start and end."""

    offsets: list[Span]
    starts: Float[np.ndarray, " token"]
    ends: Float[np.ndarray, " token"]


def check_reader() -> None:
    """Make sure that the span model is in the cache or can be fetched. Nothing is downloaded.

    Raises:
        AnchorlensError: If it is neither.
    """
    try:
        found = all(
            has_file(READER, name, local_files_only=True) or has_file(READER, name)
            for name in _FILES
        )
    # The hub client and its HTTP library share no error class.
    except Exception as error:
        raise _unavailable("is not in the cache and cannot be fetched") from error
    if not found:
        raise _unavailable("is not in the cache and cannot be fetched")


def read_responses(questions: Sequence[str], responses: Sequence[str]) -> list[SpanLogits]:
    """Run the extractive model on each question and response, in batches of similar length."""
    tokenizer, model = _load()
    pairs = tokenizer(list(questions), list(responses), truncation=True, max_length=_MAX_TOKENS)
    results: dict[int, SpanLogits] = {}
    with torch.no_grad(), progress_bar("Finding answers", len(responses)) as bar:
        for rows in _batches([len(ids) for ids in pairs["input_ids"]]):
            ids = [pairs["input_ids"][row] for row in rows]
            inputs = tokenizer.pad({"input_ids": ids}, return_tensors="pt").to(model.device)
            with fast_products(model.device):
                output = model(**inputs)
            logits = torch.stack([output.start_logits, output.end_logits], dim=1).cpu().numpy()
            for row, (starts, ends) in zip(rows, logits, strict=True):
                pair = pairs[row]
                tokens = [i for i, part in enumerate(pair.sequence_ids) if part == 1]
                offsets = [pair.offsets[i] for i in tokens]
                results[row] = SpanLogits(offsets, starts[tokens], ends[tokens])
            bar.update(len(rows))
    return [results[row] for row in range(len(responses))]


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    rows = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    start = 0
    while start < len(rows):
        size = _BATCH_TOKENS // lengths[rows[start]]
        yield rows[start : start + size]
        start += size


@cache
def _load() -> tuple[Any, Any]:
    try:
        tokenizer = AutoTokenizer.from_pretrained(READER)
        model = AutoModelForQuestionAnswering.from_pretrained(READER, dtype=torch.float32)
    except (OSError, ValueError, SafetensorError) as error:
        raise _unavailable("could not be loaded") from error
    return tokenizer, model.to(default_device()).eval()


def _unavailable(cause: str) -> AnchorlensError:
    return AnchorlensError(
        f"Finding the answer in a sentence needs {READER} (260 MB), which {cause}. "
        f"Run `hf download {READER}` with a connection, or give an answer_span column."
    )
