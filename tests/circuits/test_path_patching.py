"""`PathPatch` equals the brute-force oracle, and works with the rest of the library."""

import pytest
import torch

import anchorlens as al
from tests.circuits.cases import ANSWER, by_brute_force, circuit_model, paired
from tests.core.oracle import close, random_probes
from tests.tiny import slow

FAMILIES = ["gemma2", *slow("gpt2", "gpt_neox", "qwen3")]
ROUTES = ["auto", "plain"]


def at_span(senders, receivers):
    return lambda s, r, masks: masks["span"] & (s in senders and r in receivers)


def on_both_routes(work):
    with al.options(route="plain"):
        plain = work()
    with al.options(batch_tokens=16):
        close(work(), plain)
    close(work(), plain)
    return plain


@pytest.mark.parametrize("family", FAMILIES)
def test_paths_equal_brute_force(family):
    model, (batch, donor) = circuit_model(family), paired("left", n_rows=2)
    first = {f"a0.h{head}" for head in range(4)}
    cases = [
        (
            al.PathPatch("span", donor, heads={0: [1, 3]}, to={1: [0, 1]}, to_site=["q", "k", "v"]),
            at_span({"a0.h1", "a0.h3"}, {f"a1.h{h}<{site}>" for h in (0, 1) for site in "qkv"}),
        ),
        (
            al.PathPatch("span", donor, "attn_out", to=[(1, 1)], to_site="v")
            + al.PathPatch("span", donor, "mlp_out", to=[(1, 1)], to_site="v")
            + al.PathPatch("span", donor, "resid_pre", to=[(1, 1)], to_site="v").at(0),
            at_span(first | {"m0", "input"}, {"a1.h1<v>"}),
        ),
        (
            al.PathPatch("all", donor, heads=[2], to=[0, 1], to_site="mlp_in"),
            lambda s, r, _: s in ("a0.h2", "a1.h2") and r in ("m0", "m1"),
        ),
        (
            al.PathPatch("all", donor, heads=[2], to="logits"),
            lambda s, r, _: s in ("a0.h2", "a1.h2") and r == "logits",
        ),
    ]
    for edit, from_donor in cases:
        found = on_both_routes(lambda edit=edit: al.read(model, batch, ANSWER, edit=edit))
        close(found, by_brute_force(model, batch, donor, from_donor))
        assert (found - al.read(model, batch, ANSWER)).abs().max() > 1e-3


@pytest.mark.slow
def test_a_later_sender_passes_on_what_it_has_received():
    model, (batch, donor) = circuit_model(layers=3), paired(n_rows=1)
    edit = al.PathPatch("span", donor, heads=[0], to=[(1, 0), (2, 1)], to_site="v")
    edges = at_span({"a0.h0", "a1.h0"}, {"a1.h0<v>", "a2.h1<v>"})
    close(al.read(model, batch, ANSWER, edit=edit), by_brute_force(model, batch, donor, edges))


def test_each_head_moves_the_sender_and_leaves_the_receivers():
    model, (batch, donor) = circuit_model(layers=3), paired("left")
    to = {"to": [(1, 0), (2, 1)], "to_site": "k"}
    edit = al.PathPatch("span", donor, **to)
    effect = on_both_routes(lambda: al.sweep(model, batch, edit, ANSWER, al.each_head()).effect)
    for layer, head in [(0, 0), (0, 3), (1, 2)]:
        one = al.PathPatch("span", donor, heads=[(layer, head)], **to)
        change = al.read(model, batch, ANSWER, edit=one) - al.read(model, batch, ANSWER)
        close(effect[:, layer, head], change)
    assert effect[:, :2].abs().amax(0).min() > 1e-4
    close(effect[:, 2], torch.zeros(3, 4))
    gap = al.read(model, donor, ANSWER) - al.read(model, batch, ANSWER)
    shares = al.sweep(model, batch, edit, ANSWER, al.each_head(), normalize=True).effect
    close(shares * gap[:, None, None], effect)


