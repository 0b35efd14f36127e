"""The engine gives the numbers of `run_with_hooks`, and does less work to get them."""

from functools import cache
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anchorlens as al
from anchorlens.engine import cpu
from tests.core import oracle
from tests.core.oracle import STEPS, close, pad_left, ragged_batch, random_probes
from tests.tiny import FAMILIES, HOOKED, tiny_bridge, tiny_model

family_model = cache(tiny_model)


@pytest.mark.parametrize(("family", "schedule"), oracle.pairs(FAMILIES, STEPS))
def test_every_family_equals_hand_written_hooks(family, schedule):
    model, (schedule, steps) = family_model(family), STEPS[schedule]
    batch, probes = ragged_batch("left" if len(steps[0]) > 1 else "right"), random_probes(model)
    readouts = [
        al.LogProb("answer"),
        al.Activations("mlp_out", "answer"),
        probes,
        al.KL(),
        al.LogitDiff(5, 9),
    ]
    curves = [al.sweep(model, batch, al.Knockout("span"), r, schedule) for r in readouts]
    assert {curve.route for curve in curves} == {"engine"}, al.route(model)
    assert curves[0].effect.abs().max() > 0.01

    for row, (tokens, at) in enumerate(oracle.rows_of(batch)):
        clean = oracle.run(model, tokens)
        for k, layers in enumerate(steps):
            edited = oracle.run(model, tokens, oracle.knockout_hooks(at["span"], layers))
            for name, (logits, acts) in {"baseline": clean, "intervened": edited}.items():
                x = acts[k, at["answer"]].mean(0)
                p, q = clean[0][-1].log_softmax(-1), logits[-1].log_softmax(-1)
                expected = [
                    oracle.log_prob(logits, tokens, at["answer"]),
                    x,
                    (probes.weight[k] @ x + probes.bias[k]).sigmoid(),
                    (p.exp() * (p - q)).sum(),
                    logits[-1, 5] - logits[-1, 9],
                ]
                for curve, value in zip(curves, expected, strict=True):
                    close(getattr(curve, name)[row, k], value)


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_under_a_knockout_equals_running_whole_rows(family):
    model, batch = family_model(family), ragged_batch()
    found = al.generate(model, batch, max_new_tokens=5, edit=al.Knockout("span"), layers=[0, 2])
    assert found.route.name == "engine"
    for row, (tokens, at) in enumerate(oracle.rows_of(batch)):
        whole = torch.cat([tokens, torch.tensor([found.tokens[row]], dtype=torch.long)], dim=1)
        logits, _ = oracle.run(model, whole, oracle.knockout_hooks(at["span"], [0, 2]))
        best = logits[tokens.shape[1] - 1 : -1].max(-1)
        assert found.tokens[row] == best.indices.tolist()
        close(found.logits[row], best.values)


@pytest.mark.skipif(not HOOKED, reason="the other tests already use the bridge")
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_the_bridge_of_the_older_release_takes_the_engine_too(family):
    model, batch = tiny_bridge(family), ragged_batch("left")
    sweep = [model, batch, al.Knockout("span") + al.Ablate("span", "v"), al.LogProb("answer")]
    with al.options(route="plain"):
        expected = al.sweep(*sweep)
    found = al.sweep(*sweep)
    assert (found.route, expected.route) == ("engine", "plain")
    close(found.intervened, expected.intervened)


@pytest.mark.parametrize("n_examples", [10, pytest.param(40, marks=pytest.mark.slow)])
def test_any_rows_in_any_micro_batches_equal_the_plain_route(n_examples):
    settings(max_examples=n_examples)(given(st.data())(compare_random_sweep))()


