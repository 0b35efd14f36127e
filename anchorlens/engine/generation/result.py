"""What `generate` returns, and how it becomes a batch again."""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from anchorlens.engine.routing import Route
from anchorlens.models.chat_templates import template_source
from anchorlens.tokens.anchors import GENERATED
from anchorlens.tokens.batch import Batch
from anchorlens.tokens.thoughts import after_thought, ends_in_thought, mentions_thought
from anchorlens.tokens.tokenizing import decode


@dataclass(frozen=True)
class Generation:
    """What `generate` returns. Each list has an entry for each row.

    With `n` samples, each prompt has `n` rows in succession: sample j of prompt i is `i * n + j`.

    Attributes:
        tokens: The new token ids. They include the one that met `stop`, but no end-of-text token.
        text: Their text, uncut. Empty if the model has no tokenizer.
        logits: The logit of each of those tokens.
        log_probs: The log-probability of each. Like the logits, it is the model's own under the
            edit, and does not depend on `temperature`, `top_p` or `top_k`.
        finished: Whether the row ended by itself or by `stop`, rather than at the length limit.
        route: How the model was run.
        prompts: The prompt of each row. All samples of a prompt have its number in `prompts.rows`.
        projected: With `project`, its values at the prompt's tokens and the new ones. The last
            token that the model chose, which may be an end-of-text token, is never run.

    Example:
        >>> written = al.generate(model, batch.keep("answer.before"), max_new_tokens=2)
        >>> [len(tokens) for tokens in written.tokens], written.finished
        ([2, 2, 2], [False, False, False])
        >>> scores = al.read(model, written.batch, al.LogProb("answer"))
        >>> torch.allclose(scores, torch.stack(written.log_probs).sum(-1), atol=1e-3)
        True
    """

    tokens: list[list[int]]
    text: list[str]
    logits: list[Float[Tensor, " _token"]] = field(repr=False)
    log_probs: list[Float[Tensor, " _token"]] = field(repr=False)
    finished: list[bool]
    route: Route = field(repr=False)
    prompts: Batch = field(repr=False, compare=False)
    projected: list[Float[Tensor, "_pos function"]] = field(default_factory=list, repr=False)

    @cached_property
    def batch(self) -> Batch:
        """Each prompt followed by its `tokens`, for `read` and `sweep`. Nothing is tokenised again.

        Rows keep their prompt's number and anchors. The new tokens are `answer`, and so is
        `exact_answer` if the prompts have that anchor. They are also added to `generated`. If a
        thinking model wrote a thought, that part of the answer is `thought` as well, and the reply
        is `"thought.after"`.

        A row that ended at once has an empty `answer`, which a readout refuses. To leave such rows
        out, take `written.batch[[bool(tokens) for tokens in written.tokens]]`.
        """
        prompts, anchors = self.prompts.to_rows()
        pairs, tokenizer = list(zip(prompts, self.tokens, strict=True)), self.prompts.tokenizer
        answers = [list(range(len(prompt), len(prompt) + len(new))) for prompt, new in pairs]
        anchors["answer"] = answers
        if "exact_answer" in anchors:
            anchors["exact_answer"] = answers
        added = {GENERATED: answers}
        if tokenizer is not None and any(lengths := [_thought(tokenizer, *row) for row in pairs]):
            added["thought"] = [at[:length] for at, length in zip(answers, lengths, strict=True)]
        for name, positions in added.items():
            earlier = anchors.get(name, [[]] * len(pairs))
            anchors[name] = [old + new for old, new in zip(earlier, positions, strict=True)]
        whole = Batch.from_rows([prompt + new for prompt, new in pairs], anchors, tokenizer)
        return whole.numbered(self.prompts.rows).to(self.prompts.tokens.device)


def _thought(tokenizer: Any, prompt: list[int], tokens: list[int]) -> int:
    """How many of the new tokens are a thought and its marks: all of them, if it never ends."""
    text_of, thinks = partial(decode, tokenizer), mentions_thought(template_source(tokenizer))
    text = text_of(tokens)
    thought = text[: after_thought(text, thinks and ends_in_thought(text_of(prompt)), thinks)]
    return bisect_left(range(len(tokens)), True, key=lambda n: thought in text_of(tokens[:n]))
