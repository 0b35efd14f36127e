"""The tensor functions under every edit and readout: pure, differentiable and out of place."""

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int, Real
from torch import Tensor

from anchorlens.transfers import as_index, sent, sent_to

# Unit vectors count as dependent if they are this close to it, or within their dtype's rounding.
# It allows for a few fp32 operations on them, each of which rounds by about 1e-7.
_DEPENDENT = 1e-5
# The logits whose log-softmax a CPU holds at once. Memory for many more would be mapped anew each
# time, which takes longer than the arithmetic.
_SOFTMAX_LOGITS = 2**20


def before(mask: Bool[Tensor, "*batch pos"]) -> Bool[Tensor, "*batch pos"]:
    """Returns every position before the first true one of `mask`. A row with none stays empty.

    Example:
        >>> al.ops.before(torch.tensor([0, 1, 0, 1, 0]).bool()).int().tolist()
        [1, 0, 0, 0, 0]
    """
    return (mask.cumsum(-1) == 0) & mask.any(-1, keepdim=True)


def after(mask: Bool[Tensor, "*batch pos"]) -> Bool[Tensor, "*batch pos"]:
    """Returns every position after the last true one of `mask`. A row with none stays empty.

    Example:
        >>> al.ops.after(torch.tensor([0, 1, 0, 1, 0]).bool()).int().tolist()
        [0, 0, 0, 0, 1]
    """
    return before(mask.flip(-1)).flip(-1)


def first(mask: Bool[Tensor, "*batch pos"]) -> Bool[Tensor, "*batch pos"]:
    """Returns a mask of the first true position in each row of `mask`.

    Example:
        >>> al.ops.first(torch.tensor([0, 1, 0, 1, 0]).bool()).int().tolist()
        [0, 1, 0, 0, 0]
    """
    return mask & (mask.cumsum(-1) == 1)


def last(mask: Bool[Tensor, "*batch pos"]) -> Bool[Tensor, "*batch pos"]:
    """Returns a mask of the last true position in each row of `mask`.

    Example:
        >>> al.ops.last(torch.tensor([0, 1, 0, 1, 0]).bool()).int().tolist()
        [0, 0, 0, 1, 0]
    """
    return first(mask.flip(-1)).flip(-1)


def knock_out(
    scores: Float[Tensor, "batch #head query key"], edges: Bool[Tensor, "#batch #head #query #key"]
) -> Float[Tensor, "batch head query key"]:
    """Returns the attention `scores` with minus infinity on `edges`, so the softmax gives them 0.

    Leave each query at least one edge. A query with none attends to future tokens.

    Example:
        >>> scores, edges = torch.zeros(1, 1, 1, 3), torch.tensor([[[[True, False, False]]]])
        >>> al.ops.knock_out(scores, edges).softmax(-1).flatten().tolist()
        [0.0, 0.5, 0.5]
    """
    # Filled, not added: a score plus the lowest float overflows in half precision.
    return scores.masked_fill(sent(edges, scores.device), -torch.inf)


def rescale(
    pattern: Float[Tensor, "batch head query key"],
    edges: Bool[Tensor, "#batch #head #query #key"],
    factor: Real[Tensor, "#batch #head #query #key"] | float,
) -> Float[Tensor, "batch head query key"]:
    """Multiply some edges of an attention pattern, without renormalising it.

    Args:
        pattern: The attention weights, after the softmax.
        edges: Which of them to multiply.
        factor: One number, or a tensor that broadcasts to the pattern.

    Returns:
        The new pattern.

    Example:
        >>> pattern, edges = torch.full((1, 1, 1, 2), 0.5), torch.tensor([[[[True, False]]]])
        >>> al.ops.rescale(pattern, edges, 0.5).flatten().tolist()
        [0.25, 0.5]
    """
    scaled = pattern * (sent_to(factor, pattern) if isinstance(factor, Tensor) else factor)
    return torch.where(sent(edges, pattern.device), scaled, pattern)


def replace(
    activation: Float[Tensor, "batch pos *feature"],
    mask: Bool[Tensor, "batch pos"],
    values: Float[Tensor, "..."],
) -> Float[Tensor, "batch pos *feature"]:
    """Replace the activations of some tokens.

    Args:
        activation: The activations of all tokens.
        mask: Which tokens to replace.
        values: One activation for each masked token, in row order, or one for all of them.

    Returns:
        A new tensor, with the dtype and device of `activation`.

    Example:
        >>> mask = torch.tensor([[False, True]])
        >>> al.ops.replace(torch.zeros(1, 2, 3), mask, torch.ones(3)).tolist()
        [[[0.0, 0.0, 0.0], [1.0, 1.0, 1.0]]]
    """
    return activation.index_put(as_index(mask, activation.device), sent_to(values, activation))


