"""Edge scores and circuits equal the brute-force oracle."""

import zlib
from collections import defaultdict

import pytest
import torch

import anchorlens as al
from tests.circuits import brute_force
from tests.circuits.cases import ANSWER, by_brute_force, circuit_model, paired
from tests.core.oracle import close, log_prob, random_probes, rows_of
from tests.tiny import HOOKED, slow

FAMILIES = ["gemma2", *slow("gpt2", "gpt_neox", "qwen3")]
OPTIONS = [{}, {"route": "plain"}, {"batch_tokens": 8}]


def scores_of(circuit):
    table = circuit.to_frame()
    return table.set_index(list(table.columns[:-1])).score.sort_index()


def same_scores(one, other):
    assert one.index.equals(other.index)
    close(torch.tensor(one.to_numpy()), other.tolist())


def coin(*edge):
    return zlib.crc32(repr(edge).encode()) % 3 > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_circuit_equals_brute_force(family):
    model, (batch, donor) = circuit_model(family), paired("left", n_rows=2)
    work = model, batch, donor, ANSWER
    every = al.attribute_edges(*work, by="span")
    circuit = every.select([edge for edge in scores_of(every).index if coin(*edge)])

    def from_donor(s, r, masks):
        return torch.where(masks["span"], not coin(s, r, "span"), not coin(s, r, "other"))

    expected = by_brute_force(model, batch, donor, from_donor)
    for options in OPTIONS:
        with al.options(**options):
            close(circuit.evaluate(*work), expected)
    close(every.evaluate(*work), al.read(model, batch, ANSWER))
    close(every.top(0).evaluate(*work), al.read(model, donor, ANSWER))


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_are_the_slopes_of_brute_force(family):
    model, (batch, donor) = circuit_model(family), paired("left", n_rows=2)
    weights = defaultdict(lambda: torch.zeros((), requires_grad=True))

    def from_donor(s, r, masks):
        return torch.where(masks["span"], weights[s, r, "span"], weights[s, r, "other"])

    by_brute_force(model, batch, donor, from_donor).mean().backward()
    for options in OPTIONS:
        with al.options(**options):
            scores = scores_of(al.attribute_edges(model, batch, donor, ANSWER, by="span"))
        assert set(scores.index) == set(weights)
        close(torch.tensor(scores.to_numpy()), [weights[edge].grad for edge in scores.index])
    whole = scores_of(al.attribute_edges(model, batch, donor, ANSWER))
    same_scores(scores.groupby(["sender", "receiver"]).sum(), whole)
    split = al.attribute_edges(model, batch, donor, ANSWER, by="span")
    same_scores(scores_of(split.without_anchors()), whole)


def test_integrated_gradients_equal_a_loop_by_hand():
    model, (batch, donor) = circuit_model(), paired("left")
    edges, expected = [("m0", "logits"), ("input", "m0"), ("m0", "m1")], torch.zeros(3)
    receivers = [("resid_post", 1), ("mlp_in", 0), ("mlp_in", 1)]
    senders = [("mlp_out", 0), ("resid_pre", 0), ("mlp_out", 0)]
    for (tokens, anchors), (other, _) in zip(rows_of(batch), rows_of(donor), strict=True):
        own, given = brute_force.outputs(model, tokens), brute_force.outputs(model, other)
        for share in (0, 1 / 3, 2 / 3):
            gates = torch.zeros(3, requires_grad=True)
            mixed = given["resid_pre", 0].lerp(own["resid_pre", 0], share)
            hooks = [("resid_pre", 0, lambda _, mixed=mixed: mixed)]
            for gate, sender, receiver in zip(gates, senders, receivers, strict=True):
                hooks.append((*receiver, (gate * (given[sender] - own[sender])).add))
            log_prob(
                brute_force.trace(model, tokens, hooks, [])[0], tokens, anchors["answer"]
            ).backward()
            expected += gates.grad / 9
    for options in OPTIONS:
        with al.options(**options):
            scores = scores_of(al.attribute_edges(model, batch, donor, ANSWER, steps=3))
        close(torch.tensor(scores[edges].to_numpy()), expected)


@pytest.mark.parametrize("family", slow("gemma2", "gpt2"))
def test_integrated_scores_of_the_input_add_up_to_the_gap(family):
    model, (batch, donor) = circuit_model(family), paired(n_rows=1)
    table = al.attribute_edges(model, batch, donor, ANSWER, steps=24).to_frame()
    gap = float(al.read(model, donor, ANSWER) - al.read(model, batch, ANSWER))
    assert table.score[table.sender == "input"].sum() == pytest.approx(gap, rel=0.15)


