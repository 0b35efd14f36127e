"""A sweep beside a user's hook skips work, and the hook sees what it does in ordinary passes."""

import copy

import pytest
import torch

import anchorlens as al
from anchorlens.engine import cpu, kernels, running
from tests.core.oracle import close, ragged_batch, random_probes
from tests.tiny import HOOKED, slow, tiny_model


def centre(x, _):
    """Every token depends on all the others, padding included."""
    return x - x.mean(1, keepdim=True)


def in_place(x, _):
    x += 0.1


def drifting(x, n_calls):
    return x * (1 + n_calls / 10)


def by_row(x, _):
    """Rows that begin alike no longer do."""
    return x + torch.arange(len(x)).view(-1, *[1] * (x.ndim - 1)) / 9


HOOKS = [
    ("blocks.1.hook_resid_pre", centre),
    ("blocks.1.hook_resid_pre", in_place),
    ("blocks.0.hook_mlp_out", drifting),
    ("blocks.2.mlp.hook_post", centre),
    ("blocks.1.attn.hook_pattern", drifting),
    ("hook_embed", drifting),
    ("ln_final.hook_normalized", lambda x, _: None),
]


@pytest.mark.parametrize(("name", "hook"), HOOKS)
@pytest.mark.parametrize(
    "case", [("llama", "right"), *slow(("llama", "left"), ("gpt2", "left"), ("mixtral", "right"))]
)
def test_a_hook_sees_what_it_sees_in_ordinary_passes(model, case, name, hook):
    model, batch = model if case[0] == "llama" else tiny_model(case[0]), ragged_batch(case[1])
    if name not in model.hook_dict or (case[0] == "mixtral" and "mlp." in name):
        pytest.skip("The model has no such hook point.")
    edits = {"cut": al.Knockout("span"), "zero": al.Ablate("span", "mlp_out")}
    readouts = {"answer": al.LogProb("answer"), "probes": random_probes(model, "span")}

    def run(route, edit):
        seen = []

        def watching(x, hook=None, change=hook):
            seen.append(x.clone())
            return change(x, len(seen))

        with model.hooks([(name, watching)]), al.options(route=route):
            return al.sweep(model, batch, edit, readouts), seen

    for edit in (edits, edits["zero"]):
        (found, seen), (expected, usual) = run("auto", edit), run("plain", edit)
        for one, other in zip(seen, usual, strict=True):
            close(one, other)
        for key in readouts:
            close(found[key].baseline, expected[key].baseline)
            close(found[key].intervened, expected[key].intervened)


def test_a_sweep_beside_a_hook_runs_only_the_tokens_that_change(monkeypatch):
    model, counts = tiny_model(), [0, 0, 0]
    for layer, block in enumerate(model.blocks):
        mlp = getattr(block.mlp, "original_component", block.mlp)

        def counting(x, layer=layer, forward=mlp.forward):
            counts[layer] += x.shape[:2].numel()
            return forward(x)

        monkeypatch.setitem(vars(mlp), "forward", counting)
    batch = al.Batch.from_rows([list(range(10, 30))], {"span": [[15]], "answer": [[18]]})
    work = model, batch, al.Knockout("span"), al.LogProb("answer")
    with model.hooks([("blocks.1.hook_resid_pre", lambda x, hook: x + 1)]):
        al.sweep(*work)
        counts[:] = 0, 0, 0
        assert al.sweep(*work).route == "plain"
    # The untouched pass has 20 tokens, and four come after the span. Each run reads one token.
    assert counts == [20 + 4, 20 + 2 * 4, 1 + 3]


