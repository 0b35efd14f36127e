"""Compares the packed route with the model's ordinary forward pass, at the dtype and length in use.

Both run the same rows under a knockout and an edit to one token. Three things must agree:

1. Which keys each token attends to. That is exact in every dtype, so a wrong mask, window or
   knockout shows even where rounding would hide its effect.
2. What each block computes. On the packed route each block is given the ordinary pass's input, so
   rounding does not build up through the layers, and the tolerance can be tight.
3. The logits. They are centred, since a large offset would hide any difference.

Last, a block must give the same result when its keys come in another order among many masked ones,
as they do in a packed sequence.

Attention is fused only if the packed route gives the same results that way too.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from anchorlens import ops
from anchorlens.engine import cpu
from anchorlens.engine.changes import Change, EdgeMask
from anchorlens.engine.hooks import layer_hooks, prepare, site_hooks
from anchorlens.engine.layout import Layout
from anchorlens.engine.packed.run import PackedRun
from anchorlens.engine.plain import PlainPass, run_plain
from anchorlens.engine.workload import BoundReadout, Workload
from anchorlens.errors import out_of_memory
from anchorlens.models import Adapter, Attention, Hook
from anchorlens.models.adapters.checks import own_cache_works
from anchorlens.readouts import LOGITS, Activations
from anchorlens.tokens.batch import Batch

#: Rows this long are compared at every layer. Longer ones run a few layers of each kind.
SHORT = 24
# How many tokens at the end of a row are compared. They attend to all that comes before.
_COMPARED = 20
# Attention below this may underflow to zero on one route alone.
_SURELY_ATTENDED = 1e-6
# Among this many masked keys, a window that goes by a key's index loses the real ones.
_MASKED_KEYS = 4096
# How many times the usual rounding error the worst token may have.
_OUTLIER = 30
# The ordinary pass holds a score for each pair of tokens, so it takes a longer row in parts.
_LONGEST_WHOLE, _PART, _FUSED_PART = 512, 32, 64

#: By site and layer, what the compared tokens hold, as `[row, token, ...]`.
_Trace: TypeAlias = dict[tuple[str, int], Tensor]


class RouteMismatch(Exception):
    """The packed route does not reproduce the model. The message says in what."""


def compare_routes(
    model: Adapter, length: int, fuse: bool
) -> tuple[Float[Tensor, "row vocab"] | None, bool]:
    """Raise `RouteMismatch` unless the routes agree at a length.

    Returns the logits if the rows are short and, with `fuse`, whether fused attention agrees too.
    """
    short = length <= SHORT
    depth = model.n_layers if short else model.sample_depth
    # Any varied tokens will do. A second row shares a prefix with the first, and then differs.
    rows = [[(11 + 37 * at) % model.cfg.d_vocab for at in range(length)]]
    if short:
        rows.append([*rows[0][:3], *reversed(rows[0][4:])])
    alone = [_trace(model, [row], length, depth, fuse=fuse) for row in rows]
    expected = {key: torch.cat([trace[key] for trace in alone]) for key in alone[0]}

    def compare(fused: bool, patterns: bool) -> None:
        with _fusing(model, fused):
            _compare(model, expected, _trace(model, rows, length, depth, expected, patterns))

    try:
        if fuse:
            compare(fused=True, patterns=False)
    except Exception as error:  # A step of attention that cannot be fused may fail in any way.
        if out_of_memory(error):
            raise
        fuse = False
    # Where patterns are read, the blocks compute them. The tokens before those may be fused.
    compare(fused=fuse and not short and model.reads_patterns, patterns=True)
    _check_key_order(model, max(_MASKED_KEYS, 4 * length))
    return expected.get((LOGITS, depth - 1)), fuse


def _compare(model: Adapter, expected: _Trace, found: _Trace) -> None:
    for (site, layer), values in found.items():
        wanted = expected[site, layer]
        if site == LOGITS:
            _require_close(model, _centred(wanted), _centred(values), "the logits")
        elif site != "pattern":
            _require_close(model, wanted, values, f"{site} at layer {layer}")
        elif not _same_keys(wanted, values):
            raise RouteMismatch(f"its tokens attend to other keys in the engine, at layer {layer}")


def _trace(
    model: Adapter,
    rows: list[list[int]],
    length: int,
    depth: int,
    plain: _Trace | None = None,
    patterns: bool = True,
    fuse: bool = False,
) -> _Trace:
    """Run rows on the plain route or, given that route's trace, on the packed one.

    With `fuse`, the plain route may fuse the attention of a long row's earlier parts.
    """
    if length > _LONGEST_WHOLE:
        cpu.release_memory()  # Each run frees blocks of other sizes, which would add up.
    batch, layers, trace = Batch.from_rows(rows, {}), tuple(range(depth)), {}
    from_end = batch.lengths[:, None] - 1 - torch.arange(batch.tokens.shape[1])
    from_end = pad(from_end, (0, 1), value=-1)
    compared = (from_end >= 0) & (from_end < _COMPARED)
    # Near the end, so that even a narrow window still holds them.
    hidden, later, negated = from_end == 2, compared & (from_end < 2), from_end == 1

    def change(site: str, apply: Any) -> Change:
        return Change(site, layers, compared, lambda _: apply)

    def negate(x: Tensor, at: Layout) -> Tensor:
        return ops.replace(x, at.tokens(negated), -x[at.tokens(negated)])

    def record(site: str, x: Tensor, at: Layout) -> Tensor | None:
        tokens = at.tokens(compared)
        place = at.row[tokens], from_end[at.row[tokens], at.position[tokens]]
        seen = _attended(x, at, tokens, length) if site == "pattern" else x[tokens].float().cpu()
        if (site, at.layer) not in trace:
            trace[site, at.layer] = torch.zeros(len(rows), _COMPARED, *seen.shape[1:])
        trace[site, at.layer][place] = seen
        if site == "resid_post" and plain:
            return ops.replace(x, tokens, plain[site, at.layer][place])
        return None

    changes = [change("attn_out", negate)]
    if model.edits_edges:
        knockout = EdgeMask(lambda x, at: ops.knock_out(x, at.edges(later, hidden)))
        changes.append(change("scores", knockout))
    sites = ["attn_out", "resid_post", *(["pattern"] if patterns and model.reads_patterns else [])]
    changes += [change(site, partial(record, site)) for site in sites]

    # Short rows are given to a block in several calls, to check that too.
    site, batch_tokens = (LOGITS, 64) if length <= SHORT else ("resid_post", 1024)
    last = BoundReadout(Activations(site, "all.last"), site, layers[-1:], batch.mask("all.last"))
    work = Workload(model, batch, {"": last}).with_edit(changes, layers), torch.arange(len(rows))
    if plain:
        results = PackedRun(*work, [0], batch_tokens).run(lambda _: None)
    elif length > _LONGEST_WHOLE and own_cache_works(model):
        _run_in_parts(model, batch, changes, depth, fuse)
    else:
        results = run_plain(*work, [0], lambda _: None)
    if site == LOGITS:
        trace[LOGITS, depth - 1] = results["", 0][0]
    return trace


def _run_in_parts(
    model: Adapter, row: Batch, changes: list[Change], depth: int, fuse: bool
) -> None:
    """The ordinary forward pass with the model's own KV cache. The changes are in its last part."""
    length, cache = row.tokens.shape[1], model.new_cache(1)
    running = PlainPass(row, torch.arange(1), torch.arange(length)[None])

    def run(start: int, stop: int, hooks: list[Hook]) -> None:
        with running.hooked(model, hooks), model.stopped_after(depth):
            model.next_logits(row.tokens[:, start:stop], row.real[:, :stop], cache)

    last, size = range(length - _PART, length), _FUSED_PART if fuse else _PART
    with _fusing(model, fuse), model.shortcuts() if fuse else nullcontext():
        for start in range(0, last.start, size):
            run(start, min(start + size, last.start), [])
    edit = prepare(changes, running.rows)
    by_layer = [site_hooks(edit, running.layout(layer, last)) for layer in range(depth)]
    run(
        last.start,
        length,
        [h for k, its in enumerate(by_layer) for h in layer_hooks(model, k, its)],
    )