def compare_random_sweep(data):
    model = family_model(data.draw(st.sampled_from(["mistral", "gpt2"])))
    batch_tokens = data.draw(st.integers(1, 40))
    # Three token ids, so that prefixes are often shared.
    rows = data.draw(
        st.lists(st.lists(st.integers(3, 5), min_size=3, max_size=14), min_size=1, max_size=6)
    )
    spans = [sorted(data.draw(st.sets(st.integers(0, len(row) - 2), min_size=1))) for row in rows]
    spans[0] = [0, *spans[0]]
    answers = [[len(row) - 2, len(row) - 1] for row in rows]
    batch = al.Batch.from_rows(rows, {"span": spans, "answer": answers})
    batch = pad_left(batch) if data.draw(st.booleans()) else batch
    edits = {"a": al.Ablate("span", "v", mode="noise"), "b": al.Knockout("span", renormalize=False)}
    readout = data.draw(
        st.sampled_from([al.LogProb("answer"), random_probes(model), random_probes(model).at(1)])
    )
    schedule = data.draw(st.sampled_from([al.each_layer(), al.window(2), al.cumulative()]))
    under = data.draw(st.sampled_from([None, al.Ablate("span.last", "mlp_out")]))
    sweep = [model, batch, edits, readout, schedule]
    with al.options(route="plain"):
        expected = al.sweep(*sweep, under=under, under_layers=[0, 1])
    with al.options(batch_tokens=batch_tokens):
        found = al.sweep(*sweep, under=under, under_layers=[0, 1])
    close(found.baseline, expected.baseline)
    close(found.intervened, expected.intervened)


@pytest.fixture
def tokens_run(model, monkeypatch):
    """How many tokens go through each layer's second norm."""
    counts = [0] * model.cfg.n_layers
    for layer, block in enumerate(model.blocks):

        def counting(x, *args, layer=layer, forward=block.ln2.forward):
            counts[layer] += x.shape[0] * x.shape[1]
            return forward(x, *args)

        monkeypatch.setitem(vars(block.ln2), "forward", counting)
    al.route(model)
    counts[:] = [0] * len(counts)
    return counts


def shared_prefix_batch():
    rows = [[*range(10, 50), 60 + row, 7, 8, 9] for row in range(8)]
    return al.Batch.from_rows(rows, {"span": [[40]] * 8, "answer": [[43]] * 8})


def test_a_sweep_runs_only_the_tokens_and_layers_that_matter(model, tokens_run):
    al.sweep(model, shared_prefix_batch(), al.Knockout("span"), al.LogProb("answer"))
    # The prefix once and 3 tokens a row; then 2 tokens a row for each step that has begun.
    needed = [40 + 8 * 3 + 8 * 2 * begun for begun in (1, 2, 3)]
    # Up to one packed sequence more, where a loop over whole rows would run 1,408 at every layer.
    assert all(n <= ran <= n + 24 for n, ran in zip(needed, tokens_run, strict=True))


def test_a_patch_skips_the_prefix_that_it_shares_with_its_donor(model, tokens_run):
    batch = shared_prefix_batch()
    work = [
        model,
        batch,
        al.Patch("all", batch[[*range(1, 8), 0]], "z"),
        al.LogProb("answer"),
        al.window(3),
    ]
    found = al.sweep(*work)
    assert tokens_run[2] < 8 * 44
    with al.options(route="plain"):
        close(found.effect, al.sweep(*work).effect)


def test_layers_above_the_last_read_do_not_run(model, tokens_run):
    al.read(model, shared_prefix_batch(), al.Activations("mlp_out", "answer", layers=[1]))
    assert tokens_run[1] > 0 == tokens_run[2]


def test_reads_take_the_untouched_run_from_generation(model, tokens_run):
    prompts, probes = shared_prefix_batch(), random_probes(model)
    with al.reuse(model):
        new = al.generate(model, prompts, max_new_tokens=3).tokens
        rows = [row + more for row, more in zip(prompts.tokens.tolist(), new, strict=True)]
        batch = al.Batch.from_rows(
            rows, {"span": [[40]] * 8, "answer": [[len(r) - 2] for r in rows]}
        )
        before = tokens_run[0]
        found = al.read(model, batch, probes)
        assert tokens_run[0] - before <= 10
        curves = [al.sweep(model, batch, al.Knockout("span"), probes, s) for s, _ in STEPS.values()]
    close(found, al.read(model, batch, probes))
    for curve, (schedule, _) in zip(curves, STEPS.values(), strict=True):
        close(
            curve.intervened,
            al.sweep(model, batch, al.Knockout("span"), probes, schedule).intervened,
        )


