"""Anchors, splices and token texts on a byte-level BPE, Llama 3's vocabulary and SentencePiece."""

from itertools import permutations

import pytest
import torch

import anchorlens as al
from anchorlens import pathways, qa
from anchorlens.pathways import random_tokens
from anchorlens.pathways.experiments.token_patching import ANCHORS, swap_tokens
from tests.tiny import tiny_tokenizer
from tests.vocabularies import llama_3, sentencepiece, speaking

PAIR = "Q: {question}\nA:"
TEMPLATES = [PAIR, "chat", "Question:{question}\n\nAnswer:", 'Answer "{question}"\n']
FACTS = [
    ("Who directed Heat (1995)?", "Heat (1995)", "directed"),
    ("Who directed Heat (1995)", "Heat (1995)", "directed"),
    ("The Hague is in which country?", "The Hague", "country"),
    ("What is the capital of Łódź?", "Łódź", "capital"),
    ("東京 is the capital of what?", "東京", "capital"),
    ("1815 saw which battle?", "1815", "battle"),
    ('Who wrote "Emma"?', "Emma", "wrote"),
    ("🦊 is the logo of what?", "🦊", "logo"),
]
EXAMPLES = [al.Example(q, "Lima", subject=s, relation=r) for q, s, r in FACTS]


@pytest.fixture(scope="module")
def llama():
    return speaking(llama_3())


@pytest.fixture(scope="module")
def mistral():
    return speaking(sentencepiece())


@pytest.fixture(scope="module")
def byte_level():
    return speaking(tiny_tokenizer(chat=True))


@pytest.fixture(params=["byte_level", "llama", "mistral"])
def model(request):
    return request.getfixturevalue(request.param)


def texts(model, batch, anchor="all"):
    rows = zip(batch.tokens, batch.mask(anchor), strict=True)
    return [model.tokenizer.decode(tokens[mask]) for tokens, mask in rows]


def letters(text):
    return "".join(filter(str.isalnum, text))


def pieces(model, batch, anchor="all"):
    return model.tokenizer.convert_ids_to_tokens(batch.tokens[0, batch.mask(anchor)[0]].tolist())


@pytest.mark.parametrize("template", TEMPLATES)
def test_anchors_hold_the_users_words_and_no_line_of_the_template(model, template):
    batch = al.encode(model, EXAMPLES, template=template)
    for anchor, column in {"question": 0, "subject": 1, "relation": 2}.items():
        found = texts(model, batch, anchor)
        assert list(map(letters, found)) == [letters(fact[column]) for fact in FACTS]
        assert not any("\n" in text for text in found)
    assert [text.strip() for text in texts(model, batch, "answer")] == ["Lima"] * len(FACTS)


@pytest.mark.parametrize("template", TEMPLATES)
def test_no_control_or_splice_changes_the_templates_text(model, template):
    batch = al.encode(model, EXAMPLES, template=template)
    whole = texts(model, batch)[0]
    before, after = whole.split(FACTS[0][0])
    for shift in range(1, len(batch)):
        donor = batch[torch.arange(len(batch)).roll(shift)]
        for part in [*ANCHORS, "random"]:
            for text in texts(model, swap_tokens(batch, donor, part, seed=shift)):
                assert text.startswith(before), part
                assert text.endswith(after), part
        hidden = batch.with_anchors(random=random_tokens(batch, shift))
        for text in texts(model, hidden, ~al.Anchor("random")):
            assert text.startswith(before.rstrip(" "))
            assert text.endswith(after)


@pytest.mark.parametrize("gap", ["", " ", "\n"])
@pytest.mark.parametrize("anchor", ["context", "subject", "answer"])
def test_a_splice_has_the_text_of_the_row_that_it_stands_for(model, gap, anchor):
    words = ["The Hague", "1815", "Emma", "Łódź"]
    template = f"Passage:{gap}{{context}}\nQ:{gap}{{question}}\nA:"

    def rows(parts, form):
        examples = [
            al.Example(
                form.format(p["subject"]), p["answer"], context=p["context"], subject=p["subject"]
            )
            for p in parts
        ]
        return al.encode(model, examples, template=template)

    own = [dict.fromkeys(["context", "subject", "answer"], word) for word in words]
    for shift in (1, 2, 3):
        lent = own[shift:] + own[:shift]
        mixed = [mine | {anchor: other[anchor]} for mine, other in zip(own, lent, strict=True)]
        for form, donor_form in permutations(["{} is what", "Who wrote {} then"]):
            found = al.splice(rows(own, form), anchor, rows(lent, donor_form))
            assert texts(model, found) == texts(model, rows(mixed, form))
            assert list(map(letters, texts(model, found, anchor))) == [
                letters(p[anchor]) for p in lent
            ]


