"""The nine places where a probe may read, and the two passes that collect them all."""

from collections.abc import Iterable
from typing import Any

from jaxtyping import Float
from torch import Tensor

from anchorlens import Activations, Anchor, Batch, Probes, read
from anchorlens.errors import AnchorlensError
from anchorlens.pathways.experiments import knockout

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


def read_untouched(
    model: Any, batch: Batch, positions: Iterable[str] = POSITIONS
) -> dict[str, Float[Tensor, "example layer d_model"]]:
    """Activations at each position, and as `question_only` at the prompt's end, in one pass."""
    readouts = {name: position(name) for name in names(positions, "positions")}
    # A thought lies between the prompt and the answer, and would give the answer away.
    prompt = Anchor("prompt") if "prompt" in batch.anchors else Anchor("answer").before
    return read(model, batch, {**readouts, "question_only": Activations("mlp_out", prompt.last)})


def read_knockout(
    model: Any, batch: Batch, positions: Iterable[str] = POSITIONS
) -> dict[str, Float[Tensor, "example layer d_model"]]:
    """Activations under `knockout`, named `knockout/<position>`, in one pass."""
    readouts = {f"knockout/{name}": position(name) for name in names(positions, "positions")}
    return knockout(model, batch, readouts)


def probes_at(
    name: str, weight: Float[Tensor, "layer d_model"], bias: Float[Tensor, " layer"]
) -> Probes:
    """Probes with stored weights that read at the named position."""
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
