"""Direct logit attribution: what each component adds to a logit difference by its direct path.

The last layer's output is the sum of the embedding and of what every head and MLP wrote. With the
final norm's scale held at its value in that run, a logit difference is linear in that sum. So it
splits into one share for each term. What a component does through later ones is in their shares.
"""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from anchorlens.arguments import check_layers, instance, one_of
from anchorlens.edits.heads import HeadSelection, choose_heads
from anchorlens.engine.changes import Context, EditLike, Layers
from anchorlens.engine.reading import one_run
from anchorlens.engine.running import run
from anchorlens.errors import AnchorlensError
from anchorlens.models import Adapter, Model
from anchorlens.models.direct_paths import DirectPaths, check_direct_paths, has_mlps, soft_capped
from anchorlens.readouts import LogitDiff, Reading, Readout
from anchorlens.readouts.logits import difference_site
from anchorlens.sweeps.curves import as_curve
from anchorlens.tokens.batch import Batch

# pandas and Plotly are imported on first use.
if TYPE_CHECKING:
    from pandas import DataFrame
    from plotly.graph_objects import Figure

# An edit at one of these sites changes the residual stream by something that no head or MLP wrote.
_STREAM_SITES = ("resid_pre", "attn_out", "resid_mid", "resid_post")
# The shares that have no layer axis, in the order in which `_AllShares` gives them.
_OTHER_SHARES = ("embedding", "biases", "soft_cap", "remainder")
_NEEDS_A_DIFFERENCE = (
    "Only a logit difference is a sum over components. Give LogitDiff(correct, wrong)."
)


@dataclass(frozen=True, repr=False, eq=False)
class DirectAttribution:
    """The shares of a logit difference, which add up to `total`. `direct_attribution` returns one.

    Attributes:
        total: The logit difference, as `read` gives it.
        heads: Each head's share. Under grouped attention these are the query heads.
        mlps: Each MLP's share, with its output bias.
        embedding: The share of the first layer's input: the token's and the position's embeddings.
        biases: The share of the biases of attention's outputs, the norms and the unembedding.
        soft_cap: What a soft cap on the logits changes, as in Gemma 2. Otherwise it is zero.
        remainder: The share of what an edit or a hook wrote straight into the residual stream or
            into `attn_out`. Otherwise it is only rounding.

    Example:
        >>> shares = al.direct_attribution(model, batch, al.LogitDiff(" Lima", " Paris"))
        >>> shares
        DirectAttribution(3 examples × 12 layers × 12 heads)
        >>> list(shares.to_frame().columns)
        ['example', 'component', 'layer', 'head', 'share']
    """

    total: Float[Tensor, " example"]
    heads: Float[Tensor, "example layer head"]
    mlps: Float[Tensor, "example layer"]
    embedding: Float[Tensor, " example"]
    biases: Float[Tensor, " example"]
    soft_cap: Float[Tensor, " example"]
    remainder: Float[Tensor, " example"]

    def to_frame(self) -> "DataFrame":
        """Returns a line for each example and share. Each example's lines add up to its `total`."""
        import pandas as pd

        n_examples, n_layers, n_heads = self.heads.shape
        names: list[tuple[str, int | None, int | None]] = [
            *(("head", layer, head) for layer in range(n_layers) for head in range(n_heads)),
            *(("mlp", layer, None) for layer in range(n_layers)),
            *((name, None, None) for name in _OTHER_SHARES),
        ]
        others = (getattr(self, name)[:, None] for name in _OTHER_SHARES)
        shares = torch.cat([self.heads.flatten(1), self.mlps, *others], dim=1)
        components = pd.DataFrame(names, columns=["component", "layer", "head"])
        table = pd.DataFrame({"example": range(n_examples)}).merge(
            components.astype({"layer": "Int64", "head": "Int64"}), how="cross"
        )
        return table.assign(share=shares.flatten().numpy())

    def plot(self, of: Literal["heads", "layers"] = "heads") -> "Figure":
        """Draw the mean shares.

        Args:
            of: `heads` gives a map by layer and head. `layers` gives one line for the sum of each
                layer's heads and one for its MLP, with 95% bands.

        Returns:
            A Plotly figure.
        """
        by_head = one_of(of, "of", ["heads", "layers"]) == "heads"
        shares = self.heads if by_head else {"attention": self.heads.sum(-1), "MLP": self.mlps}
        title, label = f"Direct attribution to {of}", "share of the logit difference"
        return as_curve(shares, title=title, label=label).plot(lines=not by_head)

    def __repr__(self) -> str:
        return "DirectAttribution({} examples × {} layers × {} heads)".format(*self.heads.shape)


