"""How a question becomes a prompt."""

from dataclasses import dataclass
from typing import Any

from anchorlens.errors import AnchorlensError

SLOT = "{question}"


@dataclass(frozen=True)
class Template:
    """The text around a question.

    Args:
        text: Holds `{question}` once. Every other brace is ordinary text.
        chat: Whether `text` is the user's turn in the tokenizer's own chat template.
        system: An instruction: the system turn of a chat, or else the first paragraph.
        shots: Worked (question, answer) pairs that come before the question.
    """

    text: str = SLOT
    chat: bool = False
    system: str | None = None
    shots: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        if self.text.count(SLOT) != 1:
            raise AnchorlensError(f"A template must hold {SLOT} exactly once, not {self.text!r}.")

    def around(self, tokenizer: Any) -> tuple[str, str]:
        """The prompt's text before the question, and after it."""
        # Rendering a marker in the question's place keeps the question out of every formatter.
        marker = "\ue000question\ue000"
        render = self._chat(tokenizer, marker) if self.chat else self._plain(marker)
        before, _, after = render.partition(marker)
        return before, after

    def _ask(self, question: str) -> str:
        return self.text.replace(SLOT, question)

    def _plain(self, question: str) -> str:
        shots = [f"{self._ask(asked)} {answer}" for asked, answer in self.shots]
        return "\n\n".join([*filter(None, [self.system]), *shots, self._ask(question)])

    def _chat(self, tokenizer: Any, question: str) -> str:
        if not tokenizer.chat_template:
            raise AnchorlensError(
                "This model's tokenizer has no chat template. "
                r"Use a plain one, such as 'Q: {question}\nA:'."
            )
        turns = [("system", self.system)] if self.system else []
        for asked, answer in self.shots:
            turns += [("user", self._ask(asked)), ("assistant", answer)]
        turns.append(("user", self._ask(question)))
        return tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns],
            tokenize=False,
            add_generation_prompt=True,
            # Llama 3 writes today's date into its prompt, which would change results overnight.
            date_string="26 Jul 2024",
        )


def as_template(template: Template | str | None, tokenizer: Any) -> Template:
    """Resolve a template: by default the model's chat template, or else a `Q:`/`A:` pair."""
    if isinstance(template, Template):
        return template
    if template == "chat" or (template is None and tokenizer.chat_template):
        return Template(chat=True)
    if template is None:
        return Template("Q: {question}\nA:")
    return Template(template.removesuffix("{answer}").rstrip(" "))
