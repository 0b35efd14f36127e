"""Tiny models, and batches with their donors."""

from functools import cache

import torch

import anchorlens as al
from tests.circuits import brute_force
from tests.core.oracle import log_prob, pad_left, rows_of
from tests.tiny import HOOKED, tiny_model

ANSWER = al.LogProb("answer")


@cache
def circuit_model(family="llama", layers=2, **overrides):
    """Its norms have gains and its layers biases, which a new model's do not."""
    model = tiny_model(family, num_hidden_layers=layers, **overrides)
    generator = torch.Generator().manual_seed(0)
    modules = [model] if HOOKED else [model, model.original_model]
    weights = dict.fromkeys(w for module in modules for w in module.named_parameters())
    with torch.no_grad():
        for weight in dict.fromkeys(w for name, w in weights if w.ndim == 1 or ".b_" in name):
            weight += 0.2 * torch.randn(weight.shape, generator=generator)
    if HOOKED:
        model.set_use_hook_mlp_in(True)
    return model.requires_grad_(False)


def paired(side="right", seed=0, n_rows=3):
    """Ragged rows with a shared prefix. Donors differ in `span`, and are padded on the right."""
    generator = torch.Generator().manual_seed(seed)
    lengths, spans = (8, 6, 9)[:n_rows], [[3, 4], [0, 2], [4, 6]][:n_rows]
    rows = [torch.randint(3, 200, [n], generator=generator).tolist() for n in lengths]
    rows[-1][:4] = rows[0][:4]
    donors = [
        [t + 100 * (i in span) for i, t in enumerate(row)]
        for row, span in zip(rows, spans, strict=True)
    ]
    anchors = {"span": spans, "answer": [[-2, -1], [-1], [-1]][:n_rows]}
    batch, donor = (al.Batch.from_rows(tokens, anchors) for tokens in (rows, donors))
    return pad_left(batch) if side == "left" else batch, donor


def by_brute_force(model, batch, donor, from_donor):
    """`ANSWER` for each row. `from_donor` is also given the row's anchors, as masks."""
    values = []
    for (tokens, anchors), (other, _) in zip(rows_of(batch), rows_of(donor), strict=True):
        positions = torch.arange(tokens.shape[1])
        masks = {name: torch.isin(positions, torch.tensor(at)) for name, at in anchors.items()}
        logits = brute_force.run(
            model,
            tokens,
            brute_force.outputs(model, other),
            lambda sender, receiver, masks=masks: from_donor(sender, receiver, masks),
            parallel=model.cfg.parallel_attn_mlp,
        )
        values.append(log_prob(logits, tokens, anchors["answer"]))
    return torch.stack(values)
