"""An edit that is held to some layers applies only there, in every kind of call."""

import pytest
import torch

import anchorlens as al
from tests.core import oracle
from tests.core.oracle import close, ragged_batch
from tests.core.test_edits import through_hooks
from tests.core.test_sites import ROUTES, check, scores

ANSWER, BATCH, DONOR = al.LogProb("answer"), ragged_batch("left")[:3], ragged_batch(seed=1)[:3]
ABLATE, KNOCKOUT = al.Ablate("span", "mlp_out"), al.Knockout("span")
BOTH = ABLATE.at(0) + KNOCKOUT.at(-1)


def both_hooks(row, at):
    def zero(x, hook):
        return x.index_fill(1, torch.tensor(at["span"]), 0)

    return [("blocks.0.hook_mlp_out", zero), *oracle.knockout_hooks(at["span"], [2])]


def test_two_edits_at_two_layers_are_one_edit(model):
    expected = scores(model, BATCH, both_hooks)
    check(model, BATCH, BOTH, expected)
    with al.intervene(model, BATCH, BOTH):
        close(through_hooks(model, BATCH, []), expected)
    swept = al.sweep(model, BATCH, al.Ablate("span.last", "z"), ANSWER, under=BOTH)
    close(swept.baseline[:, 0], expected)
    assert BOTH.at([0, 2]).label.endswith("Knockout of span in layer -1) in layers 0, 2")


@pytest.mark.parametrize("route", ROUTES)
def test_generation_under_a_held_edit(model, route):
    with al.options(route=route):
        found = al.generate(model, BATCH, max_new_tokens=2, edit=BOTH)
    for row, (tokens, at) in enumerate(oracle.rows_of(BATCH)):
        whole = torch.cat([tokens, torch.tensor([found.tokens[row]])], 1)
        logits = oracle.run(model, whole, both_hooks(row, at))[0]
        close(found.logits[row], logits[tokens.shape[1] - 1 : -1].amax(-1))


def test_heads_by_layer_compose_with_it(model):
    patch = al.Patch("span", DONOR, "z", heads=[(0, 3), (1, 0)])
    each = [al.Patch("span", DONOR, "z", heads=head).at(k) for k, head in [(0, 3), (1, 0)]]
    expected = al.read(model, BATCH, ANSWER, edit=each[0] + each[1] + KNOCKOUT.at(2))
    check(model, BATCH, patch + KNOCKOUT.at(2), expected)
    check(model, BATCH, (patch + KNOCKOUT.at(2)).at(range(3)), expected)


@pytest.mark.parametrize("route", ROUTES)
def test_a_step_applies_the_parts_that_are_held_to_its_layers(model, route):
    with al.options(route=route):
        each = al.sweep(model, BATCH, {"both": BOTH, "free": KNOCKOUT}, ANSWER).intervened
        summed = al.sweep(model, BATCH, BOTH, ANSWER, al.cumulative()).intervened
    close(each[:, 0, 0], al.read(model, BATCH, ANSWER, edit=ABLATE, layers=0))
    close(each[:, 0, 2], each[:, 1, 2])
    assert each.isnan().any(0).tolist() == [[False, True, False], [False] * 3]
    close(summed[:, 1], each[:, 0, 0])
    close(summed[:, 2], scores(model, BATCH, both_hooks))


def test_steps_at_which_nothing_applies_are_gaps(model):
    patch, probes = al.Patch("span", DONOR, "q"), oracle.random_probes(model, "span", "attn_out")
    for readout, schedule in [(ANSWER, al.each_head()), (probes, al.each_layer())]:
        free, held = (
            al.sweep(model, BATCH, edit, readout, schedule, normalize="mean")
            for edit in (patch, patch.at(1))
        )
        close(held.effect[:, 1], free.effect[:, 1], 1e-3)
        assert held.effect[:, [0, 2]].isnan().all()
    assert held.plot().data
    directions = torch.ones(3, 1, 32) * torch.tensor([0, 1, 0])[:, None, None]
    for edit in (al.Ablate("span", "z", heads={1: [0]}), al.Project("span", directions)):
        for run in (al.sweep, al.attribute):
            assert run(model, BATCH, edit, ANSWER).effect[0].isnan().tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: al.read(m, BATCH, ANSWER, edit=BOTH, layers=0), "held to layer 2"),
        (lambda m: al.read(m, BATCH, ANSWER, edit=ABLATE.at(0).at(1)), "held to layer 0"),
        (lambda m: al.read(m, BATCH, ANSWER, edit=ABLATE.at(3)), "No layer 3"),
        (lambda m: al.read(m, BATCH, al.Activations("z", "all", [1]), edit=ABLATE.at(2)), "reach"),
        (lambda m: al.sweep(m, BATCH, BOTH, ANSWER, al.Schedule("one", lambda *_: [1])), "none"),
        (lambda m: al.Knockout("span", heads={2: [0]}).at(1).hooks(m, BATCH), "names layer 2"),
        (lambda m: ABLATE.at([]), "No layers"),
        (lambda m: ABLATE.at(None), "must be an integer"),
        (lambda m: ABLATE.at("subject"), "must be an integer"),
    ],
)
def test_layers_that_contradict_each_other_are_refused(model, call, message):
    with pytest.raises(al.AnchorlensError, match=message):
        call(model)
