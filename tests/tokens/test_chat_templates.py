"""A row's tokens are those of `apply_chat_template` on the same conversation."""

import re
from datetime import datetime
from functools import cache
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from transformers.utils import chat_template_utils

import anchorlens as al
from anchorlens import qa
from anchorlens.detect import Provenance
from anchorlens.models.chat_templates import end_of_turn
from anchorlens.qa import responses
from anchorlens.qa.followups import p_true_batch
from anchorlens.qa.prompts import first_line, response_marks
from anchorlens.tokens.thoughts import ends_in_thought
from tests.tiny import slow, tiny_bridge
from tests.vocabularies import mistral_templates, trl_templates, with_template

TEMPLATES = trl_templates() | mistral_templates()
# These take only lists of images and text as content.
NOT_TEXT = re.compile(r"idefics|llava|smolvlm(?!_v2)")
TEXT = [name for name in TEMPLATES if not NOT_TEXT.match(name)]
# One of each way to mark turns, thoughts and system prompts. The others run with the slow tests.
QUICK = {
    "cohere", "deepseek_r1_distill", "deepseekv3", "gemma", "gemma3", "gemma4", "glm4moe", "glm5",
    "gptoss", "inkling", "lfm2", "llama3", "llama3_2", "mistral_7b_v0_3", "muse_glimmer",
    "nemotron_3_nano", "olmo3_think", "phi3", "qwen2_5", "qwen3", "qwen3_5_think", "smollm3",
    "tinyllama", "mistral-common-v3-spm", "mistral-common-v13-thinking_support",
}  # fmt: skip
QUESTION, ANSWER, THOUGHT = "Capital of Kenya?", "Nairobi", "It is in Africa."


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASKED = turn("user", QUESTION)
CHATS = {
    "plain": [ASKED, turn("assistant", ANSWER)],
    "system": [turn("system", "Be brief."), ASKED, turn("assistant", ANSWER)],
    "turns": [turn("user", "Hello"), turn("assistant", "Hi"), ASKED, turn("assistant", ANSWER)],
    "open": [turn("user", "Hello"), turn("assistant", "<think>\nHm.\n</think>\n\nHi"), ASKED],
    "spaces": [turn("user", f" {QUESTION}\n"), turn("assistant", f" {ANSWER} ")],
    "thought": [ASKED, turn("assistant", f"<think>{THOUGHT}</think>{ANSWER}")],
    "field": [ASKED, turn("assistant", ANSWER, reasoning_content=THOUGHT, thinking=THOUGHT)],
}


@cache
def _bridge():
    return tiny_bridge(vocab_size=512)


def under(name):
    if name not in TEMPLATES:
        pytest.skip(f"This release of trl has no {name} template.")
    model = _bridge()
    model.tokenizer = with_template(TEMPLATES[name])
    return model


@pytest.fixture
def today(monkeypatch):
    """Set the clock that templates read; at first to the date that anchorlens gives them."""

    def set_to(*date):
        clock = SimpleNamespace(now=lambda: datetime(*date))
        monkeypatch.setattr(chat_template_utils, "datetime", clock)

    set_to(2024, 7, 26)
    return set_to


def own(model, chat, **arguments):
    """The template's own tokens, or None if it refuses the chat."""
    opens = chat[-1]["role"] != "assistant"
    try:
        found = model.tokenizer.apply_chat_template(chat, add_generation_prompt=opens, **arguments)
    except Exception:
        return None
    return found["input_ids"]


def said(model, batch, anchor):
    return model.tokenizer.decode(batch.tokens[0, batch.mask(anchor)[0]]).strip()


