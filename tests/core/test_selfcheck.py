"""The engine is used only where it reproduces the model, in every dtype and at every length."""

from dataclasses import replace

import pytest
import torch

import anchorlens as al
from anchorlens.engine import cpu, selfcheck
from anchorlens.engine.layout import Layout
from anchorlens.engine.packed.packing import PackedBatch
from anchorlens.engine.packed.stream import ResidualStream
from anchorlens.models.adapters import bridge
from tests.core import oracle
from tests.core.oracle import close
from tests.families import family_bridge
from tests.tiny import HOOKED, tiny_bridge, tiny_model

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
needs_version_4 = pytest.mark.skipif(
    HOOKED, reason="TransformerLens 3.9 runs this family otherwise"
)


def with_offset(model):
    """Move every logit to about -100, where GPT-2's are."""
    with torch.no_grad():
        (model.b_U if hasattr(model, "W_E") and HOOKED else model.unembed.bias).sub_(100)
    return model


def long_rows(n_rows, length):
    tokens = torch.randint(3, 200, (n_rows, length), generator=torch.Generator().manual_seed(0))
    anchors = {"span": [[5, length - 9]] * n_rows, "answer": [[-2, -1]] * n_rows}
    return al.Batch.from_rows(tokens, anchors)


def no_mask(monkeypatch):
    make = PackedBatch._call

    def unmasked(self, sequences):
        call = make(self, sequences)
        visible = torch.ones_like(call.attention.visible)
        return replace(call, attention=replace(call.attention, visible=visible))

    monkeypatch.setattr(PackedBatch, "_call", unmasked)


def no_edit(monkeypatch):
    """The engine, and not the plain route, applies a knockout to no edge."""
    edges, layouts, inside = Layout.edges, ResidualStream.step_layouts, set()

    def noting(*args):
        found = layouts(*args)
        inside.update(id(layout.key_position) for layout in found.values())
        return found

    monkeypatch.setattr(ResidualStream, "step_layouts", noting)
    monkeypatch.setattr(
        Layout, "edges", lambda at, *masks: edges(at, *masks) & (id(at.key_position) not in inside)
    )


def wrong_positions(monkeypatch):
    make = PackedBatch._call

    def unplaced(self, sequences):
        call = make(self, sequences)
        memo = _AtStart(call.attention.position)
        return replace(call, attention=replace(call.attention, memo=memo))

    class _AtStart(dict):
        """Gives every token the rotation of a packed sequence's first."""

        def __init__(self, _):
            super().__init__()

        def __setitem__(self, key, rows):
            is_table = torch.is_tensor(rows) and rows.ndim != 4
            super().__setitem__(key, rows[:, :1].expand_as(rows) if is_table else rows)

    monkeypatch.setattr(PackedBatch, "_call", unplaced)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", [None, no_mask, no_edit, wrong_positions])
def test_a_broken_engine_is_not_used(monkeypatch, dtype, fault):
    if fault:
        fault(monkeypatch)
    make = tiny_bridge if fault is wrong_positions else tiny_model
    found = al.route(with_offset(make(dtype=dtype)))
    assert found.name == ("plain" if fault else "engine")
    assert "cannot be run" not in found.reason


@needs_version_4
@pytest.mark.parametrize("dtype", [pytest.param(DTYPES[0], marks=pytest.mark.slow), *DTYPES[1:]])
def test_a_window_that_is_off_by_one_is_caught_at_the_length_where_it_starts(monkeypatch, dtype):
    window_of = bridge.window_of
    monkeypatch.setattr(bridge, "window_of", lambda mask: window_of(mask) and window_of(mask) + 1)
    model = tiny_bridge("mistral", dtype=dtype, sliding_window=200)
    work = al.Knockout("span"), al.LogProb("answer")
    assert al.sweep(model, long_rows(2, 100), *work).route == "engine"
    assert al.sweep(model, long_rows(2, 230), *work).route == "plain"
    assert "attend to other keys" in al.route(model, 230).reason
    assert al.generate(model, long_rows(1, 100), max_new_tokens=2).route.name == "engine"
    grown = al.generate(model, long_rows(1, 126), max_new_tokens=8)
    assert (len(grown.tokens[0]), grown.route.name) == (8, "plain")


