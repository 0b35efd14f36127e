"""The logit lens: what the model would predict if it stopped after each layer."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from anchorlens import ops
from anchorlens.arguments import check_layers, flag
from anchorlens.errors import AnchorlensError
from anchorlens.models import Adapter
from anchorlens.models.direct_paths import check_unembedding
from anchorlens.readouts.base import LOGITS, Reading, Readout
from anchorlens.readouts.logits import LogitDiff, LogProb, checked_ids, difference_site
from anchorlens.readouts.metric import ReadoutLike, as_readout
from anchorlens.tokens.anchors import Anchor, AnchorLike, as_anchor
from anchorlens.tokens.batch import Batch


@dataclass(frozen=True, eq=False)
class LogitLens(Readout):
    """`LogProb(anchor)` at each layer: `[example, layer]`.

    Each layer's `resid_post` goes through the model's final norm and unembedding, with its logit
    scaling and soft cap. The last layer therefore gives `LogProb(anchor)` itself. At step k, a
    sweep reads layer k.

    Args:
        anchor: The tokens to score. It may instead be any readout of the logits, such as a
            `LogitDiff`, which is then measured at each layer.
        at: Score the anchor's first token at these tokens, and average over them. By default each
            token of the anchor is scored at the token before it.
        rank: Give the rank of the anchor's first token in the vocabulary. The likeliest has rank 1.
        layers: The layers to read; by default all. They come in the model's order.

    Raises:
        AnchorlensError: If `at` or `rank` is given with a readout. When it is read, as `LogProb`
            does, and if the model does more than a norm and an unembedding after its last layer.

    Example:
        >>> lens = al.read(model, batch, al.LogitLens("answer"))
        >>> torch.allclose(lens[:, -1], al.read(model, batch, al.LogProb("answer")), atol=1e-3)
        True
        >>> al.read(model, batch, al.LogitLens("answer", at="subject.last", rank=True)).shape
        torch.Size([3, 12])
        >>> al.read(model, batch[:2], al.LogitLens(al.LogitDiff(" Lima", " Tokyo")))[:, 10] > 0
        tensor([ True, False])
    """

    anchor: AnchorLike | ReadoutLike
    _: KW_ONLY
    at: AnchorLike | None = None
    rank: bool = False
    layers: Sequence[int] | None = None
    _readout: Readout = field(init=False, repr=False)

    def __post_init__(self) -> None:
        elsewhere, rank = self.at is not None, flag(self.rank, "rank")
        readout: Readout
        if isinstance(self.anchor, Readout) or callable(self.anchor):
            readout = as_readout(self.anchor)
            if elsewhere or rank:
                raise AnchorlensError(
                    "at= and rank= go with an anchor. A readout says itself what it reads and "
                    "where, as in LogitLens(LogitDiff(correct, wrong, at='subject.last'))."
                )
        elif elsewhere or rank:
            readout = _FirstToken(as_anchor(self.anchor), self.at, rank)
        else:
            readout = LogProb(as_anchor(self.anchor))
        object.__setattr__(self, "_readout", readout)
        object.__setattr__(self, "compares", readout.compares)
        object.__setattr__(self, "unpacks", readout.unpacks)

    @property
    def label(self) -> str:
        return f"{self._readout.label} in the logit lens"

    @property
    def per_layer(self) -> bool:
        return True

    @property
    def axes(self) -> tuple[str, ...]:
        return self._readout.axes

    def source(self, model: Adapter) -> tuple[str, tuple[int, ...]]:
        readout = self._readout
        if readout.source(model)[0] != LOGITS or readout.per_layer or readout.earlier(model):
            raise AnchorlensError(
                "LogitLens takes an anchor, or a readout of just the model's logits such as "
                f"LogitDiff. {type(readout).__name__} reads the model's layers."
            )
        check_unembedding(model)
        site = difference_site(model) if type(readout) is LogitDiff else LOGITS
        return site, check_layers(self.layers, model.n_layers)

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        return self._readout.tokens(batch)

    def measure(self, reading: Reading) -> Float[Tensor, "row ..."]:
        return self._readout.measure(reading)


@dataclass(frozen=True)
class _FirstToken(Readout):
    """The log-probability or the rank of an anchor's first token, averaged over tokens `at`."""

    anchor: Anchor
    at: AnchorLike | None
    rank: bool

    @property
    def label(self) -> str:
        quantity = f"rank of {self.anchor}" if self.rank else f"log P({self.anchor})"
        return quantity if self.at is None else f"{quantity} at {self.at}"

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        if self.at is None:
            return ops.first(LogProb(self.anchor).tokens(batch))
        batch.mask(self.anchor)  # An empty anchor is an error before the model runs.
        return batch.mask(self.at)

    def measure(self, reading: Reading) -> Float[Tensor, " row"]:
        if self not in reading.memo:
            reading.memo[self] = reading.batch.tokens[reading.batch.mask(self.anchor.first)]
        of_rows = reading.memo[self][reading.rows]
        logits = reading.values
        ids = checked_ids(of_rows[reading.mask.nonzero()[:, 0]], reading)
        if not self.rank:
            return reading.mean(ops.log_prob(logits, ids))
        own = ops.pick(logits, ids)
        ranks = 1.0 + (logits > own[:, None]).sum(-1)
        # Nothing is greater than NaN, which would otherwise come first.
        return reading.mean(ranks.masked_fill(own.isnan(), torch.nan))