@pytest.mark.parametrize(
    "schedule",
    [al.cumulative(), al.each_position(), al.window(2)],
    ids=lambda schedule: schedule.name,
)
def test_other_schedules_and_a_dict_of_paths(schedule):
    model, (batch, donor) = circuit_model(layers=3), paired()
    edits = {s: al.PathPatch("span", donor, "mlp_out", to={2: [0, 1]}, to_site=s) for s in "kv"}
    effect = on_both_routes(lambda: al.sweep(model, batch, edits, ANSWER, schedule).effect)
    close(effect[:, 1], al.sweep(model, batch, edits["v"], ANSWER, schedule).effect)
    assert effect.abs().max() > 1e-2


def test_a_path_under_a_sweep_and_beside_an_edit_of_the_stream():
    model, (batch, donor) = circuit_model(layers=3), paired()
    path = al.PathPatch("span", donor, to={2: [0]}, to_site="v")
    double = al.Transform("span", lambda x, where: 2 * x)
    curve = on_both_routes(lambda: al.sweep(model, batch, double, ANSWER, under=path).intervened)
    for edit in (path + double.at(2), double.at(2) + path):
        close(curve[:, 2], al.read(model, batch, ANSWER, edit=edit))


def test_attribute_estimates_the_path_and_not_the_whole_patch():
    model, (batch, donor) = circuit_model(layers=3), paired()
    edit = al.PathPatch("all", donor, to=[(2, 1)], to_site="v")
    estimate = al.attribute(model, batch, edit, ANSWER, al.each_head()).effect.mean(0)
    edges = al.attribute_edges(model, batch, donor, ANSWER).to_frame()
    scores = edges[edges.receiver == "a2.h1<v>"].set_index("sender").score
    close(estimate[:2], [[scores[f"a{k}.h{head}"] for head in range(4)] for k in range(2)])
    with pytest.raises(al.AnchorlensError, match="use attribute_edges"):
        al.attribute(model, batch, edit, ANSWER, method="integrated")


def test_as_hooks_and_in_generation():
    model, (batch, donor) = circuit_model(), paired()
    edit = al.PathPatch("span", donor, "mlp_out", to={1: [0, 1]}, to_site=["k", "v"])
    last, hooks = batch.mask("all.last"), edit.hooks(model, batch)
    top = al.read(model, batch, lambda logits, b: logits[b.mask("all.last")], edit=edit)
    for _ in range(2):
        logits = model.run_with_hooks(
            batch.tokens, attention_mask=batch.attention_mask, fwd_hooks=hooks
        )
        close(logits[last], top)
    texts = []
    for route in ROUTES:
        with al.options(route=route):
            texts.append(al.generate(model, batch, max_new_tokens=4, edit=edit).text)
    assert texts[0] == texts[1] != al.generate(model, batch, max_new_tokens=4).text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"to": (1, 0)}, "heads by layer"),
        ({"to": None}, "heads by layer"),
        ({"to": []}, "No heads"),
        ({"to": "logit"}, "or else 'logits'"),
        ({"to": "logits", "to_site": "k"}, "no to_site"),
        ({"to": [(1, 0)], "to_site": "qk"}, "a list of those"),
        ({"to": [(1, 2)], "to_site": "v"}, "2 key-value heads"),
        ({"to": [(5, 0)]}, "No layer 5"),
        ({"to": [(0, 0)]}, "No path leads"),
        ({"to": [(1, 0)], "heads": [(1, 1)]}, "No path leads"),
        ({"to": "logits", "site": "v"}, "Unknown sender site"),
        ({"to": "logits", "site": "resid_pre"}, r"Add .at\(0\)"),
    ],
)
def test_bad_arguments(arguments, message):
    batch, donor = paired()
    with pytest.raises(al.AnchorlensError, match=message):
        al.read(circuit_model(), batch, ANSWER, edit=al.PathPatch("span", donor, **arguments))


def test_receivers_after_the_readout_are_an_error_and_not_a_flat_curve():
    model, (batch, donor) = circuit_model(layers=3), paired()
    probe = random_probes(model).at(1)
    with pytest.raises(al.AnchorlensError, match="cannot reach"):
        al.sweep(model, batch, al.PathPatch("span", donor, to=[(2, 0)], to_site="k"), probe)