@needs_version_4
@pytest.mark.parametrize("handled", [True, False])
def test_a_window_by_key_index_gives_the_right_numbers(monkeypatch, handled):
    """GPT-Neo's window is wider than these rows, but narrower than a packed sequence's keys."""
    if not handled:
        monkeypatch.setattr(bridge, "_move_neo_window_to_mask", lambda *_: {})
    settings = {"window_size": 256, "max_position_embeddings": 2048}
    model, batch = family_bridge("GPTNeoForCausalLM", **settings), long_rows(8, 100)
    curve = al.sweep(model, batch, al.Ablate("span", "mlp_out"), al.LogProb("answer"))
    assert curve.route == ("engine" if handled else "plain")
    for row, (tokens, anchors) in enumerate(oracle.rows_of(batch)):
        zero = lambda x, at=anchors["span"]: x.index_fill(1, torch.tensor(at), 0)  # noqa: E731
        logits, _ = oracle.run(model, tokens, oracle.site_hooks(model, "mlp_out", 1, zero))
        close(curve.intervened[row, 1], oracle.log_prob(logits, tokens, anchors["answer"]))


def test_a_model_is_checked_again_in_another_dtype(monkeypatch):
    model = tiny_model()
    assert al.route(model).name == "engine"
    no_mask(monkeypatch)
    assert al.route(model.to(torch.bfloat16)).name == "plain"


@pytest.fixture
def checks(monkeypatch):
    """The length of each self-check that is made."""
    lengths, compare = [], selfcheck.compare_routes
    monkeypatch.setattr(
        selfcheck, "compare_routes", lambda m, n, fuse: lengths.append(n) or compare(m, n, fuse)
    )
    return lengths


def test_a_model_is_checked_once_while_only_its_weights_change(checks):
    model, batch = tiny_model(), oracle.ragged_batch()
    for _ in range(2):
        al.sweep(model, batch, al.Patch("span", batch), al.LogProb("answer"))
        al.generate(model, batch, max_new_tokens=2)
        with al.intervene(model, batch, al.Knockout("span")):
            al.read(model, batch, al.LogProb("answer"))
        next(model.parameters()).detach().mul_(1.1)
    assert checks == [selfcheck.SHORT]


class LastTokenOnly(torch.nn.Module):
    """Steers the last position, which in a packed sequence is some other token."""

    def forward(self, x):
        return torch.cat([x[:, :-1], -x[:, -1:]], dim=1)


def test_the_route_follows_a_forward_method_that_is_replaced_and_restored(checks):
    model = tiny_model()
    mlp = model.blocks[1].mlp
    assert al.route(model, 10).name == "engine"
    forward = mlp.forward
    vars(mlp)["forward"] = lambda x: LastTokenOnly()(forward(x))
    assert al.route(model, 10).name == "plain"
    del vars(mlp)["forward"]
    assert (al.route(model, 10).name, len(checks)) == ("engine", 2)


@pytest.mark.skipif(HOOKED, reason="its activation function is not a module")
def test_the_route_follows_a_module_that_is_swapped():
    model = tiny_model()
    assert al.route(model, 10).name == "engine"
    mlp = model.blocks[1].mlp.original_component
    mlp.act_fn = torch.nn.Sequential(mlp.act_fn, LastTokenOnly())
    assert al.route(model, 10).name == "plain"


def test_a_model_is_checked_again_under_other_settings(checks):
    model = tiny_model()
    al.route(model, 10)
    model.cfg.eps *= 2
    al.route(model, 10)
    with torch.autocast("cpu"):
        al.route(model, 10)
    assert len(checks) == 3
    with al.options(cpu_tuning=False):
        al.route(model, 10)
    assert len(checks) == (4 if cpu.has_fast_products("cpu") else 3)