@pytest.mark.parametrize(
    "name",
    [name for name in TEXT if name in QUICK] + slow(*(name for name in TEXT if name not in QUICK)),
)
def test_every_template_gives_its_own_tokens(name, today):
    model = under(name)
    assert own(model, CHATS["plain"])
    for chat in CHATS.values():
        if (expected := own(model, chat)) is None:
            with pytest.raises(al.AnchorlensError, match="refused the conversation"):
                al.encode_text(model, [chat])
            continue
        answered = chat[-1]["role"] == "assistant"
        anchors = {"question": al.Turn(-1 - answered), "city": al.Turn(-1, ANSWER)}
        batch = al.encode_text(model, [chat], dict(list(anchors.items())[: 1 + answered]))
        assert batch.tokens[0].tolist() == expected
        assert said(model, batch, "question") == QUESTION
        assert not answered or said(model, batch, "city") == ANSWER

    forms = {"plain": {}, "system": {"system": "Be brief."}, "turns": {"shots": [("Hello", "Hi")]}}
    for form, options in forms.items():
        if (expected := own(model, CHATS[form])) is None:
            continue
        template = al.Template(chat=True, **options)
        batch = al.encode(model, [al.Example(QUESTION, ANSWER, subject="Kenya")], template=template)
        assert batch.tokens[0].tolist() == expected[: batch.lengths[0]]
        assert [said(model, batch, a) for a in ("subject", "answer")] == ["Kenya", ANSWER]
        assert not batch.mask("answer.after", allow_empty=True).any()
        assert torch.equal(batch.mask("prompt"), batch.mask("answer.before"))
        assert not ends_in_thought(said(model, batch, "question.after"))
        alone = al.encode(model, [al.Example(QUESTION)], template=template)
        assert alone.tokens[0].tolist() == own(model, CHATS[form][:-1])

    # What the model would write after the prompt is read back as the answer, and ends its turn.
    prompt, render = qa.choose_prompt(model, "chat"), model.tokenizer.decode
    asked, whole = render(own(model, [ASKED])), own(model, CHATS["field"])
    if whole and render(whole).startswith(asked):
        written = whole[len(own(model, [ASKED])) :]
        ends = {model.tokenizer.eos_token_id, *end_of_turn(model.tokenizer)}
        cut = next((at for at, token in enumerate(written) if token in ends), None)
        text = render(whole[: len(whole) - len(written)] + written[:cut])[len(asked) :]
        assert first_line(text, **response_marks(prompt, model.tokenizer))[0] == ANSWER

    short = qa.choose_prompt(model, "short")
    assert not response_marks(short, model.tokenizer)["opened"]


@pytest.mark.parametrize("name", [name for name in TEMPLATES if NOT_TEXT.match(name)][:1])
def test_a_template_that_drops_plain_text_is_refused(name):
    with pytest.raises(al.AnchorlensError, match="leaves the user turn"):
        al.encode(under(name), [al.Example(QUESTION)], template="chat")


@pytest.mark.parametrize("name", ["cohere", "gptoss", "glm4moe", "qwen3_5_think", "deepseekv3"])
def test_p_true_reads_the_verdict_where_the_template_puts_it(name, today):
    model = under(name)
    rows = [{"question": QUESTION, "response": ANSWER}]
    batch = p_true_batch(model, rows, qa.choose_prompt(model))[:1]
    text = said(model, batch, "question.after")
    plain = model.tokenizer.decode(own(model, [ASKED, turn("assistant", "True")]))
    assert text.partition("false?")[2] == re.search(r"Kenya\?(.*True)", plain, re.DOTALL)[1]


def test_a_thought_keeps_its_anchors_when_the_template_reformats_it():
    model = under("qwen3")
    parts = {"all of it": al.Turn(1), "place": al.Turn(1, "Africa"), "city": al.Turn(1, (31, 38))}
    batch = al.encode_text(model, [CHATS["thought"]], parts)
    assert said(model, batch, "all").count("<think>") == 1
    assert said(model, batch, "all of it").endswith(f"{THOUGHT}\n</think>\n\n{ANSWER}")
    assert [said(model, batch, name) for name in ("place", "city")] == ["Africa", ANSWER]


def test_a_part_that_the_template_drops_is_an_error():
    with pytest.raises(al.AnchorlensError, match=r"leaves 'Hm\.' out"):
        al.encode_text(under("qwen3"), [CHATS["open"]], {"thought": al.Turn(1, "Hm.")})


@pytest.mark.parametrize("name", ["gptoss", "llama3_2"])
def test_the_date_is_pinned(name, today):
    model, seen = under(name), set()
    for date in [(2027, 1, 2), (2027, 1, 3)]:
        today(*date)
        seen.add(Provenance.of(model, qa.choose_prompt(model)).tokens)
    assert len(seen) == 1


