"""Hand-written hooks on single unpadded rows, which share no code with the package."""

import pytest
import torch

import anchorlens as al

NAMES = {
    site: f"hook_{site}" for site in ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")
}
NAMES |= {site: f"attn.hook_{site}" for site in ("z", "k", "v", "q")}
NAMES |= {"mlp_in": "hook_mlp_in", "mlp_post": "mlp.hook_post"}
SITES = list(NAMES)
NAMES |= {site: f"attn.hook_{site}" for site in ("attn_scores", "pattern")}
STEPS = {
    "each_layer": (al.each_layer(), [[0], [1], [2]]),
    "window": (al.window(3), [[0, 1], [0, 1, 2], [1, 2]]),
    "cumulative": (al.cumulative(), [[0], [0, 1], [0, 1, 2]]),
}


def pairs(one, other):
    """Every pair. The quick suite has each value of both lists, and the other pairs are slow."""
    one, other = list(one), list(other)
    quick = {(i % len(one), i % len(other)) for i in range(max(len(one), len(other)))}
    return [
        pytest.param(a, b, marks=[] if (i, j) in quick else pytest.mark.slow)
        for i, a in enumerate(one)
        for j, b in enumerate(other)
    ]


def ragged_batch(side="right", seed=0):
    """Rows with shared prefixes and a repeat, and a `span` in two pieces."""
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(3, 200, [n], generator=generator).tolist() for n in (12, 7, 15, 9)]
    rows[1][:3], rows[2][:6] = rows[0][:3], rows[0][:6]
    rows.append(rows[0])
    spans = [[2, 3, 6], [1, 3], [4, 5, 9], [0, 1], [4, 7]]
    answers = [
        list(range(len(row) - n, len(row))) for row, n in zip(rows, (2, 1, 3, 2, 2), strict=True)
    ]
    batch = al.Batch.from_rows(rows, {"span": spans, "answer": answers})
    return pad_left(batch) if side == "left" else batch


def pad_left(batch):
    def shift(table):
        gaps = (batch.tokens.shape[1] - batch.lengths).tolist()
        return torch.stack([row.roll(gap) for row, gap in zip(table, gaps, strict=True)])

    anchors = {name: shift(mask) for name, mask in batch.anchors.items()}
    return al.Batch(shift(batch.tokens), anchors, shift(batch.attention_mask))


def rows_of(batch):
    """Each row's tokens `[1, pos]` and its anchors as lists of positions."""
    for row, real in enumerate(batch.attention_mask.bool()):
        anchors = {n: m[row, real].nonzero()[:, 0].tolist() for n, m in batch.anchors.items()}
        yield batch.tokens[row, real][None], anchors


def site_hooks(model, site, layer, change):
    if site != "resid_mid" or type(model).__name__ == "HookedTransformer":
        return [(f"blocks.{layer}.{NAMES[site]}", lambda x, hook: change(x.clone()))]
    seen = {}
    return [
        (f"blocks.{layer}.hook_resid_pre", lambda x, hook: seen.update(pre=x)),
        (f"blocks.{layer}.hook_attn_out", lambda x, hook: change(seen["pre"] + x) - seen["pre"]),
    ]


def knockout_hooks(keys, layers, head=slice(None), queries=None, renormalize=True):
    def cut(x, hook):
        x = x.clone()
        for query in range(x.shape[-1]):
            if query not in keys if queries is None else query in queries:
                x[0, head, query, [k for k in keys if k != query]] = (
                    -torch.inf if renormalize else 0
                )
        return x

    site = "attn_scores" if renormalize else "pattern"
    return [(f"blocks.{layer}.{NAMES[site]}", cut) for layer in layers]


@torch.no_grad()
def run(model, tokens, hooks=(), site="mlp_out"):
    """The logits `[pos, vocab]` and one site's activations `[layer, pos, ...]`."""
    seen = []
    looks = [
        (f"blocks.{layer}.{NAMES[site]}", lambda x, hook: seen.append(x[0].clone()))
        for layer in range(model.cfg.n_layers)
    ]
    return run_with_hooks(model, tokens, [*hooks, *looks])[0], torch.stack(seen)


def run_with_hooks(model, tokens, hooks, **arguments):
    """The model's own method, with the flag that TransformerLens needs for `hook_mlp_in`."""
    if not any(name.endswith("hook_mlp_in") for name, _ in hooks):
        return model.run_with_hooks(tokens, fwd_hooks=list(hooks), **arguments)
    model.set_use_hook_mlp_in(True)
    try:
        return model.run_with_hooks(tokens, fwd_hooks=list(hooks), **arguments)
    finally:
        model.set_use_hook_mlp_in(False)


def log_prob(logits, tokens, positions):
    return sum(logits[p - 1].log_softmax(-1)[tokens[0, p]] for p in positions)


def random_probes(model, anchor="answer", site="mlp_out"):
    generator = torch.Generator().manual_seed(1)
    weight = torch.randn(model.cfg.n_layers, model.cfg.d_model, generator=generator) / 10
    return al.Probes(weight, torch.randn(len(weight), generator=generator), site, anchor)


def close(found, expected, tolerance=1e-4):
    expected = torch.as_tensor(expected)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
