"""A sweep beside a user's hook skips work, and the hook sees what it does in ordinary passes."""

import pytest

import anchorlens as al
from tests.core.oracle import close, ragged_batch, random_probes
from tests.tiny import slow, tiny_model


def centre(x, _):
    """Every token depends on all the others, padding included."""
    return x - x.mean(1, keepdim=True)


def in_place(x, _):
    x += 0.1


def drifting(x, n_calls):
    return x * (1 + n_calls / 10)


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
    # The untouched pass has 20 tokens. Four come after the span, and the readout needs two of them.
    assert counts == [20 + 4, 20 + 2 * 4, 20 + 3 * 2]