def test_a_refused_system_turn_says_what_to_do():
    with pytest.raises(al.AnchorlensError, match=r"System role not supported.*first user turn"):
        al.encode(
            under("gemma"), [al.Example("Why?")], template=al.Template(chat=True, system="Hi")
        )


@pytest.mark.parametrize(
    ("name", "eos", "style"),
    [
        ("Qwen/Qwen2.5-0.5B", "<|endoftext|>", "few-shot"),
        ("Qwen/Qwen2.5-0.5B-Instruct", "<|im_end|>", "short"),
        ("models/my-tuned-model", "<|im_end|>", "short"),
        ("Qwen/Qwen1.5-0.5B-Chat", "<|endoftext|>", "short"),
        ("LiquidAI/LFM2.5-1.2B-Base", "<|im_end|>", "few-shot"),
    ],
)
def test_a_base_model_with_a_chat_template_is_asked_as_a_base_model(name, eos, style):
    model = under("qwen2_5")
    model.tokenizer.name_or_path, model.tokenizer.eos_token = name, eos
    assert qa.choose_prompt(model) == qa.choose_prompt(model, style)
    text = said(model, al.encode(model, [al.Example(QUESTION)]), "all")
    assert text.endswith("\nA:") == (style == "few-shot")


def test_short_turns_thinking_off_and_arguments_reach_the_template(today):
    def ending(model, *prompt):
        template = qa.choose_prompt(model, *prompt).template
        return said(model, al.encode(model, [al.Example(QUESTION)], template=template), "all")

    model = under("qwen3")
    assert ending(model, "short").endswith("assistant\n<think>\n\n</think>")
    assert ending(model, "thinking").endswith("assistant")
    assert ending(model, "auto", {"enable_thinking": False}) == ending(model, "short")
    off = al.encode_text(model, [[ASKED]], template_arguments={"enable_thinking": False})
    assert off.tokens[0].tolist() == own(model, [ASKED], enable_thinking=False)
    with pytest.raises(al.AnchorlensError, match="takes no argument 'enable_thinkin'"):
        qa.choose_prompt(model, "chat", {"enable_thinkin": False})
    with pytest.raises(al.AnchorlensError, match="must be True or False"):
        qa.choose_prompt(model, "chat", {"enable_thinking": "false"})
    prompt = qa.choose_prompt(model, "short")
    assert qa.Prompt.from_json(prompt.to_json()) == prompt

    model = under("gptoss")
    assert ending(model, "short").endswith("assistant<|channel|>final<|message|>")
    assert "Reasoning: low" in ending(model, "auto", {"reasoning_effort": "low"})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3", "Use the <think> tag"),
        ("qwen3", "Use the <think> tag"),
        ("llama3", "<think> is it"),
    ],
)
@pytest.mark.parametrize("given", [True, False])
def test_a_mention_of_the_think_tag_is_text(name, text, given, monkeypatch):
    model = under(name)
    ids = model.tokenizer.encode(text, add_special_tokens=False)
    scores = [torch.zeros(len(ids))]
    written = SimpleNamespace(tokens=[ids], text=[text], logits=scores, log_probs=scores)
    monkeypatch.setattr(responses, "generate", lambda *_, **__: written)
    monkeypatch.setattr("anchorlens.qa.annotation.answer_spans", lambda *_: [None])
    rows = pd.DataFrame([{"question": QUESTION, "response": text if given else None}])
    answers = qa.answer(model, rows)
    assert answers.table["excluded"].tolist() == [None]
    assert said(model, answers.batch, "answer") == text


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseekv3"])
def test_a_supplied_thought_stands_once(name):
    model = under(name)
    rows = pd.DataFrame([{"question": QUESTION, "response": CHATS["thought"][1]["content"]}])
    batch = qa.answer(model, rows).batch
    text = said(model, batch, "all")
    assert (text.count("<think>"), text.count("</think>"), text.count(THOUGHT)) == (1, 1, 1)
    assert said(model, batch, "answer") == ANSWER
