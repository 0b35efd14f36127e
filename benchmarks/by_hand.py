"""Each kind of work as a hand-written loop over a peer's passes, in batches sorted by length."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

import anchorlens as al
from benchmarks.peers import Pass


@dataclass(frozen=True)
class Part:
    """Rows of like length, cut to the longest of them."""

    tokens: Int[Tensor, "row pos"]
    donor: Int[Tensor, "row pos"]
    subject: Bool[Tensor, "row pos"]
    answer: Bool[Tensor, "row pos"]

    def edges(self) -> Bool[Tensor, "row 1 query key"]:
        return (~self.subject[:, :, None] & self.subject[:, None, :])[:, None]

    def last(self, x: Float[Tensor, "row pos d"]) -> Float[Tensor, "row d"]:
        return x[al.ops.last(self.answer)].float()

    def log_prob(self, logits: Float[Tensor, "token vocab"]) -> Float[Tensor, " row"]:
        picked = logits.float().log_softmax(-1).gather(1, self.tokens[self.answer][:, None])[:, 0]
        return picked.new_zeros(self.answer.shape).masked_scatter(self.answer, picked).sum(-1)

    def score(self, peer: Any, **edit: Any) -> Float[Tensor, " row"]:
        hidden, _ = peer.run(Pass(self.tokens, **edit))
        return self.log_prob(peer.logits(hidden[self.answer.roll(-1, 1)]))


def by_length(batch: al.Batch, tokens: int) -> Iterator[Int[Tensor, " row"]]:
    """Runs of rows of like length that hold about `tokens` tokens."""
    return iter(batch.lengths.argsort().tensor_split(-(-int(batch.lengths.sum()) // tokens)))


def in_parts(
    work: Callable[[Part], Tensor], batch: al.Batch, donor: al.Batch, device: torch.device
) -> Tensor:
    """Do work part by part, and put the rows back in order."""
    order = [rows for rows in by_length(batch, 8192 if device.type == "cuda" else 768) if len(rows)]
    tables = batch.tokens, donor.tokens, batch.anchors["subject"], batch.anchors["answer"]
    parts = [
        Part(*(t[rows, : batch.lengths[rows].max()].to(device) for t in tables)) for rows in order
    ]
    return torch.cat([work(part).cpu() for part in parts])[torch.cat(order).argsort()]


def two_passes(peer: Any, probes: al.Probes, part: Part) -> Float[Tensor, "row layer"]:
    """A cumulative curve from one untouched pass, and one with the edit in every layer."""
    keep, everywhere = ("mlp_out", part.last), range(len(probes.bias))
    passes = Pass(part.tokens, keep=keep), Pass(part.tokens, part.edges(), everywhere, keep=keep)
    before, after = (probes(torch.stack(peer.run(work)[1], 1)) for work in passes)
    return after - before


def layer_loop(peer: Any, probes: al.Probes, part: Part) -> Float[Tensor, "row layer"]:
    """A cumulative curve from a pass for each layer, stopping at that layer."""
    keep = ("mlp_out", part.last)
    before = peer.run(Pass(part.tokens, keep=keep))[1]
    after = [
        peer.run(Pass(part.tokens, part.edges(), range(k + 1), keep=keep, stop=k + 1))[1][k]
        for k in range(len(before))
    ]
    return probes(torch.stack(after, 1)) - probes(torch.stack(before, 1))


def window_knockout(peer: Any, n_layers: int, part: Part) -> Float[Tensor, "row layer"]:
    before, edges = part.score(peer), part.edges()
    windows = [range(max(0, k - 2), min(n_layers, k + 3)) for k in range(n_layers)]
    return torch.stack(
        [part.score(peer, hidden_edges=edges, layers=w) - before for w in windows], 1
    )


def _patching(peer: Any, part: Part, site: str, places: list[Tensor]) -> Float[Tensor, "row step"]:
    _, lent = peer.run(Pass(part.donor, keep=(site, lambda x: x)))
    before = part.score(peer)
    after = [
        part.score(peer, layers=[layer], write=(site, partial(torch.where, place, values)))
        for layer, values in enumerate(lent)
        for place in places
    ]
    return torch.stack(after, 1) - before[:, None]


def layer_patching(peer: Any, part: Part) -> Float[Tensor, "row layer"]:
    return _patching(peer, part, "resid_pre", [part.subject[:, :, None]])


def head_patching(
    peer: Any, n_heads: int, d_head: int, part: Part
) -> Float[Tensor, "row layer head"]:
    heads = torch.eye(n_heads, dtype=torch.bool, device=part.tokens.device).repeat_interleave(
        d_head, 1
    )
    return _patching(peer, part, "z", list(heads)).unflatten(1, (-1, n_heads))


def lens_patching(model: Any, by_head: bool, part: Part) -> Float[Tensor, "row ..."]:
    """The same two sweeps through `transformer_lens.patching`."""
    from transformer_lens import patching

    rows: list[Tensor] = []

    def metric(logits: Tensor) -> Tensor:
        rows.append(part.log_prob(logits[part.answer.roll(-1, 1)]))
        return rows[-1].mean()

    def at_subject(x: Tensor, _: Any, lent: Tensor) -> Tensor:
        return torch.where(part.subject[:, :, None], lent, x)

    logits, cache = model(part.tokens), model.run_with_cache(part.donor)[1]
    metric(logits)
    if by_head:
        patching.get_act_patch_attn_head_out_all_pos(model, part.tokens, cache, metric)
    else:
        patching.generic_activation_patch(
            model, part.tokens, cache, metric, at_subject, "resid_pre", ("layer",)
        )
    effect = torch.stack(rows[1:], 1) - rows[0][:, None]
    return effect.unflatten(1, (model.cfg.n_layers, -1)) if by_head else effect


def generate(
    module: Any, prompts: al.Batch, max_new_tokens: int, ends: list[int]
) -> list[list[int]]:
    """transformers' batched `generate`. Each answer is cut before the token that ends it."""
    answers = {}
    for rows in prompts.lengths.argsort().tensor_split(-(-len(prompts) // 128)):
        real = prompts.real[rows, : prompts.lengths[rows].max()].flip(1)
        tokens = torch.zeros_like(real, dtype=torch.long)
        tokens[real] = prompts.tokens[rows][prompts.real[rows]]
        output = module.generate(
            tokens.to(module.device),
            attention_mask=real.long().to(module.device),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            eos_token_id=ends,
            pad_token_id=ends[0],
        )
        for row, new in zip(rows.tolist(), output[:, real.shape[1] :].tolist(), strict=True):
            answers[row] = new[: min([new.index(end) for end in ends if end in new], default=None)]
    return [answers[row] for row in range(len(prompts))]
