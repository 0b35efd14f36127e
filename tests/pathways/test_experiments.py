"""Each experiment finds the one head left to carry the question, and nothing when none is."""

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

import anchorlens as al
from anchorlens import pathways
from anchorlens.models import describe
from tests.tiny import tiny_model

CARRIER_LAYER, CARRIER_HEAD, PROBE_LAYER = 1, 2, 2
CORRECT = [True, False, True]
ROWS = [
    [1, 10, 11, 12, 13, 14, 15, 2, 30, 31, 3],
    [1, 16, 17, 18, 19, 2, 32, 3],
    [1, 20, 21, 22, 23, 24, 25, 26, 27, 2, 33, 34, 35, 3],
]
ANCHORS = {
    "prompt": [range(8), range(6), range(10)],
    "question": [range(1, 7), range(1, 5), range(1, 9)],
    "relation": [[2], [1], [3]],
    "subject": [[4, 5], [3, 4], [6]],
    "exact_question": [[2, 4, 5], [1, 3, 4], [3, 6]],
    "answer": [[8, 9, 10], [6, 7], [10, 11, 12, 13]],
    "exact_answer": [[8, 9], [6], [11, 12]],
}


def silenced(keep):
    """A model whose attention writes nothing, except in the (layer, head) pairs to keep."""
    model = tiny_model()
    with torch.no_grad():
        for layer, block in enumerate(model.blocks):
            for head in range(model.cfg.n_heads):
                block.attn.W_O[head] *= (layer, head) in keep
    return model


@pytest.fixture(scope="module")
def planted():
    return silenced({(CARRIER_LAYER, CARRIER_HEAD)})


@pytest.fixture(scope="module")
def null():
    return silenced(set())


@pytest.fixture(scope="module")
def batch():
    return al.Batch.from_rows(ROWS, ANCHORS)


@pytest.fixture(scope="module")
def probes(planted, batch):
    info = describe(planted)
    weight = torch.randn(info.n_layers, info.d_model, generator=torch.Generator().manual_seed(0))
    scale = al.read(planted, batch, pathways.POSITIONS["mlp_out/answer"]).norm(dim=-1).mean(0)
    return pathways.probes_at("mlp_out/answer", weight / scale[:, None], torch.zeros(len(weight)))


def patched(part):
    def run(model, batch, probes, donor=None):
        return pathways.token_patching(model, batch, donor or batch[[1, 2, 0]], probes, part)

    return run


EDITS = {
    "knockout": pathways.knockout,
    "random_knockout": pathways.random_knockout,
    "answer_only": pathways.answer_only,
    **{f"patch_{part}": patched(part) for part in ("subject", "relation", "both", "random")},
}


@pytest.mark.parametrize("name", EDITS)
def test_an_effect_starts_at_the_layer_that_carries_the_question(name, planted, batch, probes):
    effect = (EDITS[name](planted, batch, probes) - al.read(planted, batch, probes)).abs()
    assert effect[:, :CARRIER_LAYER].max() < 1e-6
    assert effect[:, CARRIER_LAYER:].min() > 1e-5


@pytest.mark.parametrize("name", EDITS)
def test_there_is_no_effect_when_nothing_carries_it(name, null, batch, probes):
    assert_close(EDITS[name](null, batch, probes), al.read(null, batch, probes))


@pytest.mark.parametrize("name", EDITS)
def test_a_row_alone_gives_the_same_numbers(name, model, batch, probes):
    together = EDITS[name](model, batch, probes)
    for row in range(3):
        donor = [batch[[(row + 1) % 3]].keep("all")] if name.startswith("patch") else []
        assert_close(EDITS[name](model, batch[[row]].keep("all"), probes, *donor)[0], together[row])


def test_one_pass_equals_a_knockout_up_to_each_layer(model, batch, probes):
    found = pathways.knockout(model, batch, probes)
    with al.options(route="plain"):
        for layer in range(found.shape[1]):
            edit = al.Knockout("exact_question")
            expected = al.read(model, batch, probes, edit=edit, layers=range(layer + 1))
            assert_close(found[:, layer], expected[:, layer])


def test_the_knockout_hides_the_exact_tokens_and_the_control_does_not(model, batch, probes):
    other = al.Batch(batch.tokens + 40 * batch.mask("exact_question"), batch.anchors, batch.real)
    assert_close(pathways.knockout(model, other, probes), pathways.knockout(model, batch, probes))
    controls = [pathways.random_knockout(model, each[[1]], probes) for each in (batch, other)]
    assert (controls[0] - controls[1]).abs().max() > 1e-4