def direct_attribution(
    model: Model,
    batch: Batch,
    readout: LogitDiff,
    *,
    edit: EditLike | None = None,
    layers: Layers = None,
) -> DirectAttribution:
    """Split a logit difference into the direct shares of each head and MLP, in one pass.

    A share is what a component wrote to the residual stream, put through the final norm at this
    run's scale, and then unembedded. It is what TransformerLens's `logit_attrs` gives for a model
    with folded norms. A norm after attention, as in Gemma 2 and OLMo 2, is also taken at this
    run's scale. To follow some components' share through a sweep, use the readout `DirectShare`.

    Args:
        model: The model.
        batch: Any number of rows.
        readout: The `LogitDiff` to split. Shares are averaged over the tokens of its `at`.
        edit: An `Edit` to apply. Heads are read at `z`, so an edit to `attn_out` or to the residual
            stream leaves the heads before it their shares, and has its own in `remainder`.
        layers: Where the edit applies; by default at every layer.

    Returns:
        The shares of the heads, the MLPs, the embedding and the biases, for each example.

    Raises:
        AnchorlensError: As `read` does, if the readout is not a `LogitDiff`, and if the shares
            would not add up in this model.

    Example:
        >>> shares = al.direct_attribution(model, batch[:1], al.LogitDiff(" Lima", " Paris"))
        >>> parts = shares.heads.sum() + shares.mlps.sum() + shares.embedding + shares.biases
        >>> torch.allclose(parts, shares.total, atol=1e-3)
        True
        >>> divmod(int(shares.heads.argmax()), 12)  # The head that writes most of the answer.
        (9, 8)
    """
    instance(readout, "The readout", LogitDiff, _NEEDS_A_DIFFERENCE)
    workload = one_run(model, batch, {"": _AllShares(readout)}, edit, layers)
    found, adapter = run(workload)[0]["", None if edit is None else 0], workload.model
    total, *others = found[:, : 1 + len(_OTHER_SHARES)].unbind(1)
    by_layer = found[:, 1 + len(_OTHER_SHARES) :].unflatten(1, (adapter.n_layers, -1))
    shares = DirectAttribution(
        total.clone(),
        by_layer[..., :-1].clone(),
        by_layer[..., -1].clone(),
        *(share.clone() for share in others),
    )
    # A path patch is taken at its sender's site, but it is written into the stream later.
    writes = any(
        change.site in _STREAM_SITES or change.path
        for changes in workload.edits
        for change in changes
    )
    if not writes and not adapter.has_foreign_hooks():
        _check_sum(adapter, shares.remainder, found.abs().sum(1))
    return shares


def _check_sum(
    model: Adapter, remainder: Float[Tensor, " example"], size: Float[Tensor, " example"]
) -> None:
    """Rounding errs in proportion to the `size` of the terms, however much of them cancels."""
    if (remainder.abs() > model.rounding * size).any():
        raise AnchorlensError(
            f"The direct shares miss the logit difference by up to {remainder.abs().max():.2g}, so "
            "they cannot be trusted. This model does more than add up its heads and MLPs, "
            "normalise the sum and unembed it."
        )


