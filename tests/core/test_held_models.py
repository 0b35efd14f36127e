"""Models, tokenizers and tensors as people already hold them."""

import re

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import anchorlens as al
from anchorlens.edits.donors import DonorActivations
from anchorlens.tokens import tokenizing
from tests import tiny
from tests.core.oracle import SITES, close, ragged_batch
from tests.core.test_anchors import said
from tests.tiny import HOOKED, tiny_bridge, tiny_model

ANSWER, BATCH, KNOCKOUT = al.LogProb("answer"), ragged_batch("left"), al.Knockout("span")
needs_hooked = pytest.mark.skipif(not HOOKED, reason="needs HookedTransformer")


def hooked(**features):
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    shape = {"n_layers": 3, "d_model": 32, "d_head": 8, "n_ctx": 32, "d_vocab": 200}
    rest = {"act_fn": "gelu", "initializer_range": 0.2, "seed": 0, "device": "cpu"}
    return HookedTransformer(HookedTransformerConfig(**shape, **rest, **features))


def assert_engine_equals_plain(model, sites):
    edits = {site: al.Ablate("span", site) for site in sites} | {"edges": KNOCKOUT}
    with al.options(route="plain"):
        expected = al.sweep(model, BATCH, edits, ANSWER)
    found = al.sweep(model, BATCH, edits, ANSWER)
    assert found.route == "engine", al.route(model)
    assert found.effect.abs().amax((0, 2)).min() > 1e-4
    close(found.intervened, expected.intervened)


@pytest.mark.parametrize(
    ("family", "scales"),
    [("cohere", {"logit_scale": 0.5}), ("granite", {"logits_scaling": 2.0})],
)
def test_families_that_scale_logits_take_the_engine(family, scales, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, family, tiny.GROUPED)
    assert_engine_equals_plain(tiny_bridge(family, **scales), set(SITES) - {"resid_mid", "mlp_in"})


def test_resid_mid_is_right_where_sublayers_are_scaled(monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "granite", tiny.GROUPED)
    model, row = tiny_bridge("granite", residual_multiplier=0.5), BATCH[2]
    _, cache = model.run_with_cache(row.tokens)
    found = al.read(model, row, al.Activations("resid_mid", "all.last"))
    close(found[0, 1], cache["blocks.1.hook_resid_mid"][0, -1])


def test_compatibility_mode_takes_the_engine():
    model = tiny_bridge("gpt2")
    model.enable_compatibility_mode()
    assert_engine_equals_plain(model, SITES)


@needs_hooked
def test_a_hooked_transformer_without_norms_keeps_its_soft_cap():
    model = hooked(attn_only=True, normalization_type=None, output_logits_soft_cap=2.0)
    assert_engine_equals_plain(model, ["z"])
    with pytest.raises(al.AnchorlensError, match="no MLP"):
        al.read(model, BATCH, al.Activations("resid_mid", "span"))


@needs_hooked
def test_what_a_hooked_transformer_cannot_do_is_named():
    with pytest.raises(al.AnchorlensError, match="bidirectional"):
        al.read(hooked(attention_dir="bidirectional"), BATCH, ANSWER)
    with pytest.raises(al.AnchorlensError, match="4 logits, so none for token"):
        al.read(hooked(d_vocab_out=4), BATCH, ANSWER)


@pytest.mark.parametrize("route", ["auto", "plain"])
@pytest.mark.parametrize(("dtype", "pad"), [(np.int32, -100), (np.uint16, 60_000)])
def test_numpy_arrays_with_any_pad_id(model, route, dtype, pad):
    tokens = BATCH.tokens.masked_fill(~BATCH.real, pad).numpy().astype(dtype)
    tokens.flags.writeable = False
    masks = {name: mask.numpy()[::-1] for name, mask in BATCH.anchors.items()}
    batch = al.Batch(tokens[::-1], masks, BATCH.real.numpy()[::-1])
    with al.options(route=route):
        close(al.read(model, batch, ANSWER).flip(0), al.read(model, BATCH, ANSWER))
        assert len(al.generate(model, batch, max_new_tokens=1).tokens) == 5


