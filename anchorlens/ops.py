"""The tensor functions under every edit and readout: pure, differentiable and out of place."""

import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float, Int, Real
from torch import Tensor


def before(mask: Bool[Tensor, "*batch pos"]) -> Bool[Tensor, "*batch pos"]:
    """Every position before the first true one. A row with none stays empty."""
    return (mask.cumsum(-1) == 0) & mask.any(-1, keepdim=True)


def after(mask: Bool[Tensor, "*batch pos"]) -> Bool[Tensor, "*batch pos"]:
    """Every position after the last true one. A row with none stays empty."""
    return before(mask.flip(-1)).flip(-1)


def first(mask: Bool[Tensor, "*batch pos"]) -> Bool[Tensor, "*batch pos"]:
    """The first true position of each row."""
    return mask & (mask.cumsum(-1) == 1)


def last(mask: Bool[Tensor, "*batch pos"]) -> Bool[Tensor, "*batch pos"]:
    """The last true position of each row."""
    return first(mask.flip(-1)).flip(-1)


def knock_out(
    scores: Float[Tensor, "batch head query key"], edges: Bool[Tensor, "#batch #head #query #key"]
) -> Float[Tensor, "batch head query key"]:
    """Remove edges before the softmax. Leave each query one edge, or it attends to the future."""
    # Filled, not added: a score plus the lowest float overflows in half precision.
    return scores.masked_fill(edges.to(scores.device), -torch.inf)


def rescale(
    pattern: Float[Tensor, "batch head query key"],
    edges: Bool[Tensor, "#batch #head #query #key"],
    factor: Real[Tensor, "#batch #head #query #key"] | float,
) -> Float[Tensor, "batch head query key"]:
    """Multiply edges after the softmax, without renormalising."""
    scaled = pattern * (factor.to(pattern) if isinstance(factor, Tensor) else factor)
    return torch.where(edges.to(pattern.device), scaled, pattern)


def replace(
    activation: Float[Tensor, "batch pos *feature"],
    mask: Bool[Tensor, "batch pos"],
    values: Float[Tensor, "..."],
) -> Float[Tensor, "batch pos *feature"]:
    """Put `values` at the masked tokens: one for each of them in row order, or one for all."""
    return activation.index_put((mask.to(activation.device),), values.to(activation))


def sum_rows(
    values: Float[Tensor, "token *feature"], row: Int[Tensor, " token"], n_rows: int
) -> Float[Tensor, "row *feature"]:
    """Add up the values of the tokens that belong to each row."""
    return values.new_zeros(n_rows, *values.shape[1:]).index_add(0, row.to(values.device), values)


def pick(
    logits: Float[Tensor, "*batch vocab"], ids: Int[Tensor, " *batch"]
) -> Float[Tensor, " *batch"]:
    """The logit of one token id at each position."""
    return logits.gather(-1, rearrange(ids.to(logits.device), "... -> ... 1")).squeeze(-1)


def log_prob(
    logits: Float[Tensor, "*batch vocab"], ids: Int[Tensor, " *batch"]
) -> Float[Tensor, " *batch"]:
    """The log-probability of one token id at each position, in fp32."""
    return pick(logits.float().log_softmax(-1), ids)


def kl_divergence(
    reference: Float[Tensor, "*batch vocab"], logits: Float[Tensor, "*batch vocab"]
) -> Float[Tensor, " *batch"]:
    """KL(reference ‖ other) in nats, from the logits of both, in fp32."""
    log_p, log_q = reference.float().log_softmax(-1), logits.float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def probe_logits(
    activations: Float[Tensor, "*batch layer d_model"],
    weight: Float[Tensor, "layer d_model"],
    bias: Float[Tensor, " layer"],
) -> Float[Tensor, "*batch layer"]:
    """`weight[l]·x + bias[l]` for each layer l, in fp32."""
    x = activations.float()
    return einsum(x, weight.to(x), "... layer d, layer d -> ... layer") + bias.to(x)
