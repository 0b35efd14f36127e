"""The nine places where a probe may read: three sites at each of three tokens."""

from collections.abc import Iterable

from jaxtyping import Float
from torch import Tensor

from anchorlens import Activations, Anchor, Probes
from anchorlens.errors import AnchorlensError

EXACT_QUESTION = Anchor("exact_question")
TOKENS = {
    "answer": Anchor("exact_answer").last,
    "before": Anchor("exact_answer").before.last,
    "final": Anchor("all").last,
}
POSITIONS = {
    f"{site}/{token}": Activations(site, anchor)
    for site in ("mlp_out", "attn_out", "resid_post")
    for token, anchor in TOKENS.items()
}
DEFAULT_POSITION = "mlp_out/answer"


def probes_at(
    name: str, weight: Float[Tensor, "layer d_model"], bias: Float[Tensor, " layer"]
) -> Probes:
    """Make probes that read at a named position from stored weights.

    Args:
        name: One of `POSITIONS`.
        weight: Each layer's direction.
        bias: Each layer's intercept.

    Returns:
        The probes, which are a readout.

    Raises:
        AnchorlensError: If there is no such position.

    Example:
        >>> probes = al.pathways.probes_at("attn_out/final", torch.zeros(12, 768), torch.zeros(12))
        >>> al.read(model, batch, probes).unique()
        tensor([0.5000])
    """
    return Probes(weight, bias, position(name).site, position(name).anchor)


def position(name: str) -> Activations:
    """The readout of a named position."""
    if name not in POSITIONS:
        raise AnchorlensError(f"Unknown position {name!r}. Choose from {', '.join(POSITIONS)}.")
    return POSITIONS[name]


def names(given: str | Iterable[str], argument: str) -> list[str]:
    """One name or several, as a list."""
    if not isinstance(given, Iterable):
        raise AnchorlensError(f"{argument} is a name or a list of names, not {given!r:.80}.")
    return [given] if isinstance(given, str) else list(given)