def test_random_tokens_are_as_many_other_words_of_the_question(batch):
    draws = torch.stack([pathways.random_tokens(batch, seed) for seed in range(30)])
    assert (draws.sum(-1) == torch.tensor([3, 1, 2])).all()
    assert torch.equal(
        draws.any(0), batch.mask(al.Anchor("question") & ~al.Anchor("exact_question"))
    )


def test_answer_only_runs_the_opening_token_and_the_response(model, batch, probes):
    by_hand = al.Batch.from_rows([[1, 30, 31, 3]], {"exact_answer": [[1, 2]]})
    assert_close(pathways.answer_only(model, batch, probes)[:1], al.read(model, by_hand, probes))


def test_patching_runs_the_donors_words_with_the_rows_own_answer(model, batch, probes):
    row = [1, 10, 22, 12, 25, 15, 2, 30, 31, 3]
    by_hand = al.Batch.from_rows([row], {"exact_answer": [[7, 8]]})
    found = pathways.token_patching(model, batch[[0]], batch[[2]], probes)
    assert_close(found, al.read(model, by_hand, probes))


def test_the_nine_positions_are_where_their_names_say(model, batch):
    found = pathways.read_untouched(model, batch)
    _, cache = model.run_with_cache(torch.tensor(ROWS[2:]))
    places = {"answer": 12, "before": 10, "final": 13}
    wanted = {
        f"{s}/{t}": (s, places[t]) for s in ("mlp_out", "attn_out", "resid_post") for t in places
    }
    for name, (site, place) in (wanted | {"question_only": ("mlp_out", 9)}).items():
        assert_close(found[name][2, 1], cache[f"blocks.1.hook_{site}"][0, place], atol=1e-4, rtol=0)
    assert set(pathways.read_knockout(model, batch)) == {f"knockout/{name}" for name in wanted}


def test_sweeps_find_the_carrying_layer_and_head(planted, null, batch, probes):
    window = pathways.window_sweep(planted, batch, probes, PROBE_LAYER, width=1).effect
    assert (window.abs() > 1e-6).nonzero()[:, 1].tolist() == [CARRIER_LAYER] * 3
    heads = pathways.head_sweep(planted, batch, probes, PROBE_LAYER).effect
    assert (heads.abs() > 1e-6).nonzero()[:, 1:].tolist() == [[CARRIER_LAYER, CARRIER_HEAD]] * 3
    for run in (pathways.window_sweep, pathways.head_sweep):
        assert run(null, batch, probes, PROBE_LAYER).effect.abs().max() < 1e-6


def test_saliency_lies_in_the_carrying_layer(planted, null, batch, probes):
    for found in pathways.saliency(planted, batch, probes, PROBE_LAYER, CORRECT).values():
        assert found.nonzero()[:, 1].tolist() == [CARRIER_LAYER] * 3
    for found in pathways.saliency(null, batch, probes, PROBE_LAYER, CORRECT).values():
        assert not found.any()


def test_saliency_equals_finite_differences(model, batch, probes):
    """Scaling one edge by 1 + e changes the loss by e * A * dL/dA."""
    row, step, heads = 1, 0.03, describe(model).n_heads
    keys, (read_at,) = ANCHORS["exact_question"][row], ANCHORS["exact_answer"][row]
    later = [(q, k) for k in keys for q in range(k, len(ROWS[row])) if q not in keys]
    edges = torch.tensor([(head, *edge) for head in range(heads) for edge in later])
    tokens = torch.tensor([ROWS[row]] * len(edges))

    def losses(layer, factor):
        def scale(pattern, hook):
            pattern = pattern.clone()
            pattern[torch.arange(len(edges)), *edges.T] *= factor
            return pattern

        seen = []
        hooks = [
            (f"blocks.{layer}.attn.hook_pattern", scale),
            (f"blocks.{PROBE_LAYER}.hook_mlp_out", lambda x, hook: seen.append(x[:, read_at])),
        ]
        with torch.no_grad():
            model.run_with_hooks(tokens, fwd_hooks=hooks)
        logits = seen[0].double() @ probes.weight[PROBE_LAYER].double()
        return binary_cross_entropy_with_logits(logits, logits * 0 + CORRECT[row], reduction="none")

    slopes = torch.stack([losses(k, 1 + step) - losses(k, 1 - step) for k in range(3)]) / (2 * step)
    expected = {
        "later": slopes.abs().sum(1),
        "answer": slopes[:, edges[:, 1] == read_at].abs().sum(1),
    }
    for name, found in pathways.saliency(model, batch, probes, PROBE_LAYER, CORRECT).items():
        print(name, "largest relative error", (found[row] / expected[name] - 1).abs().max())
        assert_close(found[row].double(), expected[name], rtol=5e-3, atol=0)
