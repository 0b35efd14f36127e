"""Single passes, gradients and encoding by hand, as the peers of the calls that no sweep times."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

import anchorlens as al
from benchmarks.by_hand.gradients import Pattern, _open_attention
from benchmarks.by_hand.parts import Part
from benchmarks.by_hand.peers import Pass, Transformers, _blocks, _input_of
from benchmarks.by_hand.readouts import _final_norm
from benchmarks.by_hand.sweeps import _score


def last_logits(peer: Transformers, part: Part, **edit: Any) -> Float[Tensor, "row vocab"]:
    return peer.logits(peer.run(Pass(part.tokens, **edit))[0][part.anchors["last"]]).float()


def logit_difference(peer: Transformers, pair: list[int], part: Part) -> Float[Tensor, " row"]:
    """Two rows of the unembedding are enough."""
    one, other = peer.module.lm_head.weight[pair]
    return peer.run(Pass(part.tokens))[0][part.anchors["last"]] @ (one - other)


def kl(peer: Transformers, part: Part) -> Float[Tensor, " row"]:
    before = last_logits(peer, part).log_softmax(-1)
    after = last_logits(peer, part, **knockout(peer, part)).log_softmax(-1)
    return (before.exp() * (before - after)).sum(-1)


def activations(peer: Transformers, part: Part) -> Float[Tensor, "row layer d_model"]:
    keep = "mlp_out", partial(part.last, "answer")
    return torch.stack(peer.run(Pass(part.tokens, keep=keep))[1], 1)


def knockout(peer: Transformers, part: Part) -> dict[str, Any]:
    """The arguments of a `Pass` that hides the subject at every layer."""
    layers = range(len(_blocks(peer.module.base_model)))
    return {"hidden_edges": part.edges("subject"), "layers": layers}


def before_and_after(peer: Transformers, part: Part) -> Float[Tensor, "row 2"]:
    return torch.stack([_score(peer, part), _score(peer, part, **knockout(peer, part))], 1)


def direct_path(
    peer: Transformers, layer: int, pair: list[int], part: Part
) -> Float[Tensor, " row"]:
    """The logit difference, if only the logits see the donor's attention output at a layer."""
    blocks, last = _blocks(peer.module.base_model), part.anchors["last"]
    z = peer.run(Pass(part.donor, keep=("z", lambda x: x[last]), stop=layer + 1))[1][layer]
    own = peer.run(Pass(part.tokens, keep=("z resid_post", lambda x: x[last])))[1]
    project = _input_of(blocks[layer], "z")
    final = own[-1] + project(z) - project(own[2 * layer])
    one, other = peer.module.lm_head.weight[pair]
    return _final_norm(peer.module)(final) @ (one - other)


@torch.enable_grad()
def edge_gradients(peer: Transformers, absolute: bool, part: Part) -> Float[Tensor, "row layer"]:
    """Attention times its gradient, summed over the edges to the subject.

    With `absolute` that is saliency. Without, it is the gradient of a factor on those edges.
    """
    patterns: list[Pattern] = []

    def watch(_: int, pattern: Pattern) -> Pattern:
        patterns.append(pattern.requires_grad_())
        return pattern

    with _open_attention(peer.module, watch):
        slopes = torch.autograd.grad(_score(peer, part).sum(), patterns)
    flows = (a.detach() * slope for a, slope in zip(patterns, slopes, strict=True))
    edges = part.edges("subject")
    return torch.stack([((f.abs() if absolute else f) * edges).sum((1, 2, 3)) for f in flows], 1)


def encode(tokenizer: Any, examples: Sequence[al.Example]) -> Bool[Tensor, "row anchor pos"]:
    """The question, subject and answer of each row, from the tokenizer's offsets."""
    texts, spans = [], []
    for example in examples:
        texts.append(text := f"Q: {example.question}\nA: {example.answer}")
        parts = (example.question, example.subject, example.answer)
        spans.append([(start := text.find(part), start + len(part)) for part in parts])
    found = tokenizer(texts, padding=True, return_offsets_mapping=True, return_tensors="pt")
    (starts, ends), ranges = found["offset_mapping"][:, None].unbind(-1), torch.tensor(spans)
    return (starts < ranges[..., 1:]) & (ends > ranges[..., :1])
