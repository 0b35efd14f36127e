"""Compares the engine with the model's ordinary forward pass, at the dtype and length in use.

Both run the same rows under a knockout and an edit to one token. Three things must agree:

1. Which keys each token attends to. That is exact in every dtype, so a wrong mask, window or
   knockout shows even where rounding would hide its effect.
2. What each block computes. The engine's blocks are each given the ordinary pass's input, so
   rounding does not build up through the layers, and the tolerance can be tight.
3. The logits, centred, since a large offset would hide any difference.

Last, a block must give the same result when its keys come in another order among many hidden ones,
as they do in a tile.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from anchorlens import ops
from anchorlens.edits import Change, Layout
from anchorlens.engine.fast import FastRun
from anchorlens.engine.job import Job, Step, Tap
from anchorlens.engine.plain import PlainRun
from anchorlens.models import Adapter, Attention
from anchorlens.readouts import LOGITS, Activations
from anchorlens.tokens.batch import Batch

#: Rows this long are compared at every layer. Longer ones run a few layers of each kind.
SHORT = 24
# How many tokens at the end of a row are compared. They see all that comes before.
_COMPARED = 20
# Attention below this may underflow to zero on one route alone.
_SURELY_ATTENDED = 1e-6
_HIDDEN_KEYS = 4096


class Mismatch(Exception):
    """The engine does not reproduce the model. The message says in what."""


def compare(model: Adapter, length: int) -> Float[Tensor, "row vocab"] | None:
    """Raise `Mismatch` unless the routes agree at a length. Short rows give their logits."""
    whole = length <= SHORT
    depth = model.n_layers if whole else model.sample_depth
    rows = [[(11 + 37 * at) % model.cfg.d_vocab for at in range(length)]]
    if whole:
        rows.append([*rows[0][:3], *reversed(rows[0][4:])])
    batch, expected = Batch.from_rows(rows, {}), _Record(depth, len(rows), length)
    found = _Record(depth, len(rows), length, inputs=expected)

    alone = [Batch.from_rows([row], {}).numbered(torch.tensor([n])) for n, row in enumerate(rows)]
    logits = [_run(PlainRun, model, row, expected, whole) for row in alone]
    fast = partial(FastRun, batch_tokens=64 if whole else 1024, memory=None)
    engine_logits = _run(fast, model, batch, found, whole)

    for layer in range(depth):
        if model.reads_patterns and not _same_keys(expected, found, layer):
            raise Mismatch(f"its tokens attend to other keys in the engine, at layer {layer}")
        for site in ("attn_out", "resid_post"):
            what = f"{site} at layer {layer}"
            _require_close(model, expected.values[site, layer], found.values[site, layer], what)
    if whole:
        _require_close(model, _centred(torch.cat(logits)), _centred(engine_logits), "the logits")
    _check_key_order(model, max(_HIDDEN_KEYS, 4 * length))
    return torch.cat(logits) if whole else None


@dataclass
class _Record:
    """What a run's last tokens hold, by site and layer, as `[row, token, ...]`.

    With `inputs`, each block's output is replaced by that record's once it has been noted.
    """

    depth: int
    n_rows: int
    length: int
    inputs: "_Record | None" = None
    values: dict[tuple[str, int], Tensor] = field(default_factory=dict)

    def note(self, site: str, batch: Batch, mask: Tensor, x: Tensor, at: Layout) -> Tensor | None:
        slots = at.tokens(mask)
        row = at.row[slots]
        place = batch.rows[row], batch.lengths[row] - 1 - at.position[slots]
        seen = self._keys(x, at, slots) if site == "pattern" else x[slots].float().cpu()
        if (site, at.layer) not in self.values:
            self.values[site, at.layer] = torch.zeros(self.n_rows, _COMPARED, *seen.shape[1:])
        self.values[site, at.layer][place] = seen
        if site == "resid_post" and self.inputs:
            return ops.replace(x, slots, self.inputs.values[site, at.layer][place])
        return None

    def _keys(
        self, pattern: Tensor, at: Layout, slots: Bool[Tensor, "group query"]
    ) -> Float[Tensor, "token 2 pos"]:
        """How many keys at each position get any attention, and how many surely get some."""
        weight = pattern.transpose(1, 2)[slots].amax(1).float().cpu()
        attended = torch.stack([weight > 0, weight > _SURELY_ATTENDED], dim=1).float()
        position = at.key_position[slots.nonzero()[:, 0], None].expand_as(attended)
        return torch.zeros(len(weight), 2, self.length).scatter_add(2, position, attended)


def _run(
    route: Callable[..., Callable[..., object]],
    model: Adapter,
    batch: Batch,
    record: _Record,
    logits: bool,
) -> Tensor:
    from_end = pad(
        batch.lengths[:, None] - 1 - torch.arange(batch.tokens.shape[1]), (0, 1), value=-1
    )
    compared = (from_end >= 0) & (from_end < _COMPARED)
    # Near the end, so that even a narrow window still holds them.
    hidden, later, negated = from_end == 2, compared & (from_end < 2), from_end == 1

    def change(site: str, apply: Callable[..., Tensor | None]) -> Change:
        return Change(site, compared, lambda _: apply)  # type: ignore[arg-type,return-value]

    def negate(x: Tensor, at: Layout) -> Tensor:
        return ops.replace(x, at.tokens(negated), -x[at.tokens(negated)])

    changes = [change("attn_out", negate)]
    if model.edits_edges:
        changes.append(change("scores", lambda x, at: ops.knock_out(x, at.edges(later, hidden))))
    sites = ["attn_out", "resid_post", *["pattern"] * model.reads_patterns]
    changes += [change(site, partial(record.note, site, batch, compared)) for site in sites]

    site, layers = LOGITS if logits else "resid_post", tuple(range(record.depth))
    tap = Tap(Activations(site, "all.last"), site, layers[-1:], batch.mask("all.last"))
    job = Job(model, batch, {"": tap}, [changes], [Step(layers)], untouched=False)
    results = route(job, torch.arange(len(batch)), [0])(lambda _: None)
    return results.collect(job)["", 0][:, 0]  # type: ignore[attr-defined]


def _same_keys(one: _Record, other: _Record, layer: int) -> bool:
    (any_one, sure_one), (any_other, sure_other) = (
        record.values["pattern", layer].unbind(2) for record in (one, other)
    )
    return bool((sure_one <= any_other).all() and (sure_other <= any_one).all())


def _centred(logits: Float[Tensor, "row vocab"]) -> Float[Tensor, "row vocab"]:
    return logits - logits.mean(-1, keepdim=True)


def _require_close(model: Adapter, expected: Tensor, found: Tensor, what: str) -> None:
    """Token by token. In half precision an expert may be swapped for a few, by rounding alone."""
    errors = ((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).flatten()
    typical, worst = float(errors.quantile(0.75)), float(errors.max())
    # A token that misses its edit is off by 2.
    if not (typical <= model.rounding and worst <= min(30 * model.rounding, 1)):
        raise Mismatch(f"the engine differs from the model by {worst:.0e} in {what}")


def _check_key_order(model: Adapter, n_hidden: int) -> None:
    """A block that applies a window or a causal mask by a key's index fails this."""
    n = min(8, model.cfg.n_ctx)
    position, run_block = torch.arange(n), model.block_runner(n)
    hidden = model.embed((300 + position) % model.cfg.d_vocab, position)[None]
    causal = position[:, None] >= position

    def scattered(*tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(pad(x.flip(1), (0, 0, 0, 0, 0, n_hidden), value=30) for x in tensors)

    usual = Attention(position[None], position[None], causal[None])
    keys, visible = (pad(x.flip(-1), (0, n_hidden))[None] for x in (position, causal))
    for layer in range(model.sample_depth):
        expected = run_block(layer, hidden, usual, lambda *tensors: tensors)  # type: ignore[arg-type]
        found = run_block(layer, hidden, Attention(position[None], keys, visible), scattered)  # type: ignore[arg-type]
        what = f"layer {layer}, given its keys in another order"
        _require_close(model, expected.float().cpu(), found.float().cpu(), what)
        hidden = expected
