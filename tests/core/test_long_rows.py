"""Fused attention gives the plain route's numbers, and a long row needs no memory in its square."""

from functools import cache, partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import anchorlens as al
from anchorlens.engine import batching, cpu
from anchorlens.engine.packed import attention
from anchorlens.engine.packed.packing import PackedBatch
from anchorlens.models.adapters.checks import can_pick_tokens
from tests.core.oracle import close, ragged_batch
from tests.core.test_selfcheck import long_rows
from tests.families import family_bridge
from tests.tiny import HOOKED, slow, tiny_model, tiny_module, tiny_tokenizer

ANSWER = al.LogProb("answer")


@cache
def long_model(family="llama", **overrides):
    return tiny_model(family, max_position_embeddings=2048, **overrides)


class Watch(TorchDispatchMode):
    """Counts the softmaxes over scores, and finds the largest tensor that is allocated."""

    softmaxes = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.softmaxes += (
            func is torch.ops.aten._softmax.default and result.ndim == 4 and result.numel() > 1
        )
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.numel() != cpu._LARGE_BLOCK_BYTES:
                self.largest = max(self.largest, x.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(
    ("edit", "readout", "n_unfused"),
    [
        (al.Knockout("span", heads=[1]), ANSWER, 0),
        (al.Knockout("answer", self_edge=True), ANSWER, 0),
        (al.Rescale("span", None, 0.5).at(1), ANSWER, 1),
        (al.Knockout("span"), al.Attention("answer", "span", layers=[0, 2]), 2),
    ],
)
def test_only_layers_whose_pattern_is_used_compute_it(model, edit, readout, n_unfused):
    with al.options(route="plain"):
        expected = al.read(model, ragged_batch(), readout, edit=edit)
    al.route(model)
    with Watch() as watch:
        close(al.read(model, ragged_batch(), readout, edit=edit), expected)
    assert watch.softmaxes == n_unfused


def test_capped_scores_are_never_fused():
    found = al.route(long_model("gemma2"), 20)
    assert (found.name, found.fused) == ("engine", False)


def break_kernel(monkeypatch, from_keys):
    def wrong(kernel, q, k, *others, scale):
        return kernel(q, k, *others, scale=scale * (1 + (k.shape[2] > from_keys)))

    for name in ("masked", "causal"):
        monkeypatch.setattr(
            attention.kernels, name, partial(wrong, getattr(attention.kernels, name))
        )


def test_a_kernel_that_is_wrong_at_the_length_that_is_generated_is_not_used(monkeypatch):
    break_kernel(monkeypatch, 129)
    model, batch = tiny_model(), long_rows(1, 127)
    found = al.generate(model, batch, max_new_tokens=6)
    with al.options(route="plain"):
        close(found.log_probs[0], al.generate(model, batch, max_new_tokens=6).log_probs[0])


@pytest.mark.parametrize("from_keys", [0, 100])
def test_a_kernel_that_is_wrong_is_not_used(monkeypatch, from_keys):
    break_kernel(monkeypatch, from_keys)
    model, batch = tiny_model(), long_rows(1, 120)
    assert al.route(model, 20).fused == bool(from_keys)
    found = al.sweep(model, batch, al.Knockout("span"), ANSWER)
    with al.options(route="plain"):
        close(found.intervened, al.sweep(model, batch, al.Knockout("span"), ANSWER).intervened)
    assert found.route == "engine"


@pytest.mark.parametrize("family", ["gemma3_text", *slow("llama", "gpt2", "gemma2")])
@pytest.mark.parametrize("batch_tokens", [150, 1024])
def test_long_rows_equal_the_plain_route(family, batch_tokens):
    """The rows share a prefix, and no number of sequences holds their tokens without a filler."""
    model, (one, other) = long_model(family), long_rows(2, 311).tokens.tolist()
    anchors = {"span": [[5, -3], [150, -4]], "answer": [[-2, -1]] * 2}
    batch = al.Batch.from_rows([one, one[:140] + other[:97]], anchors)
    edits = {"cut": al.Knockout("span"), "halved": al.Rescale("span", None, 0.5)}
    for rows in (batch, batch[:1]):
        with al.options(route="plain"):
            expected = al.sweep(model, rows, edits, ANSWER)
        with al.options(batch_tokens=batch_tokens):
            found = al.sweep(model, rows, edits, ANSWER)
        assert found.route == "engine"
        close(found.baseline, expected.baseline)
        close(found.intervened, expected.intervened)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_nothing_holds_a_byte_for_each_pair_of_tokens(family):
    """That includes the self-check. A window's mask for 1,024 queries takes 4,096 bytes a key."""
    model, length = tiny_model(family, max_position_embeddings=5120, num_hidden_layers=1), 5120
    with Watch() as watch:
        al.read(model, long_rows(1, length), ANSWER)
    assert al.route(model, length).name == "engine"
    assert watch.largest < length**2


@pytest.mark.parametrize("edit", [al.Knockout("span"), al.Ablate("span", "mlp_out")])
def test_a_backward_pass_keeps_no_patterns_of_long_rows(monkeypatch, edit):
    monkeypatch.setattr(attention, "MANY_KEYS", 16)
    model, batch, saved = long_model("gemma3_text"), long_rows(1, 300), {}

    def keep(x):
        saved[x.untyped_storage().data_ptr()] = x
        return x

    with al.options(route="plain"):
        expected = al.attribute(model, batch, edit, ANSWER)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        found = al.attribute(model, batch, edit, ANSWER)
    close(found.effect, expected.effect)
    assert expected.effect.abs().max() > 0.005
    assert not [
        x.shape for x in saved.values() if x.ndim == 4 and x.shape[1] > 1 and x.shape[3] > 64
    ]


@pytest.fixture
def unembedded(model, monkeypatch):
    """The number of tokens in each call of the unembedding."""
    counts, forward = [], model.unembed.forward

    def counting(x, **options):
        counts.append(x.shape[:-1].numel())
        return forward(x, **options)

    monkeypatch.setitem(vars(model.unembed), "forward", counting)
    al.route(model)
    with al.options(route="plain"):
        al.read(model, ragged_batch(), ANSWER)
    counts.clear()
    return counts


def test_the_plain_route_unembeds_only_what_is_read(model, unembedded):
    with al.options(route="plain"):
        al.read(model, ragged_batch(), ANSWER)
    assert unembedded == [10]


def test_tokens_can_be_picked_in_a_model_that_the_user_holds():
    module = tiny_module()
    assert can_pick_tokens(al.models.adapt(al.load_model(module, tokenizer=tiny_tokenizer())))


@pytest.mark.parametrize("at", ["all", "all.last"])
def test_a_metric_costs_only_the_logits_that_it_picks(model, unembedded, at):
    batch, metric = long_rows(1, 120), al.Metric(lambda logits, _: logits[:, -1].amax(-1), at)
    with Watch() as watch:
        found = al.read(model, batch, metric)
    assert sum(unembedded) <= 2
    assert watch.largest < 120 * model.cfg.d_vocab * 4
    close(found, model(batch.tokens)[:, -1].amax(-1).detach())


def written_to(logits, _):
    logits[:, -1][:, 5] = 7.0
    return logits[:, -1, 4:7]


ROWS, IDS = torch.arange(3), torch.tensor([4, 9, 2])
PICKS = [
    lambda x, batch: x[batch.mask("all.last")],
    lambda x, batch: x[batch.mask("all.last"), 5],
    lambda x, batch: x[batch.mask("all.last"), IDS],
    lambda x, _: x[ROWS, IDS],
    lambda x, _: x[ROWS, IDS, IDS],
    lambda x, _: x[ROWS, -1, IDS],
    lambda x, _: x[ROWS[:, None], IDS, 3:5],
    lambda x, _: x[:, -1, IDS],
    lambda x, _: x[:, IDS, IDS],
    lambda x, _: x[:, [1, 2], 7],
    lambda x, _: x[..., -1, :],
    lambda x, _: x[..., 3],
    lambda x, _: x[:, None, 2],
    lambda x, _: x[1, 2, [4, 5, 6]],
    lambda x, _: torch.stack([row[-1] for row in x]),
    lambda x, _: x.float()[:, -2:].log_softmax(-1) / x.shape[-1],
    lambda x, _: (x @ torch.ones(x.size(-1), 2, device=x.device)) / 100,
    lambda x, _: x,
    written_to,
]


def test_a_metric_cannot_tell_its_logits_from_an_ordinary_tensor(model):
    batch = long_rows(3, 14)
    found = al.read(model, batch, {str(i): pick for i, pick in enumerate(PICKS)})
    with torch.no_grad():
        logits = model(batch.tokens)
    for pick, values in zip(PICKS, found.values(), strict=True):
        close(values, pick(logits.clone(), batch))


def test_a_size_that_fitted_in_memory_is_remembered_for_a_while():
    model, tried, most = al.models.adapt(tiny_model()), [], 256

    def work(_, batch_tokens):
        tried.append(batch_tokens)
        if batch_tokens > most:
            raise torch.OutOfMemoryError

    def call():
        list(batching.MicroBatches(torch.arange(1), torch.ones(1), 1).run(work, model))

    call()
    call()
    assert tried == [1024, 512, 256, 256]
    most = 1024
    for _ in range(2 * batching._RETRY_AFTER + 3):
        call()
    assert tried[-1] == 1024


@pytest.mark.parametrize(("free", "expected"), [(2 * 10**9, 10**9), (80 * 10**9, 8192 * 2**20)])
def test_a_gpus_cache_takes_at_most_half_of_what_is_free(model, monkeypatch, free, expected):
    adapter = al.models.adapt(model)
    adapter.device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free - 300, 80 * 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 500)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 200)
    assert 8192 * batching.within_free_memory(2**20, adapter) == expected