@pytest.mark.parametrize(
    ("site", "last"),
    [("mlp_out", "m1"), ("resid_post", "readout"), ("resid_mid", "readout"), ("z", "a1.h1<v>")],
)
def test_a_circuit_ends_at_what_a_probe_reads(site, last):
    model, (batch, donor) = circuit_model(layers=3), paired()
    work = model, batch, donor, (probe := random_probes(model, site=site).at(1))
    edges = al.attribute_edges(*work)
    table = edges.to_frame()
    assert edges.graph.receivers[-1] == last
    assert not table.receiver.str.match("a2|m2|logits").any()
    close(edges.evaluate(*work), al.read(model, batch, probe))
    close(edges.top(0).evaluate(*work), al.read(model, donor, probe))
    # The edges out of a component add up to the estimate for the whole component.
    whole = al.attribute(model, batch, al.Patch("all", donor, "mlp_out"), probe).effect[:, 0].mean()
    assert table.score[table.sender == "m0"].sum() == pytest.approx(float(whole), abs=1e-5)
    with pytest.raises(al.AnchorlensError, match=f"ends at {site} of layer 1"):
        edges.evaluate(model, batch, donor, ANSWER)


@pytest.mark.parametrize("by", [None, ["span", "answer"]])
def test_pruning_changes_nothing_and_connected_circuits_fill_their_size(by):
    model, (batch, donor) = circuit_model(layers=3), paired()
    work = model, batch, donor, ANSWER
    edges = al.attribute_edges(*work, by=by)
    top = edges.top(24)
    assert list(top.to_frame().score.abs()) == sorted(edges.to_frame().score.abs())[::-1][:24]
    assert 0 < len(top.prune()) < len(top) == 24
    close(top.prune().evaluate(*work), top.evaluate(*work))
    connected = edges.top(24, connected=True)
    assert len(top.prune()) < len(connected) == len(connected.prune()) <= 24
    assert edges.top(24, supporting=True).to_frame().score.max() < 0 < top.to_frame().score.max()


def test_rows_and_donors_of_different_lengths():
    model = circuit_model()
    rows = [[5, 6, 7, 8, 9, 10], [5, 6, 11, 9, 10], [5, 20, 21, 22, 23, 9, 10]]
    batch = al.Batch.from_rows(rows, {"span": [[2, 3], [2], [2, 3, 4]], "answer": [[-1]] * 3})
    work = model, batch, (donor := batch[[1, 2, 0]]), ANSWER
    with pytest.raises(al.AnchorlensError, match=r"6 tokens and 5\) in rows 0, 1, 2. Choose align"):
        al.attribute_edges(*work)
    for align in ("end", "start"):
        edges = al.attribute_edges(*work, align=align)
        close(edges.top(0).evaluate(*work), al.read(model, donor, ANSWER))
        close(edges.evaluate(*work), al.read(model, batch, ANSWER))
        with al.options(route="plain"):
            same_scores(scores_of(al.attribute_edges(*work, align=align)), scores_of(edges))


@pytest.mark.parametrize(
    ("own", "other", "align", "expected"),
    [
        ("abXYZcd", "abPcd", "end", [0, 1, 2, 2, 2, 3, 4]),
        ("abXcd", "abPQRcd", "end", [0, 1, 4, 5, 6]),
        ("abXYcd", "abPQRcd", "start", [0, 1, 2, 3, 5, 6]),
        ("aNXb", "aNPQb", "end", [0, 1, 3, 4]),
        ("aXYbZ", "aPbQR", "end", [0, 1, 1, 2, 4]),
        ("abxyd", "abpd", "end", [0, 1, 2, 2, 3]),
    ],
)
def test_tokens_are_paired_span_by_span(own, other, align, expected):
    from anchorlens.circuits.pairing import pair_tokens

    def batch(text):
        capitals = [i for i, letter in enumerate(text) if letter.isupper()]
        return al.Batch.from_rows([list(map(ord, text))], {"span": [capitals]})

    assert pair_tokens(batch(own), batch(other), align)[0].tolist() == expected


def test_a_row_that_equals_its_donor_adds_nothing():
    model, (batch, donor) = circuit_model(), paired()
    both = al.attribute_edges(model, batch[[0, 1]], al.Batch.concat([donor[0], batch[1]]), ANSWER)
    same_scores(
        2 * scores_of(both), scores_of(al.attribute_edges(model, batch[0], donor[0], ANSWER))
    )


@pytest.mark.parametrize(
    "readout",
    [al.Attention("answer", "span", head=(1, 2)), al.LogitLens("answer", layers=[0])],
    ids=["attention", "lens"],
)
def test_attention_and_the_logit_lens_are_readouts_too(readout):
    model, (batch, donor) = circuit_model(), paired()
    edges = al.attribute_edges(model, batch, donor, readout)
    assert edges.scores.abs().max() > 1e-3
    close(
        edges.top(0).evaluate(model, batch, donor, readout),
        al.read(model, donor, readout).flatten(),
    )


