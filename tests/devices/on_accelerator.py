"""Tests that `test_accelerator.py` runs in a process of their own, on the `chosen` device."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

import anchorlens as al
from anchorlens import qa
from anchorlens.models import adapt
from anchorlens.study.settings import Settings
from tests.core.oracle import close, ragged_batch, random_probes
from tests.devices import chosen
from tests.devices.chosen import DEVICE
from tests.devices.study_worker import devices_of_fits, fitting_devices
from tests.docs.test_pages import PROGRAMS
from tests.study import toy
from tests.tiny import save_tiny, tiny_module, tiny_tokenizer

ANSWER, DONOR = al.LogProb("answer"), ragged_batch(seed=1)
EDITS = [
    al.Knockout("span", heads={1: [0]}) + al.Knockout("span.first", renormalize=False),
    al.Rescale("span", "answer", torch.rand(5, 3, generator=torch.Generator().manual_seed(0))),
    al.Patch("span", DONOR, "v") + al.Patch("span", DONOR, "resid_mid", align="mean"),
    al.Ablate("span", "z", heads=[1]) + al.Ablate("span", mode="noise", reference=DONOR),
    al.Ablate("span", mode="mean", reference=DONOR),
    al.Ablate("span", "mlp_out", mode="resample", reference=DONOR),
    al.Transform("span", lambda x, where: x * (1 + where.index.to(x))[:, None]),
    al.Patch("span", DONOR, "pattern", heads=[1]) + al.Ablate("span.first", "pattern").at(1),
    al.Ablate("span", "mlp_post", neurons=[3, 5]) + al.Knockout("span.last", self_edge=True),
    al.Add("span", torch.ones(32), "mlp_in", torch.arange(5.0))
    + al.Project("span", torch.eye(32)[:2])
    + al.Patch("span", DONOR, "q", directions=torch.ones(8)),
]


def first_token(logits, batch):
    return logits.gather(2, batch.tokens[:, :, None])[batch.mask("all.first")][:, 0]


def masked(logits, batch):
    return (logits.amax(-1) * batch.mask("answer").to(logits.device)).sum(-1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), chat=True)


@pytest.fixture(scope="module")
def on_cpu(folder, speaker_folder):
    """Loaded before `load_model` is made to use the accelerator."""
    models = [al.load_model(each, device="cpu") for each in (folder, speaker_folder)]
    chosen.load_models_here()
    return models


@pytest.fixture(scope="module")
def speaker_folder(tmp_path_factory):
    return toy.save_speaker(tmp_path_factory.mktemp("speaker"))


@pytest.fixture(scope="module")
def models(on_cpu, folder):
    return al.load_model(folder), on_cpu[0]


@pytest.fixture(scope="module")
def by_depth(on_cpu, tmp_path_factory):
    folders = (save_tiny(tmp_path_factory.mktemp("depth"), num_hidden_layers=n) for n in (2, 4))
    return list(map(al.load_model, folders))


@pytest.mark.parametrize("route", ["auto", pytest.param("plain", marks=pytest.mark.slow)])
def test_attention_the_lens_and_direct_shares_give_the_cpus_numbers(models, route):
    batch, difference = ragged_batch("left").to(DEVICE), al.LogitDiff(5, 9)
    readouts = {
        "attention": al.Attention("answer", "span"),
        "lens": al.LogitLens("answer"),
        "rank": al.LogitLens("answer", at="span.last", rank=True),
        "difference": al.LogitLens(difference),
        "share": al.DirectShare(difference, heads=[(1, 2)], mlps=0),
    }

    def everything(model):
        found = al.read(model, batch, readouts, edit=EDITS[0]).values()
        return [*found, al.direct_attribution(model, batch, difference).heads]

    with al.options(route=route):
        for there, here in zip(*map(everything, models), strict=True):
            close(there, here)


def test_numpy_arguments_do_not_reach_the_device_in_float64(models):
    """An Apple GPU has no such dtype."""
    dtypes = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if torch.is_tensor(result := func(*args, **kwargs or {})) and not result.is_cpu:
                dtypes.add(result.dtype)
            return result

    probes = al.Probes(np.ones((3, 32)), np.zeros(3), anchor="answer")
    edit = al.Rescale("span", None, torch.full((5,), 0.5).double())
    edit += al.Transform("span", lambda x, _: x.cpu().double() * 2)
    with Watch():
        al.read(models[0], ragged_batch(), probes, edit=edit)
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes


@pytest.mark.slow
def test_long_rows_give_the_cpus_numbers(on_cpu, tmp_path):
    folder = save_tiny(tmp_path, max_position_embeddings=2048)
    tokens = torch.randint(300, (2, 1301), generator=torch.Generator().manual_seed(0))
    batch = al.Batch.from_rows(tokens, {"span": [[3, 4], [700]], "answer": [[-2, -1]] * 2})
    edits = al.Knockout("span"), al.Rescale("span", None, 0.5), al.Ablate("span", "mlp_out")

    def everything(model):
        found = [al.read(model, batch, ANSWER), *al.generate(model, batch, max_new_tokens=2).logits]
        found += [al.read(model, batch, ANSWER, edit=edit) for edit in edits]
        # The simulation cannot recompute patterns in a backward pass.
        estimated = edits[2:] if chosen.SIMULATED else edits
        return found + [al.attribute(model, batch[:1], edit, ANSWER).effect for edit in estimated]

    here = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for found, expected in zip(everything(al.load_model(folder)), everything(here), strict=True):
        close(found, expected, 1e-3)


def test_it_has_cudas_rules():
    there, here = torch.ones(3, device=DEVICE), torch.ones(3)
    assert (there[torch.tensor([0])] + torch.tensor(2.0)).tolist() == [3]
    for mixed in (
        lambda: there + here,
        lambda: here[there.long()],
        lambda: there.gather(0, here.long()),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(there)


@pytest.mark.parametrize("route", ["auto", pytest.param("plain", marks=pytest.mark.slow)])
@pytest.mark.parametrize("place", [pytest.param("cpu", marks=pytest.mark.slow), DEVICE], ids=str)
def test_the_primitives_give_the_cpus_numbers(models, route, place):
    assert adapt(models[0]).device == DEVICE
    batch, probes = ragged_batch("left").to(place), random_probes(models[1])
    readouts = {"kl": al.KL(), "scores": al.TokenScores("answer"), "diff": al.LogitDiff(5, 9)}
    readouts |= {"z": al.Activations("z", "answer"), "first": first_token, "masked": masked}

    def everything(model):
        factor = torch.ones(1, 3, requires_grad=True, device=adapt(model).device)
        al.backward(model, batch, al.Rescale("span", None, factor), ANSWER, lambda v, _: v.sum())
        found = [factor.grad.cpu()]
        found += al.edge_saliency(
            model, batch, "span", {"": "answer"}, ANSWER, lambda v, _: v.sum()
        ).values()
        for edit in EDITS:
            found += al.read(model, batch, readouts, edit=edit).values()
            found.append(al.sweep(model, batch, edit, probes, al.cumulative()).effect)
        heads = al.Ablate("span", "z"), al.LogitDiff(5, 9), al.each_head()
        found += [run(model, batch, *heads).effect for run in (al.sweep, al.attribute)]
        found.append(al.attribute(model, batch, al.Knockout("span"), ANSWER).effect)
        with al.reuse(model):
            found += al.generate(model, batch, max_new_tokens=4).logits
            found.append(al.read(model, batch, ANSWER))
        found += al.generate(model, batch, max_new_tokens=3, edit=EDITS[0]).logits
        steer = al.Add("generated", torch.arange(32.0) / 32)
        sampled = al.generate(model, batch, max_new_tokens=3, edit=steer, top_p=0.6, top_k=9, n=2)
        found += [*sampled.log_probs, al.read(model, sampled.batch, ANSWER, edit=steer)]
        with al.intervene(model, batch, al.Knockout("span")):
            found.append(al.read(model, batch, ANSWER))
        with model.hooks([("blocks.0.hook_resid_post", lambda x, hook: 2 * x)]):
            found.append(al.sweep(model, batch, al.Knockout("span"), ANSWER).effect)
        found.append(al.read(model, al.splice(batch, "span", DONOR).keep("all"), ANSWER))
        return [values.nan_to_num() for values in found]

    with al.options(route=route):
        assert al.route(models[0]).name == route.replace("auto", "engine")
        for found, expected in zip(*map(everything, models), strict=True):
            close(found, expected, 1e-3)


@pytest.mark.skipif(not chosen.SIMULATED, reason="Only the simulation counts copies.")
@pytest.mark.parametrize("case", ["one row", "rows", "samples", "steered", "hooked"])
def test_the_copies_in_a_decoding_step_do_not_grow_with_the_layers(by_depth, case):
    batch = ragged_batch()[: 1 if case == "one row" else 5]
    options = {
        "samples": {"n": 2},
        # An edit makes copies of its own at each layer that it applies to.
        "steered": {"edit": al.Add("generated", torch.ones(32)) + al.Knockout("span"), "layers": 1},
    }.get(case, {})

    def copies(model, new_tokens):
        chosen.copies.clear()
        with model.hooks([("blocks.1.hook_resid_pre", lambda x, hook: x)] * (case == "hooked")):
            written = al.generate(model, batch, max_new_tokens=new_tokens, **options)
        assert max(map(len, written.tokens)) == new_tokens
        return chosen.copies.copy()

    def in_one_step(model):
        copies(model, 2)  # The checks on first use are not counted.
        return copies(model, 3) - copies(model, 2)

    shallow, deep = map(in_one_step, by_depth)
    assert shallow.total() == deep.total() > 0


@pytest.mark.slow
def test_a_study_fits_its_probes_on_the_models_device(models, tmp_path):
    rows = toy.with_responses(32)
    assert devices_of_fits(models[0], rows, tmp_path / "there") == {DEVICE}
    assert devices_of_fits(models[1], rows, tmp_path / "here") == {torch.device("cpu")}
    toy.assert_same_tables(
        *(al.load_study(tmp_path / name) for name in ("there", "here")), atol=1e-2
    )


@pytest.mark.slow
def test_a_detector_fits_its_probes_on_the_models_device(models):
    with fitting_devices() as devices:
        al.Detector.fit(models[0], toy.with_responses(32), built_in=0)
    assert devices == {DEVICE}


def test_half_precision(on_cpu, folder):
    model, batch = al.load_model(folder, dtype="bfloat16"), ragged_batch()
    curves = [al.sweep(m, batch, al.Knockout("span"), ANSWER) for m in (model, on_cpu[0])]
    assert curves[0].route == "engine"
    close(curves[0].effect, curves[1].effect, 0.3)


@pytest.mark.slow
def test_a_whole_study_gives_the_cpus_tables(on_cpu, speaker_folder, tmp_path):
    rows, model = toy.half_known(on_cpu[1], 48), al.load_model(speaker_folder)
    found = al.run_study(model, rows, out=tmp_path / "there", **toy.SETTINGS)
    expected = al.run_study(on_cpu[1], rows, out=tmp_path / "here", **toy.SETTINGS)
    assert found.report.exists()
    for table, column in {"effects": "after", "sweeps": "after", "saliency": "value"}.items():
        np.testing.assert_allclose(
            found.tables[table][column], expected.tables[table][column], atol=1e-2
        )
    scores = [expected.detector().score(m, rows[:4])["p_correct"] for m in (model, on_cpu[1])]
    np.testing.assert_allclose(*scores, atol=1e-3)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Narrow random models in folders that have the names of the docs' models.

    A name is looked up as a folder first, so a page that runs beside these loads them.
    """
    folder = tmp_path_factory.mktemp("stand-ins")
    # The pages name GPT-2's layers, heads, neurons and tokens.
    shape = {"num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 48}
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.eos_token_id)
    tiny_module("gpt2", vocab_size=len(tokenizer), **shape, **ends).save_pretrained(folder / "gpt2")
    tokenizer.save_pretrained(folder / "gpt2")
    smol = toy.save_speaker(folder / Settings().model, max_position_embeddings=2048)
    tiny_tokenizer(chat=True).save_pretrained(smol)
    return folder


def half_right(source, load=qa.load, **options):
    """`qa.load`, but atlas brings its own responses, since a random model gets nothing right."""
    rows = load(source, **options)
    if not isinstance(source, str) or source != "atlas":
        return rows
    table = rows.to_pandas().drop(columns="excluded")
    responses = [names[0] if n % 2 else "Atlantis" for n, names in enumerate(table["aliases"])]
    return load(table.assign(response=responses))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, code in PROGRAMS.items() if "load_model" in code])
def test_the_code_of_a_page_runs(on_cpu, stand_ins, page, tmp_path, monkeypatch):
    """The rules about devices hold for any weights. `tests/docs` runs the pages on real ones."""
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "page"))
    monkeypatch.setattr("plotly.io.show", lambda *_, **__: None)
    monkeypatch.setattr(qa, "load", half_right)
    # A page's assertions are about the real models, and `optimize` leaves them out.
    exec(compile(PROGRAMS[page], page, "exec", optimize=1), names := {"__name__": "__main__"})
    assert adapt(names["model"]).device == DEVICE
