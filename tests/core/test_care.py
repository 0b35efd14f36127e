"""Bad input is refused by name, and a model is left as it was found."""

import subprocess
import sys

import pytest
import torch

import anchorlens as al
from tests.core.oracle import close, ragged_batch, random_probes
from tests.tiny import HOOKED, save_tiny, tiny_model

ANSWER = al.LogProb("answer")
BATCH = ragged_batch()
GAPPY = BATCH.with_anchors(gappy=BATCH.anchors["span"] & (torch.arange(5) != 3)[:, None])


@pytest.mark.parametrize(
    ("edit", "readout", "message"),
    [
        (al.Knockout("gappy"), ANSWER, "'gappy' is empty in row 3"),
        (al.Knockout("span"), al.LogProb("gappy"), "'gappy' is empty in row 3"),
        (al.Knockout("spam"), ANSWER, "Unknown anchor 'spam'.*span"),
        (al.Ablate("span", "mlp"), ANSWER, "Unknown site 'mlp'.*mlp_out"),
        (al.Ablate("span"), al.Activations("pattern", "span"), "Read it with Attention"),
        (al.Ablate("span", "v", heads=[3]), ANSWER, "No head 3.*2 key-value heads"),
        (al.Ablate("span", heads=[0]), ANSWER, "has no heads"),
        (al.Knockout("span", heads=[]), ANSWER, "No heads"),
        (al.Knockout("answer"), ANSWER, "no edge to edit"),
        (al.Ablate("answer"), al.Activations("mlp_out", "span"), "cannot reach the readout"),
        (al.Ablate("span", "resid_post"), al.Activations("mlp_out", "answer"), "cannot reach"),
        (al.Knockout("span"), al.LogProb("span"), "first token.*row 3"),
        (al.Patch("span", BATCH[:2]), ANSWER, "donor has 2 rows"),
        (al.Rescale("span", None, torch.ones(3)), ANSWER, r"factor has shape \[3\]"),
        (al.Knockout("span"), al.Probes(torch.ones(2, 32), torch.ones(2)), r"needs \[3, 32\]"),
        (al.Knockout("span"), lambda logits, batch: logits.mean(), "one value for each"),
    ],
)
def test_a_sweep_that_makes_no_sense_is_an_error(model, edit, readout, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.sweep(model, GAPPY, edit, readout)


@pytest.mark.parametrize(("layers", "message"), [([], "No layers"), ([3], "No layer 3")])
def test_layers_must_exist(model, layers, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.Knockout("span").hooks(model, BATCH, layers)


def test_parallel_blocks_have_no_resid_mid():
    with pytest.raises(al.AnchorlensError, match="parallel"):
        al.sweep(tiny_model("gpt_neox"), BATCH, al.Ablate("span", "resid_mid"), ANSWER)


def test_the_context_is_a_limit():
    model = tiny_model("gpt2", max_position_embeddings=14)
    with pytest.raises(al.AnchorlensError, match="context of 14 tokens in row 2"):
        al.read(model, BATCH, ANSWER)
    generated = al.generate(model, BATCH[:2], max_new_tokens=5)
    assert [len(tokens) for tokens in generated.tokens] == [2, 5]


@pytest.mark.parametrize(
    ("anchors", "mask", "message"),
    [
        ({}, [[1, 0, 1]], "padding mid-row in row 0"),
        ({"a": torch.tensor([[False, False, True]])}, [[1, 1, 0]], "'a' covers padding"),
        ({"a": torch.tensor([True, False, True])}, [[1, 1, 1]], "'a' has shape"),
        ({"a": torch.tensor([[0, 1, 2]])}, [[1, 1, 1]], "must be a mask"),
    ],
)
def test_a_batch_checks_its_masks(anchors, mask, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.Batch(torch.tensor([[4, 5, 6]]), anchors, torch.tensor(mask))


def test_hooks_refuse_other_tokens(model):
    with (
        al.intervene(model, BATCH, al.Knockout("span")),
        pytest.raises(al.AnchorlensError, match="5 rows"),
    ):
        model(BATCH.tokens[:2])


def hook_count(model):
    return sum(
        len(point._forward_hooks) + len(point.fwd_hooks) for point in model.hook_dict.values()
    )


@pytest.mark.parametrize("steered", [False, True])
def test_an_interrupt_leaves_the_model_as_it_was(steered):
    model, shapes = tiny_model().train(), []
    next(model.parameters()).requires_grad_(False)
    if steered:
        model.add_hook("blocks.1.hook_resid_pre", lambda x, hook: shapes.append(x.shape[:2]))

    def state():
        flags = [w.requires_grad for w in model.parameters()], [m.training for m in model.modules()]
        return hook_count(model), flags, model(BATCH.tokens).tolist()

    def interrupt(x, where):
        raise KeyboardInterrupt

    before = state()
    for run in (al.sweep, al.attribute):
        with pytest.raises(KeyboardInterrupt):
            run(model, BATCH, al.Transform("span", interrupt), ANSWER)
    shapes.clear()
    assert state() == before
    assert len(shapes) == steered


def test_a_users_positional_hook_sees_whole_rows():
    model = tiny_model()
    plain = al.sweep(model, BATCH, al.Knockout("span"), ANSWER)
    shift = torch.arange(5 * 15.0).view(5, 15, 1) / 50
    model.add_hook("blocks.1.hook_resid_pre", lambda x, hook: x + shift)
    steered = al.sweep(model, BATCH, al.Knockout("span"), ANSWER)
    assert (plain.route, steered.route) == ("engine", "plain")
    assert (steered.baseline - plain.baseline).abs().max() > 0.01


def test_reads_and_generation_inside_intervene_are_under_its_edit(model):
    edit = al.Knockout("span")
    expected = (
        al.read(model, BATCH, ANSWER, edit=edit),
        al.generate(model, BATCH, max_new_tokens=3, edit=edit),
    )
    with al.intervene(model, BATCH, edit), al.options(batch_tokens=1):
        close(al.read(model, BATCH, ANSWER), expected[0])
        generated = al.generate(model, BATCH, max_new_tokens=3)
    assert generated.route.name == "plain"
    close(torch.cat(generated.logits), torch.cat(expected[1].logits))


def test_the_hooks_of_intervene_leave_a_donor_alone(model):
    knockout, patch = al.Knockout("span"), al.Patch("span", ragged_batch(seed=1), "v")
    expected = al.read(model, BATCH, ANSWER, edit=knockout + patch)
    with al.intervene(model, BATCH, knockout):
        close(al.read(model, BATCH, ANSWER, edit=patch), expected)


@pytest.mark.parametrize(
    "edit", [al.Knockout("span"), al.Ablate(al.Anchor("span").after, "mlp_out")]
)
@pytest.mark.parametrize("cache", [True, False])
def test_intervene_follows_the_models_own_generation(model, edit, cache):
    batch = BATCH[0].keep("all")
    expected = al.generate(model, batch, max_new_tokens=5, edit=edit).tokens[0]
    with al.intervene(model, batch, edit):
        found = model.generate(
            batch.tokens,
            max_new_tokens=5,
            do_sample=False,
            stop_at_eos=False,
            use_past_kv_cache=cache,
            verbose=False,
        )
    assert (
        found[0, 12:].tolist() == expected != al.generate(model, batch, max_new_tokens=5).tokens[0]
    )


def test_generation_stops_where_it_is_told(model):
    free = al.generate(model, BATCH[0], max_new_tokens=6)
    mark = model.tokenizer.decode(free.tokens[0][:3])
    stopped = al.generate(model, BATCH[0], max_new_tokens=6, stop=lambda text: text == mark)
    assert (stopped.tokens[0], stopped.finished, free.finished) == (
        free.tokens[0][:3],
        [True],
        [False],
    )


def test_results_hold_no_graph(model):
    tokens = torch.randint(3, 200, (200, 6), generator=torch.Generator().manual_seed(0))
    batch = al.Batch(tokens, {"answer": (torch.arange(6) == 5).expand(200, 6)})
    probes = random_probes(model)
    probes.weight.requires_grad_()
    with torch.enable_grad():
        curve = al.sweep(model, batch, al.Knockout("all.first"), probes)
    assert not curve.effect.requires_grad


def test_the_primitives_import_no_study_data_set_or_plot():
    code = "import sys, anchorlens as al; al.sweep, al.encode, al.load_model; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"plotly", "datasets", "anchorlens.study", "anchorlens.qa"}


def test_load_model_opens_a_folder_and_spreads_it(tmp_path):
    folder = save_tiny(tmp_path / "model")
    whole = al.load_model(folder, device="cpu")
    places = {
        "model.embed_tokens": "cpu",
        "model.norm": "cpu",
        "model.rotary_emb": "cpu",
        "lm_head": "cpu",
    }
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk", "model.layers.2": "disk"}
    spread = al.load_model(
        folder, device_map=places, offload_folder=tmp_path / "offload", dtype="float32"
    )
    curves = [al.sweep(m, BATCH, al.Knockout("span"), ANSWER) for m in (whole, spread)]
    assert curves[1].route == "engine"
    close(curves[0].effect, curves[1].effect, 1e-2 if torch.cuda.is_available() else 1e-4)
    assert al.models.fingerprint(whole) == al.models.fingerprint(spread)
    assert al.models.fingerprint(whole) != al.models.fingerprint(tiny_model(seed=1))
    al.attribute(spread, BATCH, al.Knockout("span"), al.LogProb("answer"))
    assert all(weight.requires_grad for weight in spread.original_model.parameters())


@pytest.mark.skipif(HOOKED, reason="the same code serves both releases")
def test_load_model_says_what_to_do(tmp_path, monkeypatch):
    from huggingface_hub.errors import GatedRepoError
    from transformers import AutoConfig

    with pytest.raises(al.AnchorlensError, match="Cannot load the model"):
        al.load_model(tmp_path)
    with pytest.raises(al.AnchorlensError, match="Cannot use the device 'gpu'"):
        al.load_model(tmp_path, device="gpu")
    for cause, advice in [
        (GatedRepoError.__new__(GatedRepoError), "Accept its licence"),
        (None, "Check the name"),
    ]:

        def refuse(*_, cause=cause, **__):
            raise OSError("a long message") from cause

        monkeypatch.setattr(AutoConfig, "from_pretrained", refuse)
        with pytest.raises(al.AnchorlensError, match=advice):
            al.load_model("someone/model")