def test_faithfulness_and_figures():
    model, (batch, donor) = circuit_model(), paired()
    work = model, batch, donor, ANSWER
    edges = al.attribute_edges(*work, steps=2, by={"<b>span</b>": "span"})
    curve = edges.faithfulness(*work, sizes=[30, 10**6])
    table, (full, empty) = (
        curve.summary(),
        (al.read(model, b, ANSWER).mean() for b in (batch, donor)),
    )
    small = (edges.top(30).evaluate(*work).mean() - empty) / (full - empty)
    assert list(table.edges) == [30, len(edges)]
    close(torch.tensor(table.value.to_numpy()).float(), [small, 1.0], 1e-3)
    assert "from the donor" in curve.plot().layout.annotations[0].text

    figure = edges.top(30).plot()
    assert al.plots.to_frame(figure).sender.tolist() == edges.top(30).to_frame().sender.tolist()
    labels = " ".join(trace.hovertemplate or "" for trace in figure.data)
    assert "&lt;b&gt;span" in labels
    assert all(
        f"{s} → {r}".replace("<", "&lt;").replace(">", "&gt;") in labels
        for s, r, _ in scores_of(edges.top(30)).index
    )


def test_kl_is_attributed_with_steps_and_evaluated():
    model, (batch, donor) = circuit_model(), paired()
    work = model, batch, donor, al.KL()
    with pytest.raises(al.AnchorlensError, match="steps=5"):
        al.attribute_edges(*work)
    edges = al.attribute_edges(*work, steps=2)
    with al.options(route="plain"):
        same_scores(scores_of(al.attribute_edges(*work, steps=2)), scores_of(edges))
    close(edges.evaluate(*work), torch.zeros(3))
    close(edges.top(0).evaluate(*work), al.read(model, batch, al.KL(), edit=al.Patch("all", donor)))


def test_the_model_is_left_as_it_was_and_a_users_hook_applies():
    model, (batch, donor) = circuit_model("gpt2").requires_grad_(True), paired()
    work = model, batch, donor, ANSWER
    with model.hooks([("blocks.0.hook_mlp_out", lambda x, hook: 2 * x)]), torch.inference_mode():
        edges = al.attribute_edges(*work)
        close(edges.top(0).evaluate(*work), al.read(model, donor, ANSWER))
    assert not torch.allclose(edges.scores, al.attribute_edges(*work).scores, atol=1e-3)
    assert all(w.requires_grad and w.grad is None for w in model.parameters())
    assert al.route(model, 8).name == "engine"
    model.requires_grad_(False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, *slow(torch.float16)])
def test_half_precision(dtype):
    batch, donor = paired()
    exact = al.attribute_edges(circuit_model("gemma2"), batch, donor, ANSWER)
    model = circuit_model("gemma2", dtype=dtype)
    edges = al.attribute_edges(model, batch, donor, ANSWER)
    close(edges.top(0).evaluate(model, batch, donor, ANSWER), al.read(model, donor, ANSWER), 0.1)
    # A `HookedTransformer` draws other weights in another dtype.
    assert HOOKED or scores_of(edges).corr(scores_of(exact)) > 0.98


def test_bad_arguments():
    model, (batch, donor) = circuit_model(), paired()
    work = model, batch, donor, ANSWER
    edges = al.attribute_edges(*work)
    calls = {
        "differs only after": lambda: al.attribute_edges(
            model, batch[0], donor[0], al.LogitDiff(5, 9, at="all.first")
        ),
        "has no scale": lambda: edges.faithfulness(model, batch, batch, ANSWER, sizes=5),
        "row for row": lambda: al.attribute_edges(model, batch, donor[:2], ANSWER),
        "steps must be at least 1": lambda: al.attribute_edges(*work, steps=0),
        "overlap": lambda: al.attribute_edges(*work, by=["span", "all"]),
        "by must be": lambda: al.attribute_edges(*work, by=True),
        "Unknown align": lambda: al.attribute_edges(*work, align="mean"),
        "probes.at": lambda: al.attribute_edges(*work[:3], random_probes(model)),
        "one number": lambda: al.attribute_edges(*work[:3], al.TokenScores("answer")),
        "no gradient": lambda: al.attribute_edges(*work[:3], lambda x, _: x[:, 0].argmax(-1)),
        "n must be at least 0": lambda: edges.top(-1),
        "not an edge": lambda: edges.select([("m1", "m0")]),
        "pairs such as": lambda: edges.select(("m0", "m1")),
        "no edges to draw": lambda: edges.top(0).plot(),
        "positive": lambda: edges.faithfulness(*work, sizes=[0]),
        "another shape": lambda: edges.evaluate(circuit_model("gpt2"), *work[1:]),
    }
    for message, call in calls.items():
        with pytest.raises(al.AnchorlensError, match=message):
            call()
