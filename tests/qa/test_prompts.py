from types import SimpleNamespace

import pytest

from anchorlens import AnchorlensError, qa
from anchorlens.qa.prompts import first_line
from anchorlens.tokens.templates import Template


def tokenizer(chat_template):
    def render(turns, **_):
        return "".join(f"<{turn['role']}>{turn['content']}" for turn in turns)

    return SimpleNamespace(chat_template=chat_template, apply_chat_template=render)


@pytest.mark.parametrize(
    ("chat_template", "style"),
    [(None, "few-shot"), ("{{ messages }}", "short"), ("{{ messages }}<think>", "thinking")],
)
def test_the_style_follows_the_model(chat_template, style):
    prompt = qa.choose_prompt(tokenizer(chat_template))
    assert prompt == qa.choose_prompt(tokenizer(chat_template), style)
    assert (prompt.template.chat, prompt.thinking) == (bool(chat_template), style == "thinking")
    assert qa.Prompt.from_json(prompt.to_json()) == prompt


def test_a_template_of_ones_own():
    assert qa.choose_prompt(tokenizer("chat"), "Tell me {x}: {question}").template == Template(
        "Tell me {x}: {question}"
    )


@pytest.mark.parametrize(
    ("style", "message"), [("chat", "no chat template"), ("fewshot", "few-shot")]
)
def test_an_impossible_style_is_refused(style, message):
    with pytest.raises(AnchorlensError, match=message):
        qa.choose_prompt(tokenizer(None), style)


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        (" Lima\n\nQ:", False, ("Lima", True)),
        ("\n\nLi", False, ("Li", False)),
        ("\n", False, ("", False)),
        ("The answer is:\n", False, ("The answer is:", False)),
        ("The answer is:\n\nLima\n", False, ("The answer is:\n\nLima", True)),
        ("Lyon? Paris.</think>Paris", True, ("Paris", False)),
        ("<think>\nLyon?\n</think>\n\nParis\n", False, ("Paris", True)),
        ("<think>\nLyon?\n", False, (None, False)),
        ("Lyon?\nParis.\n", True, (None, False)),
    ],
)
def test_the_response_is_the_first_line_after_any_thought(text, opened, expected):
    assert first_line(text, opened) == expected