@contextmanager
def _fusing(model: Adapter, fused: bool) -> Iterator[None]:
    model.fused = fused
    try:
        yield
    finally:
        model.fused = False


def _attended(
    pattern: Tensor, at: Layout, tokens: Bool[Tensor, "sequence query"], length: int
) -> Float[Tensor, "token 2 pos"]:
    """How many keys at each position get any attention, and how many surely get some."""
    weight = pattern.transpose(1, 2)[tokens].amax(1).float().cpu()
    attended = torch.stack([weight > 0, weight > _SURELY_ATTENDED], dim=1).float()
    position = at.key_position[tokens.nonzero()[:, 0], None].expand_as(attended)
    return torch.zeros(len(weight), 2, length).scatter_add(2, position, attended)


def _same_keys(
    one: Float[Tensor, "row token 2 pos"], other: Float[Tensor, "row token 2 pos"]
) -> bool:
    (any_one, sure_one), (any_other, sure_other) = one.unbind(2), other.unbind(2)
    return bool((sure_one <= any_other).all() and (sure_other <= any_one).all())


def _centred(logits: Float[Tensor, "row vocab"]) -> Float[Tensor, "row vocab"]:
    return logits - logits.mean(-1, keepdim=True)


def _require_close(model: Adapter, expected: Tensor, found: Tensor, what: str) -> None:
    """Compare token by token. In half precision, rounding alone sends a few to another expert."""
    errors = ((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).flatten()
    typical, worst = float(errors.quantile(0.75)), float(errors.max())
    # A token that misses its negation is off by 2, so the limit is never above 1.
    if not (typical <= model.rounding and worst <= min(_OUTLIER * model.rounding, 1)):
        raise RouteMismatch(f"the engine differs from the model by {worst:.0e} in {what}")


def _check_key_order(model: Adapter, n_masked: int) -> None:
    """A block that applies a window or a causal mask by a key's index fails this."""
    n = min(8, model.cfg.n_ctx)
    position, run_block = torch.arange(n), model.block_runner(n)
    hidden = model.embed((300 + position) % model.cfg.d_vocab, position)[None]
    causal = position[:, None] >= position

    def scattered(*tensors: Tensor) -> tuple[Tensor, ...]:
        # The masked keys and values are large, so that any attention to them shows.
        return tuple(pad(x.flip(1), (0, 0, 0, 0, 0, n_masked), value=30) for x in tensors)

    usual = Attention(position[None], position[None], causal[None])
    keys, visible = (pad(x.flip(-1), (0, n_masked))[None] for x in (position, causal))
    for layer in range(model.sample_depth):
        expected = run_block(layer, hidden, usual, lambda *tensors: tensors)  # type: ignore[arg-type]
        found = run_block(layer, hidden, Attention(position[None], keys, visible), scattered)  # type: ignore[arg-type]
        what = f"layer {layer}, given its keys in another order"
        _require_close(model, expected.float().cpu(), found.float().cpu(), what)
        hidden = expected