@dataclass(frozen=True, eq=False)
class DirectShare(Readout):
    """The direct share of some heads and MLPs in a logit difference: one number for each example.

    It is the sum of their shares in `direct_attribution`, as a readout. A sweep with it shows what
    those components depend on, and whether they make up for an edit to others.

    Args:
        readout: The `LogitDiff` that they have a share in.
        heads: The heads, as for an edit: `[(9, 9), (10, 0)]` or `{9: [9, 6]}`.
        mlps: The layers of the MLPs.

    Raises:
        AnchorlensError: If `readout` is not a `LogitDiff`, or no component is named. When it is
            read, if the shares would not add up in this model.

    Example:
        >>> share = al.DirectShare(al.LogitDiff(" Lima", " Paris"), heads=[(9, 8)])
        >>> curve = al.sweep(model, batch[:1], al.Knockout("subject"), share)
        >>> int(curve.effect.argmin())  # The head reads the subject itself.
        9
    """

    readout: LogitDiff
    _: KW_ONLY
    heads: HeadSelection = None
    mlps: Layers = None
    probabilistic = False

    def __post_init__(self) -> None:
        instance(self.readout, "The readout", LogitDiff, _NEEDS_A_DIFFERENCE)
        if self.heads is None and self.mlps is None:
            raise AnchorlensError("Name some components, as in heads=[(9, 9)] or mlps=[10].")
        for name in ("heads", "mlps"):  # They are read more than once.
            if isinstance(given := getattr(self, name), Iterator):
                object.__setattr__(self, name, list(given))

    @property
    def label(self) -> str:
        return "direct share of the logit difference"

    def source(self, model: Adapter) -> tuple[str, tuple[int, ...]]:
        check_direct_paths(model)
        return "resid_post", (model.n_layers - 1,)

    def earlier(self, model: Adapter) -> Sequence[tuple[str, int]]:
        places = [("z", layer) for layer in self._heads(model).any(1).nonzero()[:, 0].tolist()]
        if self.mlps is not None:
            layers = check_layers(self.mlps, model.n_layers)
            model.check_site("mlp_out", layers)
            places += [("mlp_out", layer) for layer in layers]
        return places

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        return self.readout.tokens(batch)

    def measure(self, reading: Reading) -> Float[Tensor, " row"]:
        paths = _paths(reading)
        directions, _ = paths.logits(reading.values, self.readout.compared(reading))
        direction, chosen, shares = directions[0] - directions[1], self._heads(paths.model), []
        for (site, layer), x in reading.earlier.items():
            if site == "z":
                shares.append(paths.heads(layer, x, direction)[0][:, chosen[layer]].sum(-1))
            else:
                shares.append(_along(direction, x))
        return reading.mean(torch.stack(shares).sum(0))

    def _heads(self, model: Adapter) -> Bool[Tensor, "layer head"]:
        if self.heads is None:
            return torch.zeros(model.n_layers, model.cfg.n_heads, dtype=torch.bool)
        chosen = choose_heads(Context(model, None, tuple(range(model.n_layers))), "z", self.heads)  # type: ignore[arg-type]
        assert chosen is not None
        return chosen


@dataclass(frozen=True)
class _AllShares(Readout):
    """Gives the logit difference, the `_OTHER_SHARES`, and then each layer's heads and MLP."""

    readout: LogitDiff

    def source(self, model: Adapter) -> tuple[str, tuple[int, ...]]:
        check_direct_paths(model)
        return difference_site(model), (model.n_layers - 1,)

    def earlier(self, model: Adapter) -> Sequence[tuple[str, int]]:
        sites = ["z", "mlp_out"] if has_mlps(model) else ["z"]
        by_layer = [(site, layer) for site in sites for layer in range(model.n_layers)]
        return [("resid_pre", 0), *by_layer, ("resid_post", model.n_layers - 1)]

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        return self.readout.tokens(batch)

    def measure(self, reading: Reading) -> Float[Tensor, "row share"]:
        paths, kept = _paths(reading), reading.earlier
        final = kept["resid_post", paths.model.n_layers - 1].to(reading.values)
        directions, biases = paths.logits(final, self.readout.compared(reading))
        direction, bias, by_layer = directions[0] - directions[1], biases[0] - biases[1], []
        for layer in range(paths.model.n_layers):
            heads, attention_bias = paths.heads(layer, kept["z", layer], direction)
            mlp = _along(direction, kept.get(("mlp_out", layer), torch.zeros_like(final)))
            by_layer += [heads, mlp[:, None]]
            bias = bias + attention_bias
        uncapped = _along(directions, final) + biases
        capping = soft_capped(paths.model, uncapped) - uncapped
        others = [_along(direction, kept["resid_pre", 0]), bias, capping[0] - capping[1]]
        total = self.readout.differences(reading).to(final)
        components = torch.cat(by_layer, dim=1)
        remainder = total - components.sum(1) - torch.stack(others).sum(0)
        return reading.mean(torch.cat([torch.stack([total, *others, remainder], 1), components], 1))


def _paths(reading: Reading) -> DirectPaths:
    assert reading.model is not None
    if DirectPaths not in reading.memo:
        reading.memo[DirectPaths] = DirectPaths(reading.model)
    return reading.memo[DirectPaths]


def _along(
    direction: Float[Tensor, "*side token d_model"], x: Float[Tensor, "token d_model"]
) -> Float[Tensor, "*side token"]:
    return (direction * x.to(direction)).sum(-1)
