"""Patching and ablation of attention patterns. The anchor's tokens are the queries."""

from collections.abc import Callable
from dataclasses import replace

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens.edits.donors import DonorActivations
from anchorlens.edits.heads import HeadSelection, choose_heads
from anchorlens.engine.changes import Apply, Change, Context
from anchorlens.engine.layout import Layout
from anchorlens.engine.running import run
from anchorlens.engine.workload import Workload, first_column
from anchorlens.models.adapters.checks import check_pattern
from anchorlens.readouts import Activations
from anchorlens.tokens.anchors import AnchorLike
from anchorlens.tokens.batch import Batch, require

#: Takes a layout and the queries in it that are edited, and returns their new attention weights.
NewWeights = Callable[[Layout, Bool[Tensor, "sequence query"]], Float[Tensor, "..."]]


def zero_pattern(context: Context, anchor: AnchorLike, heads: HeadSelection) -> Change:
    """The change that makes an anchor's tokens attend to nothing."""
    return _pattern_change(
        context, context.mask(anchor), heads, lambda _: lambda *_: torch.zeros(())
    )


def patch_pattern(
    donor: DonorActivations,
    anchor: AnchorLike,
    donor_index: Int[Tensor, "batch index"],
    heads: HeadSelection,
) -> Change:
    """The change that gives each of an anchor's tokens the attention of its token in the donor.

    Keys are paired by position, so the two tokens must be equally far into their rows.
    """
    context, batch = donor.context, donor.context.batch
    mask = context.mask(anchor, new_tokens=False)
    # The column of each token's query in the donor. Tokens that have none keep their own attention.
    paired = donor_index.gather(1, (mask.cumsum(-1) - 1).clamp(min=0))
    mask = mask & (paired >= 0)
    source = donor.mask.int().argsort(descending=True, stable=True).gather(1, paired.clamp(min=0))
    start = first_column(batch)
    shift = (
        source - first_column(donor.batch)[:, None] + start[:, None] - torch.arange(mask.shape[1])
    )
    require(
        ~(mask & (shift != 0)).any(-1),
        f"The tokens of {str(anchor)!r} are at other positions in the donor",
        "A pattern has a weight for each earlier token, so both rows need equally many. Use rows "
        "of equal length up to the anchor, or patch the site 'q', which needs no such pairing.",
    )

    def prepare(rows: Int[Tensor, " row"]) -> NewWeights:
        fetched = rows.unique()
        patterns = _read_patterns(context, donor.batch[fetched], donor.mask[fetched])

        def weights(at: Layout, queries: Tensor) -> Float[Tensor, "token head key"]:
            row, by_position = at.row[queries], patterns[at.layer]
            found = by_position[torch.searchsorted(fetched, row), paired[row, at.column[queries]]]
            position, visible = at.keys_of(queries, start)
            position = position.clamp(0, found.shape[-1] - 1)[:, None]
            return found.gather(2, position.expand(-1, found.shape[1], -1)) * visible[:, None]

        return weights

    return _pattern_change(context, mask, heads, prepare)


def _pattern_change(
    context: Context,
    mask: Bool[Tensor, "batch column"],
    heads: HeadSelection,
    prepare: Callable[[Int[Tensor, " row"]], NewWeights],
) -> Change:
    check_pattern(context.model, context.layers)
    chosen = choose_heads(context, "pattern", heads)
    assert chosen is not None

    def prepare_rows(rows: Int[Tensor, " row"]) -> Apply:
        weights = prepare(rows)

        def apply(pattern: Tensor, at: Layout) -> Tensor:
            if not (queries := at.tokens(mask)).any():
                return pattern
            by_query = rearrange(pattern, "seq head query key -> seq query head key")
            edited = at.heads(chosen)[queries][:, :, None].to(pattern.device)
            new = torch.where(edited, weights(at, queries).to(pattern), by_query[queries])
            return by_query.index_put((queries.to(pattern.device),), new).transpose(1, 2)

        return apply

    return Change("pattern", context.layers, mask, prepare_rows, chosen)


def _read_patterns(
    context: Context, batch: Batch, mask: Bool[Tensor, "batch pos"]
) -> dict[int, Float[Tensor, "batch index head key"]]:
    """For each layer, the attention of each masked token to each position of its row."""
    model, index, start = context.model, mask.cumsum(-1) - 1, first_column(batch)
    n_keys = int(batch.real.cumsum(-1)[mask].max())
    shape = len(batch), int(index.max()) + 1, model.cfg.n_heads, n_keys
    patterns = {layer: torch.zeros(shape) for layer in context.layers}
    columns = torch.nn.functional.pad(mask, (0, 1))

    def record(pattern: Tensor, at: Layout) -> Tensor:
        queries = at.tokens(columns)
        row, seen = at.row[queries], pattern.transpose(1, 2)[queries].float().cpu()
        # The keys that a query cannot see have no weight, so it does not matter where they go.
        position = at.keys_of(queries, start)[0].clamp(0, n_keys - 1)[:, None].expand_as(seen)
        by_position = seen.new_zeros(*seen.shape[:2], n_keys).scatter_add_(2, position, seen)
        patterns[at.layer][row, index[row, at.column[queries]]] = by_position
        return pattern

    # The readout only makes the run go far enough.
    last = Activations("resid_post", "span.last", context.layers[-1:])
    workload = Workload.of(model, batch.with_anchors(span=mask), {"": last})
    recording = Change("pattern", context.layers, columns, lambda _: record)
    run(replace(workload, background=[recording], is_donor=True))
    return patterns
