"""A sweep beside a user's hook skips work, and the hook sees what it does in ordinary passes."""

import pytest
import torch

import anchorlens as al
from anchorlens.engine import cpu, kernels, running
from tests.core.oracle import close, ragged_batch, random_probes
from tests.tiny import slow, tiny_model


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


def test_a_hook_that_adds_one_to_a_later_layer_is_an_error():
    model = tiny_model()

    def adding(x, hook):
        model.blocks[2].mlp.register_forward_hook(lambda *_: None)

    with model.hooks([("hook_embed", adding)]), pytest.raises(al.AnchorlensError, match="added"):
        al.sweep(model, ragged_batch(), al.Knockout("span"), al.LogProb("answer"))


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
