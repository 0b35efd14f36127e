"""The readout of where attention goes."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from jaxtyping import Bool, Float
from torch import Tensor

from anchorlens import ops
from anchorlens.arguments import check_layers, integers
from anchorlens.errors import AnchorlensError
from anchorlens.models import Adapter
from anchorlens.readouts.base import Reading, Readout
from anchorlens.tokens.anchors import AnchorLike
from anchorlens.tokens.batch import Batch, require


@dataclass(frozen=True)
class Attention(Readout):
    """The attention that `queries` pay to `keys`: `[example, layer, head]`.

    It is summed over the keys and averaged over the queries, and it shows any edit to the scores
    or the pattern. A query that is one of the keys counts its attention to itself. At step k, a
    sweep reads the heads of layer k, so its result has a head axis too.

    Args:
        queries: The tokens that attend. `Knockout` takes its two anchors in the other order.
        keys: The tokens attended to.
        layers: The layers to read; by default all. They come in the model's order.
        head: One `(layer, head)` to read. The result is then one number for each example, and
            every step of a sweep reads that head.

    Raises:
        AnchorlensError: If both `layers` and `head` are given. When it is read, if all the keys of
            some row come after its queries, or the model does not show its attention patterns.

    Example:
        >>> al.read(model, batch, al.Attention("answer.before.last", "subject")).shape
        torch.Size([3, 12, 12])
        >>> one_head = al.Attention("answer.before.last", "subject", head=(9, 8))
        >>> al.read(model, batch, one_head, edit=al.Knockout("subject"))
        tensor([0., 0., 0.])
    """

    queries: AnchorLike
    keys: AnchorLike
    _: KW_ONLY
    layers: Sequence[int] | None = None
    head: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.head is None:
            return
        if len(pair := integers(self.head, "head")) != 2:
            raise AnchorlensError(f"head is a (layer, head) pair, not {self.head!r}.")
        if self.layers is not None:
            raise AnchorlensError("head names its own layer, so leave layers= out.")
        object.__setattr__(self, "head", tuple(pair))

    @property
    def label(self) -> str:
        of_head = "" if self.head is None else f" of head {self.head[0]}.{self.head[1]}"
        return f"attention{of_head} from {self.queries} to {self.keys}"

    @property
    def per_layer(self) -> bool:
        return self.head is None

    @property
    def axes(self) -> tuple[str, ...]:
        return ("head",) if self.head is None else ()

    def source(self, model: Adapter) -> tuple[str, tuple[int, ...]]:
        layers = check_layers(self.layers if self.head is None else self.head[0], model.n_layers)
        if not all(model.has_site("pattern", layer) for layer in layers):
            model.check_site("pattern", layers)
        if not model.reads_patterns:
            raise AnchorlensError(
                "This model's attention runs in a fused kernel, which shows no patterns. "
                "Load it with attn_implementation='eager'."
            )
        if self.head is not None and not 0 <= self.head[1] < model.cfg.n_heads:
            raise AnchorlensError(f"No head {self.head[1]}: a layer has {model.cfg.n_heads} heads.")
        return "pattern", layers

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        queries = batch.mask(self.queries)
        require(
            (queries & ~ops.before(batch.mask(self.keys))).any(-1),
            f"Every token of {str(self.queries)!r} comes before {str(self.keys)!r}",
            "Tokens attend only backwards. The order is Attention(queries, keys).",
        )
        return queries

    def attended(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        return batch.mask(self.keys)

    def measure(self, reading: Reading) -> Float[Tensor, "row *head"]:
        by_head = reading.mean(reading.values)
        return by_head if self.head is None else by_head[:, self.head[1]]


def attention_paid(
    weights: Float[Tensor, "token head key"], keys: Bool[Tensor, "token key"]
) -> Float[Tensor, "token head"]:
    """The sum of each token's attention weights over its own keys, in fp32."""
    if weights.shape[-1] != keys.shape[-1]:
        raise AnchorlensError(
            "This model's attention patterns do not have one column for each token, so the "
            "attention to an anchor cannot be read from them."
        )
    return (weights.float() * keys.to(weights.device)[:, None]).sum(-1)