def sweeps_above_a_hook(model, batch):
    """Arguments of `sweep` that read only the last layer. The donor differs at the last token."""
    last = batch.mask("all.last")
    donor = al.Batch(batch.tokens + last, batch.anchors, batch.attention_mask)
    answer, top = al.LogProb("answer"), model.cfg.n_layers - 1
    several = {"kl": al.KL("answer"), "attention": al.Attention("answer", "span", layers=[top])}
    yield (al.Knockout("span"), answer, al.window(2)), {}
    yield (al.Patch("span", donor), answer), {}
    yield (al.Ablate("span", "z"), al.Activations("mlp_out", "answer", [top]), al.each_head()), {}
    yield (al.Ablate("span", "mlp_out"), several), {"under": al.Rescale("span", None, 2.0)}


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("hook_embed", drifting),
        ("blocks.0.hook_resid_post", centre),
        ("blocks.0.hook_mlp_out", by_row),
        ("blocks.1.hook_resid_pre", drifting),
    ],
)
@pytest.mark.parametrize(
    "case",
    [("llama", "left", 1024), *slow(("llama", "right", 1), ("gpt2", "left", 4))],
)
def test_the_layers_above_a_hook_are_packed_and_give_the_same_numbers(
    monkeypatch, case, name, hook
):
    family, side, batch_tokens = case
    model, batch, handed_over = tiny_model(family), ragged_batch(side), []
    usual = running.run_with_handover
    monkeypatch.setattr(running, "run_with_handover", lambda *a: handed_over.append(1) or usual(*a))
    # These hooks depend on which rows run together, so both routes get all of them at once.
    monkeypatch.setattr("anchorlens.engine.plain._BUDGET", 2**30)

    def run(route, arguments, options):
        seen = []

        def watching(x, hook=None, change=hook):
            seen.append(x.clone())
            return change(x, len(seen))

        with model.hooks([(name, watching)]), al.options(route=route, batch_tokens=batch_tokens):
            curves = al.sweep(model, batch, *arguments, **options)
        each = curves.values() if isinstance(curves, dict) else [curves]
        return [*seen, *(x for curve in each for x in (curve.baseline, curve.intervened))]

    for work in sweeps_above_a_hook(model, batch):
        handed_over.clear()
        for found, expected in zip(run("auto", *work), run("plain", *work), strict=True):
            close(found, expected)
        assert handed_over


def test_a_hook_on_a_whole_block_reaches_the_layers_above_it(model):
    work = model, ragged_batch(), al.Knockout("span"), al.LogProb("answer")

    def doubled(_, __, output):
        return 2 * output if torch.is_tensor(output) else (2 * output[0], *output[1:])

    with model.blocks[0].register_forward_hook(doubled):
        found = al.sweep(*work)
        with al.options(route="plain"):
            close(found.intervened, al.sweep(*work).intervened)
    assert (found.baseline - al.sweep(*work).baseline).abs().max() > 0.01


def knockouts(model, **options):
    """The baseline and the steps of a sweep, side by side."""
    found = al.sweep(model, ragged_batch(), al.Knockout("span"), al.LogProb("answer"), **options)
    return torch.cat([found.baseline[:, :1], found.intervened], 1)


def assert_as_on_the_plain_route(work):
    found = work()
    with al.options(route="plain"):
        expected = work()
    assert torch.equal(found.isnan(), expected.isnan())
    close(found.nan_to_num(), expected.nan_to_num())
    return found


def test_a_hook_that_another_adds_to_a_later_layer_takes_effect():
    model, added = tiny_model(), []

    def adding(x, hook):
        if not added:
            added.append(model.blocks[2].mlp.register_forward_hook(lambda _, __, out: 2 * out))

    with model.hooks([("hook_embed", adding)]):
        found = knockouts(model)
    close(found, knockouts(model))
    added[0].remove()
    assert (found - knockouts(model)).abs().max() > 0.01


def test_a_held_path_reaches_the_layers_above_a_hook():
    model = tiny_model()
    path = al.PathPatch("all", ragged_batch(seed=1), to=[(1, 1), (2, 0)], to_site="v")
    with model.hooks([("blocks.0.hook_resid_post", lambda x, hook: None)]):
        found = knockouts(model, under=path)
    close(found, knockouts(model, under=path))