def orthonormal_basis(directions: Float[Tensor, "direction d"]) -> Float[Tensor, "rank d"]:
    """Returns orthonormal vectors with the span of `directions`, in fp32 and on the CPU.

    The directions may be of any length, zero included, and need not be independent.

    Example:
        >>> al.ops.orthonormal_basis(torch.tensor([[2.0, 0.0], [-5.0, 0.0]])).abs().tolist()
        [[1.0, 0.0]]
    """
    nonzero = directions.cpu().double()[directions.any(-1).cpu()]
    unit = nonzero / nonzero.norm(dim=-1, keepdim=True)
    # The gradient of an SVD is infinite for orthonormal vectors. So the SVD only picks independent
    # mixtures of the directions, and the gradient goes through a QR decomposition of those.
    mixtures, sizes, _ = torch.linalg.svd(unit.detach(), full_matrices=False)
    independent = sizes > max(_DEPENDENT, torch.finfo(directions.dtype).eps)
    return torch.linalg.qr(unit.T @ mixtures[:, independent]).Q.T.float()


def project(
    x: Float[Tensor, "*batch d"], basis: Float[Tensor, "rank d"]
) -> Float[Tensor, "*batch d"]:
    """Returns the part of `x` that lies in the span of an orthonormal `basis`.

    Example:
        >>> al.ops.project(torch.tensor([3.0, 4.0]), torch.tensor([[1.0, 0.0]])).tolist()
        [3.0, 0.0]
    """
    basis = basis.to(x)
    return x @ basis.T @ basis


def sum_rows(
    values: Float[Tensor, "token *feature"], row: Int[Tensor, " token"], n_rows: int
) -> Float[Tensor, "row *feature"]:
    """Add up the values of the tokens that belong to each row.

    Args:
        values: A value for each token.
        row: The row that each token belongs to.
        n_rows: The number of rows.

    Returns:
        The sum for each row. It is zero for a row without tokens.

    Example:
        >>> al.ops.sum_rows(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 0, 2]), 3).tolist()
        [3.0, 0.0, 4.0]
    """
    sums = values.new_zeros(n_rows, *values.shape[1:])
    return sums.index_add_(0, sent(row, values.device), values)


def pick(
    logits: Float[Tensor, "*batch vocab"], ids: Int[Tensor, " *batch"]
) -> Float[Tensor, " *batch"]:
    """Returns the entry of `logits` for the token in `ids`, at each position.

    Example:
        >>> al.ops.pick(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([1, 0])).tolist()
        [2.0, 3.0]
    """
    return logits.gather(-1, sent(ids, logits.device)[..., None]).squeeze(-1)


def log_prob(
    logits: Float[Tensor, "*batch vocab"], ids: Int[Tensor, " *batch"]
) -> Float[Tensor, " *batch"]:
    """Returns the log-probability that `logits` give the token in `ids` at each position, in fp32.

    Example:
        >>> al.ops.log_prob(torch.zeros(1, 4), torch.tensor([2])).exp()
        tensor([0.2500])
    """
    at_once = max(1, _SOFTMAX_LOGITS // logits.shape[-1])
    if logits.is_cpu and not logits.requires_grad and ids.ndim == 1 and len(ids) > at_once:
        return torch.cat([*map(log_prob, logits.split(at_once), ids.split(at_once))])
    return pick(logits.float().log_softmax(-1), ids)


def kl_divergence(
    reference: Float[Tensor, "*batch vocab"], logits: Float[Tensor, "*batch vocab"]
) -> Float[Tensor, " *batch"]:
    """Returns KL(p ‖ q) in nats and in fp32. `reference` has the logits of p, and `logits` of q.

    Example:
        >>> al.ops.kl_divergence(torch.tensor([100.0, 0.0]), torch.zeros(2))  # log 2
        tensor(0.6931)
    """
    log_p, log_q = reference.float().log_softmax(-1), logits.float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def probe_logits(
    activations: Float[Tensor, "*batch layer d_model"],
    weight: Float[Tensor, "layer d_model"],
    bias: Float[Tensor, " layer"],
) -> Float[Tensor, "*batch layer"]:
    """Apply one linear probe to each layer.

    Args:
        activations: An activation for each layer.
        weight: Each layer's probe direction.
        bias: Each layer's probe bias.

    Returns:
        The probes' logits, in fp32.

    Example:
        >>> ones = torch.ones(2, 3)
        >>> al.ops.probe_logits(ones, ones, torch.tensor([0.0, 1.0])).tolist()
        [3.0, 4.0]
    """
    x = activations.float()
    return einsum(x, sent_to(weight, x), "... layer d, layer d -> ... layer") + sent_to(bias, x)
