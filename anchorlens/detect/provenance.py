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
    """Identifies the model and prompt that a detector was fitted with.

    Attributes:
        model: The model's name, for loading it again. It is not compared.
        dtype: The model's precision. It is not compared either.
        weights: A hash of the weights as they are used, so after any folding or centring.
        tokens: A hash of one tokenised prompt, which covers the tokenizer and the chat template.

    Example:
        >>> prompt = al.qa.Prompt(al.Template("Q: {question} A:"))
        >>> provenance = al.detect.Provenance.of(model, prompt)
        >>> provenance.check(model, al.qa.Prompt(al.Template("{question}")))
        Traceback (most recent call last):
        anchorlens.errors.AnchorlensError: This detector was fitted under another template...
    """

    model: str
    dtype: str
    weights: str
    tokens: str

    @classmethod
    def of(cls, model: Any, prompt: Prompt) -> "Provenance":
        """Returns the provenance of a loaded `model` under a `prompt`."""
        info = describe(model)
        return cls(info.name, info.dtype, fingerprint(model), _token_hash(model, prompt))

    def check(self, model: Any, prompt: Prompt) -> None:
        """Raise `AnchorlensError` if `model` or `prompt` would give other activations."""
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
    """A hash of the tokens of a sample prompt and answer.

    Saved detectors hold this hash, so neither the sample nor its tokenisation may change.
    """
    tokenizer, question = tokenizer_of(model), Example("In what year was Łódź founded?")
    if CONTEXT in prompt.template.text:
        question = replace(question, context="Łódź is a city.")
    tokens = encode(model, [question], template=prompt.template).tokens[0].tolist()
    # The answer is tokenised as it would follow the prompt's last character, unless the two merge.
    last = (question.question + prompt.template.around(tokenizer)[1])[-1]
    answer = spaced(last, "In 1423.")
    prefix, joined, alone = (
        tokenizer.encode(text, add_special_tokens=False) for text in (last, last + answer, answer)
    )
    tokens += joined[len(prefix) :] if joined[: len(prefix)] == prefix else alone
    return hashlib.sha256(str(tokens).encode()).hexdigest()[:16]