def test_a_backward_hook_on_the_pattern_fires():
    model, batch = tiny_model(), ragged_batch()
    work = model, batch, al.Ablate("span", "mlp_out"), ANSWER
    usual = al.attribute(*work).effect
    model.add_hook("blocks.2.attn.hook_pattern", lambda x, hook: 0 * x, dir="bwd")
    with al.options(route="plain"):
        expected = al.attribute(*work).effect
    assert (expected - usual).abs().max() > 0.01
    close(al.attribute(*work).effect, expected)


def logit_of_the_likeliest(logits, _):
    with torch.no_grad():
        likeliest = logits.argmax(-1)[:, -1]
    return logits[torch.arange(len(likeliest)), -1, likeliest]


class LastToken(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.shape = logits.shape
        return logits[:, -1, 5].clone()

    @staticmethod
    def backward(ctx, gradient):
        whole = torch.zeros(ctx.shape)
        whole[:, -1, 5] = gradient
        return whole


@pytest.mark.parametrize("metric", [logit_of_the_likeliest, lambda x, _: LastToken.apply(x)])
def test_a_metric_that_first_looks_without_gradients_keeps_them(model, metric):
    def attribute(function):
        return al.attribute(model, long_rows(2, 14), al.Ablate("span", "mlp_out"), function).effect

    expected = attribute(lambda x, batch: x[:, -1, 7] + metric(x.clone(), batch))
    close(attribute(lambda x, batch: x[:, -1, 7] + metric(x, batch)), expected)


def test_filler_tokens_are_only_at_the_end_of_the_last_sequence():
    for n_rows in range(1, 300):
        paths = torch.arange(3 * n_rows).view(n_rows, 3)
        packed = PackedBatch(paths, paths.flatten() // 3, paths.flatten() % 3)
        assert packed.real[:, 0].all()
        assert packed.real.sum() == paths.numel()


def test_a_function_is_given_the_same_value_for_each_copy_of_a_token():
    seen = {}

    def note(x, where):
        for index, value in zip(where.index.tolist(), x, strict=True):
            close(seen.setdefault(index, value), value)
        return x

    al.read(
        long_model("llama"), long_rows(1, 404), ANSWER, edit=al.Transform("all", note, "z").at(0)
    )
    assert len(seen) == 403


@pytest.mark.skipif(HOOKED, reason="needs a bridge")
def test_queries_of_another_dtype_than_their_keys_are_fused():
    assert al.route(family_bridge("GPTJForCausalLM", torch.bfloat16), 20).fused
