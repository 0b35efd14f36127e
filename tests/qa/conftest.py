import numpy as np
import pytest

from anchorlens.qa.spans import reader
from anchorlens.qa.text.words import split_words


@pytest.fixture
def no_reader(monkeypatch):
    """Fail if the extractive model is asked for."""
    monkeypatch.setattr(reader, "read_responses", lambda *_: pytest.fail("It loaded the reader."))


@pytest.fixture
def flat_reader(monkeypatch):
    """Rate all words alike, so that a random model's babble needs no download."""

    def read(questions, responses):
        spans = [[(word.start, word.end) for word in split_words(text)] for text in responses]
        return [reader.SpanLogits(s, np.zeros(len(s)), np.zeros(len(s))) for s in spans]

    monkeypatch.setattr(reader, "read_responses", read)