@needs_version_4
@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("FalconH1ForCausalLM", "recurrence or a convolution"),
        ("Lfm2ForCausalLM", "2 of this model's 4 layers"),
        ("GlmMoeDsaForCausalLM", "by another path"),
    ],
)
@pytest.mark.parametrize("hooked", [False, True])
def test_a_knockout_is_refused_where_there_is_a_path_around_attention(family, reason, hooked):
    model, seen = family_bridge(family), []
    if hooked:
        model.add_hook("blocks.0.hook_resid_pre", lambda x, hook: seen.append(x.shape))
    with pytest.raises(al.AnchorlensError, match=reason):
        al.read(model, long_rows(1, 20), al.LogProb("answer"), edit=al.Knockout("span"))
    assert not seen


@needs_version_4
def test_an_edit_that_the_bridge_would_lose_is_an_error(monkeypatch):
    model = tiny_bridge()
    for block in model.blocks:
        point = block.attn.v.hook_out
        monkeypatch.setitem(
            vars(point), "_call_impl", lambda x, p=point: (type(p)._call_impl(p, x), x)[1]
        )
    with pytest.raises(al.AnchorlensError, match="does not reach the output"):
        al.read(model, long_rows(1, 20), al.LogProb("answer"), edit=al.Ablate("span", "v"))


@pytest.mark.parametrize("route", ["auto", "plain"])
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_half_precision_logits_are_not_rounded(family, dtype, route):
    model, batch = with_offset(tiny_model(family, dtype=dtype)), oracle.ragged_batch()
    exact = with_offset(tiny_model(family, dtype=dtype)).to(torch.float32)
    work = batch, al.Ablate("span", "z"), al.LogitDiff(5, 9), al.each_head()
    with al.options(route=route):
        found, expected = al.sweep(model, *work), al.sweep(exact, *work)
        scores = al.generate(model, batch, max_new_tokens=1).logits
    # Rounded to bf16, every logit near -100 is a multiple of 0.5, and to fp16 of 0.0625.
    assert (found.intervened % 0.0625 == 0).float().mean() < 0.05
    assert (torch.cat(scores) % 0.0625 != 0).any()
    assert (found.effect - expected.effect).abs().mean() < 4 * torch.finfo(dtype).eps
    assert model(batch.tokens).dtype == dtype


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_bf16_products_in_fp32_give_the_models_own_values_and_gradients(monkeypatch, family):
    monkeypatch.setattr(cpu, "_is_emulated", lambda dtype: dtype == torch.bfloat16)
    model = tiny_model(family, dtype=torch.bfloat16, hidden_size=256, initializer_range=0.05)
    work = oracle.ragged_batch(), al.Ablate("span", "mlp_out"), al.LogProb("answer")
    for run in (al.sweep, al.attribute):
        found = run(model, *work)
        with al.options(route="plain"):
            close(found.effect, run(model, *work).effect, 0.03)
        assert (found.route, found.effect.abs().max() > 0.1) == ("engine", True)


def test_logits_that_overflow_are_an_error_in_generation():
    model, huge = tiny_model(dtype=torch.float16), al.Transform("all", lambda x, _: x * 1e4)
    with pytest.raises(al.AnchorlensError, match="not finite"):
        al.generate(model, long_rows(1, 12), edit=huge)


@pytest.mark.slow
def test_a_head_sweep_on_the_real_gpt2_in_bf16_is_close_to_fp32s():
    half, full = (al.load_model("gpt2", dtype=dtype) for dtype in ("bfloat16", "float32"))
    pairs = [("Mary", "John"), ("Tom", "James"), ("Anna", "Paul"), ("Kate", "Mark")]
    texts = [
        f"When {one} and {other} went to the store, {other} gave a drink to" for one, other in pairs
    ]
    readout = al.LogitDiff(*([f" {name}" for name in names] for names in zip(*pairs, strict=True)))
    work = al.encode_text(full, texts), al.Ablate("all.last", "z"), readout, al.each_head()
    found, expected = al.sweep(half, *work), al.sweep(full, *work)
    assert found.route == "engine"
    assert (found.effect == 0).float().mean() < 0.01
    assert (found.effect - expected.effect).abs().mean() < expected.effect.abs().mean() / 4
