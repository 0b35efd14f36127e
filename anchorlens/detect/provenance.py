"""Which model and prompt a detector belongs to."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from anchorlens import Example, encode
from anchorlens.errors import AnchorlensError
from anchorlens.models import describe, fingerprint, tokenizer_of
from anchorlens.qa import Prompt
from anchorlens.tokens.templates import CONTEXT, spaced


@dataclass(frozen=True)
class Provenance:
    """What a detector's inputs depend on, apart from the question.

    Attributes:
        model: The model's name, with `dtype`, for loading it again. Neither is compared.
        weights: A hash of the weights as they are used, so after any folding or centring.
        tokens: A hash of one whole tokenised prompt, which covers the tokenizer and chat template.
    """

    model: str
    dtype: str
    weights: str
    tokens: str

    @classmethod
    def of(cls, model: Any, prompt: Prompt) -> "Provenance":
        """That of a loaded model under a prompt."""
        info = describe(model)
        return cls(info.name, info.dtype, fingerprint(model), _token_hash(model, prompt))

    def check(self, model: Any, prompt: Prompt) -> None:
        """Refuse a model or prompt that would give the detector other activations."""
        if fingerprint(model) != self.weights:
            info = describe(model)
            raise AnchorlensError(
                f"This detector was fitted on {self.model} ({self.dtype}). {info.name} "
                f"({info.dtype}) has other weights, or processes them otherwise (folded LayerNorm, "
                "centring). Load the model as it was then, or fit a detector on this one."
            )
        if _token_hash(model, prompt) != self.tokens:
            raise AnchorlensError(
                "This detector was fitted under another template: the tokenizer, its chat template "
                "or its first token has changed. Restore it, or fit a new detector."
            )


def _token_hash(model: Any, prompt: Prompt) -> str:
    """Of a prompt and of tokens that the model might write after it. Saved detectors hold this."""
    tokenizer, question = tokenizer_of(model), Example("In what year was Łódź founded?")
    if CONTEXT in prompt.template.text:
        question = replace(question, context="Łódź is a city.")
    last = (question.question + prompt.template.around(tokenizer)[1])[-1]
    answer = spaced(last, "In 1423.")
    lead, both, alone = (
        tokenizer.encode(text, add_special_tokens=False) for text in (last, last + answer, answer)
    )
    tokens = encode(model, [question], template=prompt.template).tokens[0].tolist()
    tokens += both[len(lead) :] if both[: len(lead)] == lead else alone
    return hashlib.sha256(str(tokens).encode()).hexdigest()[:16]