@pytest.mark.skipif(HOOKED, reason="Its blocks are given no mask over pairs of tokens.")
def test_a_hook_that_writes_to_the_mask_alters_the_later_layers():
    model = tiny_model()

    def masking(_, __, keywords):
        keywords["attention_mask"][..., 2:, 1] = torch.finfo(torch.float32).min

    with model.blocks[0].register_forward_pre_hook(masking, with_kwargs=True):
        assert_as_on_the_plain_route(lambda: knockouts(model))


def test_a_global_hook_counts_as_the_users():
    model = tiny_model()

    def centring(module, _, output):
        return centre(output, 0) if module is model.blocks[1].mlp else None

    with model.blocks[1].mlp.register_forward_hook(centring):
        expected = knockouts(model)
    with torch.nn.modules.module.register_module_forward_hook(centring):
        assert al.route(model).name == "plain"
        close(knockouts(model), expected)


def test_a_nan_from_a_hook_stays_in_its_row():
    model = tiny_model()

    def spoiling(x, hook):
        x[1, 2] = torch.nan

    with model.hooks([("blocks.0.hook_resid_post", spoiling)]):
        found = assert_as_on_the_plain_route(lambda: knockouts(model))
    assert found.isnan().any(1).tolist() == [False, True, False, False, False]


@pytest.mark.parametrize("batch_tokens", [2, 1024])
def test_an_overflow_on_the_engine_stays_in_its_row_and_step(batch_tokens):
    model = tiny_model()

    def overflow(x, where):
        return x + torch.where((where.row == 1) & (where.layer == 0), torch.inf, 1)[:, None]

    work = model, ragged_batch(), al.Transform("span", overflow), al.LogProb("answer")
    with al.options(batch_tokens=batch_tokens):
        found = assert_as_on_the_plain_route(lambda: al.sweep(*work).intervened)
    assert found.isnan().nonzero().tolist() == [[1, 0]]


@pytest.mark.parametrize("route", ["auto", "plain"])
def test_a_hook_may_call_later_parts_of_the_model(route):
    model, batch, lens = tiny_model(), ragged_batch(), []

    def calling(x, hook):
        lens.append(model.unembed(model.ln_final(x)).shape[:2] == x.shape[:2])
        return x + model.blocks[2].mlp(x).mean(1, keepdim=True)

    mlp = copy.deepcopy(model).blocks[2].mlp
    last = al.Activations("resid_post", "answer")

    def everything():
        written = al.generate(model, batch, max_new_tokens=2).logits
        return knockouts(model), al.read(model, batch, last), torch.cat(written)

    with al.options(route=route):
        with model.hooks([("blocks.0.hook_resid_post", calling)]):
            found = everything()
        with model.hooks([("blocks.0.hook_resid_post", lambda x, hook: x + mlp(x).mean(1, True))]):
            for one, expected in zip(found, everything(), strict=True):
                close(one, expected)
    assert set(lens) == {True}


@pytest.mark.skipif(not cpu.has_fast_products("cpu"), reason="needs oneDNN on x86")
@pytest.mark.parametrize("name", ["blocks.0.hook_resid_post", "ln_final.hook_normalized"])
def test_beside_a_hook_every_projection_gets_its_fastest_kernel(monkeypatch, name):
    shape = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2}
    model, default = tiny_model(**shape, initializer_range=0.02), []
    work = model, ragged_batch(), al.Knockout("span"), al.LogProb("answer")
    monkeypatch.setattr(kernels, "_choice", lambda *_: "onednn")
    with model.hooks([(name, lambda x, hook: None)]):
        al.sweep(*work)
        forward = torch.nn.Linear.forward
        monkeypatch.setattr(
            torch.nn.Linear, "forward", lambda m, x: default.append(m.weight) or forward(m, x)
        )
        al.sweep(*work)
    assert not [w.shape for w in default if w.shape == (512, 512)]
