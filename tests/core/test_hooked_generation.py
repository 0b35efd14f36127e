"""Beside a user's hook, `generate` makes the passes of the model's own, and gives its numbers."""

import pytest
import torch

import anchorlens as al
from anchorlens.engine.generation.projection import Projection
from anchorlens.models import adapt
from anchorlens.models.adapters.checks import own_cache_works
from tests.core.oracle import close, ragged_batch
from tests.tiny import slow, tiny_model, tiny_module, tiny_tokenizer

POINT, NEW, DONOR = "blocks.1.hook_resid_pre", 5, ragged_batch(seed=1)
EDITS = {
    "none": None,
    "knockout": al.Knockout("span"),
    "patterns": al.Patch("span", DONOR, "pattern") + al.Patch("span", DONOR, "v"),
    "by index": al.Transform(al.Anchor("span").after, lambda x, at: x + at.index[:, None] / 9),
}


def steered(family="llama"):
    model, shapes = tiny_model(family), []

    def steer(x, hook):
        shapes.append(tuple(x.shape[:2]))
        return x + torch.arange(32.0) / 32

    model.add_hook(POINT, steer)
    return model, shapes


def assert_same(found, expected):
    assert (found.tokens, found.finished) == (expected.tokens, expected.finished)
    close(torch.cat(found.log_probs), torch.cat(expected.log_probs))


def on_whole_rows(*arguments, **options):
    with al.options(route="plain"):
        return al.generate(*arguments, **options)


def test_a_hook_sees_the_prompts_and_then_one_token_of_each_row():
    (model, shapes), batch = steered(), ragged_batch()
    al.generate(model, batch, max_new_tokens=3)
    assert shapes == [(5, 15), (5, 1), (5, 1)]
    shapes.clear()
    on_whole_rows(model, batch, max_new_tokens=3)
    assert shapes == [(5, 15), (5, 16), (5, 17)]


def test_a_hook_on_the_last_position_acts_on_each_row_as_in_the_models_own_generate():
    model, batch = tiny_model(), ragged_batch()
    untouched = al.generate(model, batch, max_new_tokens=NEW).tokens
    model.add_hook(POINT, lambda x, hook: torch.cat([x[:, :-1], -x[:, -1:]], 1))
    found = al.generate(model, batch, max_new_tokens=NEW).tokens
    greedy = {"do_sample": False, "stop_at_eos": False, "verbose": False}
    for prompt, tokens in zip(batch.to_rows()[0], found, strict=True):
        own = model.generate(torch.tensor([prompt]), max_new_tokens=NEW, **greedy)
        assert own[0, len(prompt) :].tolist()[: len(tokens)] == tokens
    assert found != untouched


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", ["mistral", *slow("gpt2", "gemma2")])
def test_the_cache_changes_no_number(family, side, edit):
    (model, shapes), batch = steered(family), ragged_batch(side)
    # Rows end at different times, and each has two samples.
    options = {"max_new_tokens": NEW, "edit": EDITS[edit], "n": 2, "stop": lambda t: len(t) > 3}
    found = al.generate(model, batch, **options)
    assert shapes[-1] == (10, 1)
    assert_same(found, on_whole_rows(model, batch, **options))


def test_a_hook_on_a_transformers_model_acts_as_in_its_own_generate():
    module, prompt = tiny_module(hidden_size=256, intermediate_size=256), torch.arange(5, 14)[None]
    model, shapes = al.load_model(module, tokenizer=tiny_tokenizer()), []

    def steer(_, __, x):
        shapes.append(x.shape[1])
        return 3 * x

    module.model.layers[1].self_attn.o_proj.register_forward_hook(steer)
    expected = module.generate(prompt, max_new_tokens=NEW, do_sample=False)[0, 9:].tolist()
    blocks = list(adapt(model).model.blocks)
    found = al.generate(model, al.Batch.from_rows(prompt, {}), max_new_tokens=NEW)
    assert found.tokens == [expected]
    assert shapes == 2 * [9, 1, 1, 1, 1]
    assert list(model.blocks) == blocks, "The bridge was rebuilt."


def test_the_hooks_of_intervene_follow_a_prompt_of_one_token(model):
    batch = al.Batch.from_rows([[7]], {"first": [[0]]})
    edit = al.Add("first", torch.arange(32.0) / 8)
    with al.intervene(model, batch, edit):
        found = al.generate(model, batch, max_new_tokens=NEW)
    assert_same(found, al.generate(model, batch, max_new_tokens=NEW, edit=edit))


def test_a_model_whose_cache_is_wrong_runs_whole_rows(monkeypatch):
    (model, shapes), batch = steered(), ragged_batch()
    kind = type(adapt(model))
    right = kind.next_logits
    monkeypatch.setattr(kind, "next_logits", lambda *given: right(*given).roll(1, -1))
    found = al.generate(model, batch, max_new_tokens=2)
    assert not own_cache_works(adapt(model))
    assert shapes == [(5, 15), (5, 16)]
    assert_same(found, on_whole_rows(model, batch, max_new_tokens=2))


@pytest.mark.parametrize("route", ["auto", "plain"])
def test_a_projection_reads_what_an_edit_has_left(model, route):
    batch, edit = ragged_batch(), al.Ablate("span", "mlp_out")
    project = Projection("mlp_out", torch.ones(3, 32, 1))
    with al.options(route=route):
        found = al.generate(model, batch, max_new_tokens=2, edit=edit, project=project)
    for projected, real, span in zip(found.projected, batch.real, batch.mask("span"), strict=True):
        assert torch.equal(projected[: real.sum(), 0] == 0, span[real])