@pytest.mark.parametrize("last_layer", [1, 2])
def test_remembered_tokens_do_not_run_again(model, tokens_run, last_layer):
    batch, factor = shared_prefix_batch(), torch.full([8], 2.0, requires_grad=True)
    edit, readout = al.Rescale("span", "answer", factor), al.Activations("mlp_out", "answer", [1])

    def work():
        values = al.backward(model, batch, edit, readout, lambda values, _: values.square().sum())
        gradient, factor.grad = factor.grad, None
        return values, gradient, al.read(model, batch, al.LogProb("answer"))

    with al.reuse(model):
        al.remember(model, batch[:6].keep(al.Anchor("answer").before), last_layer=last_layer)
        assert tokens_run[2] == (last_layer == 2) * tokens_run[0]
        before = tokens_run[0]
        al.read(model, batch[:6], readout, edit=al.Knockout("span", "answer"))
        assert tokens_run[0] - before == 6
        found = work()
    for ours, expected in zip(found, work(), strict=True):
        close(ours, expected)


def test_as_many_rows_are_remembered_as_fit(model, tokens_run):
    def tokens_kept(n_rows, **options):
        batch = al.Batch.from_rows([[3 + row] + [5] * 39 for row in range(n_rows)], {})
        before = tokens_run[0]
        with al.reuse(model), al.options(batch_tokens=1):
            al.remember(model, batch, **options)
        return tokens_run[0] - before

    assert tokens_kept(64) == tokens_kept(80) < tokens_kept(80, last_layer=0)


def test_remembering_needs_somewhere_to_keep_things(model):
    with pytest.raises(al.AnchorlensError, match="inside `with reuse"):
        al.remember(model, shared_prefix_batch())


def test_wide_models_keep_their_numbers_and_gradients_through_fast_products():
    for family in ("llama", "gpt2"):
        model = tiny_model(family, hidden_size=256, intermediate_size=512, initializer_range=0.05)
        work = [model, ragged_batch(), al.Ablate("span", "z"), al.LogProb("answer")]
        with al.options(route="plain"):
            expected = [al.sweep(*work), al.attribute(*work)]
        for found, plain in zip([al.sweep(*work), al.attribute(*work)], expected, strict=True):
            close(found.effect, plain.effect)


@pytest.mark.skipif(not cpu.has_fast_products("cpu"), reason="needs oneDNN on an x86 processor")
@pytest.mark.parametrize("family", ["llama", "gpt2", "compatibility"])
def test_no_large_product_misses_the_fast_kernel(family, monkeypatch):
    monkeypatch.setattr("anchorlens.engine.kernels._choice", lambda *_: "onednn")
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 4}
    model = (tiny_bridge if family == "compatibility" else tiny_model)(
        family.replace("compatibility", "llama"), **shape, initializer_range=0.05
    )
    if family == "compatibility":
        model.enable_compatibility_mode(disable_warnings=True)
    al.route(model)
    with torch.profiler.profile() as profile:
        al.read(model, ragged_batch(), al.LogProb("answer"))
        al.generate(model, ragged_batch(), max_new_tokens=2)
    ran = {event.key for event in profile.key_averages()}
    assert "mkldnn::_linear_pointwise" in ran
    assert not ran & {"aten::mm", "aten::addmm"}