def test_integers_and_weights_from_numpy_and_torch(model):
    found = al.read(
        model,
        BATCH,
        al.LogitDiff(torch.full((5, 1), 5), np.int64(9)),
        edit=al.Knockout("span", heads=torch.tensor(1)),
        layers=torch.tensor(2),
    )
    edit = al.Knockout("span", heads=1)
    close(found, al.read(model, BATCH, al.LogitDiff(5, 9), edit=edit, layers=2))
    assert al.window(np.int64(3)).layers(3) == al.window(3).layers(3)
    probes = al.Probes(np.zeros((3, 32)), np.zeros(3), anchor="answer")
    close(al.read(model, BATCH, probes), torch.full((5, 3), 0.5))


def test_negative_positions_count_from_the_end_of_their_own_row():
    batch = al.Batch.from_rows([[4, 5, 6], [4, 5]], {"end": [[-2], [-2]]})
    assert batch.to_rows()[1] == {"end": [[1], [0]]}


def test_a_metric_knows_its_rows_and_may_give_truth_values(model):
    labels = al.read(model, BATCH, lambda logits, _: logits[:, -1].argmax(-1)).long()
    labels[3] += 1
    with al.options(batch_tokens=8):
        curve = al.sweep(
            model, BATCH, KNOCKOUT, lambda logits, b: logits[:, -1].argmax(-1) == labels[b.rows]
        )
    assert curve.baseline[:, 0].tolist() == [1, 1, 1, 0, 1]
    assert curve.effect.dtype == torch.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: al.read(m, BATCH, al.LogitDiff(5, 9999)), "none for token 9999"),
        (lambda m: al.read(m, BATCH, ANSWER, edit=KNOCKOUT, layers=[True, False]), "integers"),
        (lambda m: al.generate(m, BATCH, layers=[1]), "no edit"),
        (lambda m: al.attribute(m, BATCH, KNOCKOUT, lambda x, _: x[:, -1].argmax(-1)), "gradient"),
        (lambda m: al.backward(m, BATCH, KNOCKOUT, ANSWER, lambda v, _: v.sum()), "gradient"),
        (lambda _: al.Batch([[1, 2], [3]], {}), "from_rows"),
        (lambda _: al.Batch.from_rows([[1, 2], [3]], {"a": [[0]]}), "for each row"),
        (lambda _: al.Batch.from_rows([[1, 2], [3]], {"a": [[0], [2]]}), "past the end in row 1"),
        (lambda m: al.encode(m, al.Example("Why?")), "in a list"),
        (lambda m: al.encode(m, ["Why?"]), "Expected an Example"),
        (lambda m: al.encode(m, [al.Example("When?", 1984)]), "row 0.*must be text"),
        (lambda m: al.encode(m, [al.Example("Why?", subject=np.nan)]), "row 0: nan is neither"),
        (lambda m: al.encode(m, [al.Example("Why?")], template="{question} {answer}."), "only end"),
        (lambda _: tokenizing.Tokenizer(transformers.ByT5Tokenizer()), "Use a fast one"),
    ],
)
def test_slips_are_named(model, call, message):
    with pytest.raises(al.AnchorlensError, match=message):
        call(model)


def saliency(model):
    return al.edge_saliency(model, BATCH, "span", {"": "all"}, ANSWER, lambda v, _: v.sum())[""]


def test_gradients_flow_under_inference_mode():
    model = tiny_model()
    with torch.inference_mode():
        batch = ragged_batch("left")
        al.read(model, batch, ANSWER)
        found = al.attribute(model, batch, KNOCKOUT, ANSWER).effect, saliency(model)
    assert found[0].abs().max() > 0.01
    close(found[0], al.attribute(model, BATCH, KNOCKOUT, ANSWER).effect)
    close(found[1], saliency(model))


