"""How a question becomes a prompt."""

from dataclasses import dataclass
from typing import Any

from anchorlens.errors import AnchorlensError

SLOT = "{question}"
# Rendering a marker in the place of a user's text keeps that text out of every formatter.
_MARKER = "\ue000text\ue000"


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
        prompt = self._chat(tokenizer) if self.chat else self._plain()
        before, _, after = prompt.partition(_MARKER)
        return before, after

    def _ask(self, question: str) -> str:
        return self.text.replace(SLOT, question)

    def _plain(self) -> str:
        shots = [f"{self._ask(asked)} {answer}" for asked, answer in self.shots]
        return "\n\n".join([*filter(None, [self.system]), *shots, self._ask(_MARKER)])

    def _chat(self, tokenizer: Any) -> str:
        turns = [("system", self.system)] if self.system else []
        for asked, answer in self.shots:
            turns += [("user", self._ask(asked)), ("assistant", answer)]
        return _apply_chat_template(tokenizer, [*turns, ("user", self._ask(_MARKER))])


def chat_frame(tokenizer: Any, roles: list[str]) -> list[str]:
    """The chat template's own text before, between and after turns with these roles."""
    return _apply_chat_template(tokenizer, [(role, _MARKER) for role in roles]).split(_MARKER)


def _apply_chat_template(tokenizer: Any, turns: list[tuple[str, str]]) -> str:
    if not tokenizer.chat_template:
        raise AnchorlensError(
            "This model's tokenizer has no chat template. "
            r"Use a plain one, such as 'Q: {question}\nA:'."
        )
    return tokenizer.apply_chat_template(
        [{"role": role, "content": content} for role, content in turns],
        tokenize=False,
        add_generation_prompt=turns[-1][0] != "assistant",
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
    if "{answer}" in (prompt := template.removesuffix("{answer}")):
        raise AnchorlensError("The answer follows the prompt, so {answer} can only end a template.")
    return Template(prompt.rstrip(" "))