@pytest.mark.skipif(not cpu.has_fast_products("cpu"), reason="needs oneDNN on an x86 processor")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_switch_turns_all_cpu_tuning_off(monkeypatch, dtype):
    model = tiny_model(dtype=dtype, hidden_size=256, intermediate_size=512, initializer_range=0.05)
    monkeypatch.setattr(cpu, "_is_emulated", lambda dtype: dtype == torch.bfloat16)
    used, empty, call = set(), torch.empty, cpu._Intercept.__torch_function__

    def allocate(*size, **options):
        if size == (cpu._LARGE_BLOCK_BYTES,):
            used.add("large block")
        return empty(*size, **options)

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(
        cpu._Intercept, "__torch_function__", lambda *a: used.add("kernel") or call(*a)
    )
    monkeypatch.setattr(cpu, "platform", Mock(libc_ver=lambda: ("glibc", "")))
    monkeypatch.setattr(cpu, "ctypes", Mock(CDLL=lambda _: used.add("trim") or Mock()))

    def work():
        used.clear()
        values = al.read(model, ragged_batch(), al.LogProb("answer"))
        al.generate(model, ragged_batch(), max_new_tokens=2)
        with cpu.fast_products():
            torch.ones(2) + 1
        cpu.release_memory()
        if cpu.tokens_per_call(10**6, torch.device("cpu")) < 10**6:
            used.add("small calls")
        return values, set(used)

    with al.options(cpu_tuning=False):
        untuned, nothing = work()
    tuned, everything = work()
    assert (nothing, everything) == (set(), {"kernel", "large block", "trim", "small calls"})
    close(untuned, tuned, 1e-4 if dtype == torch.float32 else 0.1)


@pytest.mark.skipif(HOOKED, reason="HookedTransformer has no long rotary scaling")
def test_rows_on_both_sides_of_a_rotary_threshold_are_as_they_are_alone():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny_model("phi3", original_max_position_embeddings=10, rope_parameters=rope)
    batch = ragged_batch()
    expected = [
        oracle.log_prob(oracle.run(model, t)[0], t, at["answer"]) for t, at in oracle.rows_of(batch)
    ]
    close(al.read(model, batch, al.LogProb("answer")), expected)
    assert (
        al.sweep(model, batch[[1, 3]], al.Knockout("span"), al.LogProb("answer")).route == "engine"
    )


def test_a_model_that_the_engine_does_not_match_takes_the_plain_route():
    model, batch = tiny_model(), ragged_batch()
    forward = model.forward
    vars(model)["forward"] = lambda *args, **kwargs: 2 * forward(*args, **kwargs)
    assert "differ" in al.route(model).reason
    expected = [
        oracle.log_prob(oracle.run(model, t)[0], t, at["answer"]) for t, at in oracle.rows_of(batch)
    ]
    close(al.read(model, batch, al.LogProb("answer")), expected)


def test_batches_shrink_when_memory_runs_out(monkeypatch):
    model = tiny_model()  # Its own, since the smaller size is remembered.
    work = [model, shared_prefix_batch(), al.Knockout("span"), al.LogProb("answer")]
    forward, most_tokens = model.blocks[1].mlp.forward, torch.inf

    def small_memory(x, *args):
        if x.shape[0] * x.shape[1] > most_tokens:
            raise torch.OutOfMemoryError
        return forward(x, *args)

    monkeypatch.setitem(vars(model.blocks[1].mlp), "forward", small_memory)
    expected, most_tokens = al.sweep(*work), 30
    close(al.sweep(*work).effect, expected.effect)


@pytest.mark.slow
def test_gpt2s_large_logits_still_give_the_plain_routes_numbers():
    model = al.load_model("gpt2", device="cpu")
    names = ["Lima", "Oslo", "Accra", "Quito", "Hanoi", "Minsk", "Dakar", "Tunis"]
    rows = [al.Example(f"Who founded {n}?", f"Old King Olaf of {n}", subject=n) for n in names]
    work = [model, al.encode(model, rows), al.Knockout("subject"), al.LogProb("answer")]
    found = al.sweep(*work, al.window(5))
    with al.options(route="plain"):
        expected = al.sweep(*work, al.window(5))
    assert (found.route, expected.route) == ("engine", "plain")
    assert (found.effect - expected.effect).abs().max() < 1e-4