def test_saliency_counts_once_when_memory_runs_out_in_the_backward_pass(model, monkeypatch):
    expected, forward, errors = saliency(model), model.blocks[1].mlp.forward, [MemoryError()]

    def fail_once(_):
        if errors:
            raise errors.pop()

    def watched(x, *args):
        if x.requires_grad:
            x.register_hook(fail_once)
        return forward(x, *args)

    monkeypatch.setitem(vars(model.blocks[1].mlp), "forward", watched)
    close(saliency(model), expected)
    assert not errors


def test_a_deep_model_borrows_from_fewer_donor_rows_at_a_time(monkeypatch):
    model, held, fetch = tiny_model(num_hidden_layers=16), [], DonorActivations.fetch
    monkeypatch.setattr(
        DonorActivations, "fetch", lambda s, rows: held.append(len(rows)) or fetch(s, rows)
    )
    tokens = torch.randint(3, 200, (2, 16, 16), generator=torch.Generator().manual_seed(0))
    batch, donor = (al.Batch(side, {}) for side in tokens)
    with al.options(batch_tokens=32):
        found = al.read(model, batch, al.LogitDiff(5, 9), edit=al.Patch("all", donor))
    assert max(held) <= 8
    close(found, al.read(model, donor, al.LogitDiff(5, 9)), 1e-3)


def test_generated_tokens_belong_to_all_but_are_nobodys_last(model):
    row = BATCH[2]
    found = al.generate(model, row, max_new_tokens=4, edit=al.Ablate("all", "z"), layers=1)
    whole = torch.cat([row.tokens, torch.tensor(found.tokens)], dim=1)
    logits = model.run_with_hooks(
        whole, fwd_hooks=[("blocks.1.attn.hook_z", lambda z, hook: 0 * z)]
    )
    close(found.logits[0], logits[0, 14:-1].amax(-1))
    covers = ["all", "all.after", "span.after", "all.last", "span.after.last", "all.after.first"]
    assert [bool(row.covers_new_tokens(a)) for a in covers] == [True] * 3 + [False] * 3


def test_a_title_names_what_the_edits_share(model):
    edits = {mode: al.Ablate("span", mode=mode) for mode in ("zero", "noise")}
    assert al.sweep(model, BATCH, edits, ANSWER, under=KNOCKOUT).title == (
        "Ablation of resid_pre at span, each layer, under Knockout of span"
    )


def test_a_pattern_finds_a_later_occurrence(model):
    batch = al.encode_text(model, ["Rome is Rome"], {"second": re.compile("Rome.*(Rome)")})
    assert said(model, batch, "second") == "Rome"
    assert said(model, batch, "second.before").endswith("Rome is")


def sentencepiece():
    pieces = ["<unk>", "▁", *"QAWhoisLma:?", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return tokenizer


def word_level():
    words = ["<unk>", "Q", "A", ":", "?", "Who", "is", "Lima", "東京", "🦊"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


@pytest.mark.parametrize("make", [sentencepiece, word_level])
def test_other_kinds_of_tokenizer(make):
    model = tiny_model()
    model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=make())
    generated = model.tokenizer.encode("Lima is " * 20 + "🦊東京?")
    examples = [
        al.Example("Who is 東京?", "東京", subject="東京", answer_tokens=tokens)
        for tokens in (None, generated)
    ]
    batch = al.encode(model, examples)
    for row in range(2):
        assert said(model, batch, "subject", row) == said(model, batch, "answer", row) == "東京"


def test_a_long_thought_is_not_decoded_token_by_token(model, monkeypatch):
    calls, decode = [], tokenizing.decode
    monkeypatch.setattr(tokenizing, "decode", lambda *args: calls.append(1) or decode(*args))
    tokens = model.tokenizer.encode("Łódź? " * 100 + "</think>Łódź.", add_special_tokens=False)
    batch = al.encode(model, [al.Example("Where?", "Łódź", answer_tokens=tokens)])
    assert said(model, batch, "answer") == "Łódź"
    assert said(model, batch, "answer.before").endswith("</think>")
    assert len(calls) < 40 < len(tokens) / 10
