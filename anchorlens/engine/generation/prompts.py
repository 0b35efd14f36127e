"""What `generate` takes as prompts: a batch, or what `encode` and `encode_text` make one of."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from anchorlens.arguments import per_row
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model
from anchorlens.models.chat_templates import ChatMessage
from anchorlens.tokens.batch import Batch
from anchorlens.tokens.chats import as_messages
from anchorlens.tokens.encoding import Example, encode, encode_text

_Prompt: TypeAlias = str | Sequence[ChatMessage] | Example
Prompts: TypeAlias = Batch | _Prompt | Sequence[_Prompt]


def as_prompts(model: Model, given: Prompts) -> Batch:
    """The prompts as a batch that has the anchor `prompt`."""
    batch = given if isinstance(given, Batch) else _encoded(model, given)
    return batch if "prompt" in batch.anchors else batch.with_anchors(prompt=batch.real)


def _encoded(model: Model, given: Any) -> Batch:
    if hasattr(given, "is_floating_point"):
        raise AnchorlensError("To continue token ids, make a batch: Batch(tokens, {}, mask).")
    rows: list[Any] = [given] if isinstance(given, str | Example) else per_row(given, "batch")
    if rows and isinstance(rows[0], Example):
        return encode(model, rows)
    if rows and isinstance(rows[0], Mapping):
        rows = [rows]
    batch = encode_text(model, rows)
    for number, row in enumerate(rows):
        if not isinstance(row, str) and as_messages(row)[-1]["role"] == "assistant":
            raise AnchorlensError(
                f"In row {number} the assistant has already answered. To continue its turn, pass "
                "encode_text(model, chats, template_arguments={'continue_final_message': True})."
            )
    return batch