def test_llama_3s_token_for_a_question_mark_and_a_line_break_is_the_templates(llama):
    batch = al.encode(llama, EXAMPLES[3:4], template=PAIR)
    assert pieces(llama, batch, "question.after.first") == ["?Ċ"]
    assert texts(llama, batch, "question") == [" What is the capital of Łódź"]
    assert pathways.random_knockout(llama, batch, al.LogProb("answer")).isfinite().all()


@pytest.mark.parametrize("answer", ["Lima", " Lima", "1815", "(Lima)"])
@pytest.mark.parametrize("ending", ["A: ", "A:\n", "A:\n\n"])
def test_a_row_has_the_tokens_of_its_joined_text(model, ending, answer):
    template = al.Template(f"Q: {{question}}\n{ending}")
    batch = al.encode(model, [al.Example("Why?", answer)], template=template, prepend_bos=False)
    joined = model.tokenizer.encode(f"Q: Why?\n{ending}{answer}", add_special_tokens=False)
    assert batch.tokens[0].tolist() == joined
    assert texts(model, batch, "answer")[0].strip() == answer.strip()
    assert not (batch.mask("prompt") & batch.mask("answer")).any()


def test_an_anchor_has_the_same_tokens_at_the_start_of_a_text(mistral):
    batch = al.encode_text(mistral, ["1815 was long ago", "It was in 1815"], {"year": "1815"})
    assert pieces(mistral, batch, "year") == pieces(mistral, batch[1:], "year") == list("1815")


@pytest.mark.parametrize(
    ("words", "expected"),
    [(("Yes", "No"), ["Yes", "No"]), ((" Yes", " No"), ["▁Yes", "▁No"]), ("45", ["4", "5"])],
)
def test_logit_diff_reads_the_tokens_that_its_text_would_have_there(mistral, words, expected):
    batch = al.encode_text(mistral, ["Is it so?\n", "Is it not so?\n"])
    ids = mistral.tokenizer.convert_tokens_to_ids(expected)
    found = al.read(mistral, batch, al.LogitDiff(*words))
    assert torch.equal(found, al.read(mistral, batch, al.LogitDiff(*ids)))


def test_a_special_token_in_a_question_adds_no_space(mistral):
    question = "Is </s> or <s> text?"
    batch = al.encode(mistral, [al.Example(question, "yes")], template="chat")
    assert f"<|user|>\n{question}<|end|>" in texts(mistral, batch)[0]
    assert not {"</s>", "<s>"} & set(pieces(mistral, batch, "question"))


def test_the_bos_token_is_an_anchor_and_can_be_left_out(llama):
    for template in (PAIR, "chat"):
        batch = al.encode(llama, EXAMPLES[:2], template=template)
        assert texts(llama, batch, "bos") == ["<|begin_of_text|>"] * 2
        bare = al.encode(llama, EXAMPLES[:2], template=template, prepend_bos=False)
        assert bare.to_rows() == batch.keep(~al.Anchor("bos")).to_rows()
    assert "bos" in repr(batch)
    assert "bos" in batch._repr_html_()
    assert pieces(llama, al.encode_text(llama, ["Hello"], prepend_bos=False)) == ["Hello"]


def test_a_response_ends_with_the_templates_end_of_turn_token():
    """The first Llama 3 release listed only the end of text in its config."""
    tokenizer = llama_3(eos="<|end_of_text|>")
    model = speaking(tokenizer, eos_token_id=tokenizer.eos_token_id)
    script = tokenizer.encode("\n\nParis<|eot_id|><|start_header_id|>", add_special_tokens=False)
    weights = model.original_model
    with torch.no_grad():
        # With no attention or MLP output, each token predicts the next one of the script.
        for name, weight in weights.named_parameters():
            if "o_proj" in name or "down_proj" in name or "lm_head" in name:
                weight.zero_()
        weights.get_input_embeddings().weight[script[:-1]] = torch.eye(3, 32)
        weights.get_output_embeddings().weight[script[1:]] = torch.eye(3, 32)
    table = qa.answer(model, qa.load("atlas", limit=2)).table
    assert table["response"].tolist() == ["Paris", "Paris"]
