"""Benchmarks in the finer sites, edits along directions, self-edges and edits held to layers.

To save time, most sweeps take every third layer. The peer "lens" is `transformer_lens.patching`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import anchorlens as al
from benchmarks.bench import Bench
from benchmarks.by_hand import edits
from benchmarks.by_hand.parts import Part, in_parts
from benchmarks.primitives import TEMPLATES
from benchmarks.table import Benchmark

# A head sweep by hand takes seconds for each row, and a layer sweep a tenth of that.
HEAD_ROWS, LAYER_ROWS, ONE_PASS_ROWS = 1, 4, 32
N_DIRECTIONS, N_NEURONS, N_FEATURES = 4, 16, 4096
ANSWER = al.LogProb("answer")


def queries(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    batch, donor, over = _batches(bench, rows or HEAD_ROWS, "chat")
    cfg = bench.model.cfg

    def contest(work: str, anchor: str, layers: range, **more: Any) -> Benchmark:
        ours = partial(_effect, bench, batch, al.Patch(anchor, donor, "q"), al.each_head(), layers)
        peers = _loops(bench, over, edits.query_sweep, cfg.n_heads, anchor, layers)
        return Benchmark(f"queries by head, {work}", len(batch), ours, peers | more)

    yield contest("the prompt's last token", "last", range(cfg.n_layers))
    lens, some = (
        over(partial(edits.lens_patching, bench.model, "q")),
        edits.swept_layers(cfg.n_layers),
    )
    yield contest("every token", "every", some, lens=lens)


def layer_edits(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    batch, donor, over = _batches(bench, rows or LAYER_ROWS, "bare")
    d_model = bench.model.cfg.d_model
    directions, features = (
        _random(bench, N_DIRECTIONS, d_model),
        _random(bench, N_FEATURES, d_model),
    )
    basis, neurons = torch.linalg.qr(directions.T).Q, list(range(N_NEURONS))

    def without_neurons(x: Tensor, _: Any) -> Tensor:
        return x.index_fill(-1, torch.tensor(neurons, device=x.device), 0)

    def without_feature(x: Tensor, _: Any) -> Tensor:
        """As the recipe for a sparse autoencoder: encode once, and decode twice."""
        found = (x @ features.T).relu()
        changed = found.clone()
        changed[:, 0] = 0
        return x + changed @ features - found @ features

    def contest(work: str, edit: al.Edit, site: str, new: Callable[..., Tensor]) -> Benchmark:
        def at_subject(part: Part, _: int, x: Tensor, theirs: Tensor | None) -> Tensor:
            subject = part.anchors["subject"]
            return x.index_put(
                (subject,), new(x[subject], None if theirs is None else theirs[subject])
            )

        donated = isinstance(edit, al.Patch)
        peers = _loops(bench, over, edits.layer_sweep, [site], at_subject, donated)
        ours = partial(_effect, bench, batch, edit)
        return Benchmark(f"{work} by layer", len(batch), ours, peers)

    yield contest("mlp_in", al.Patch("subject", donor, "mlp_in"), "mlp_in", lambda _, new: new)
    ablate = al.Ablate("subject", "mlp_post", neurons=neurons)
    yield contest("neurons", ablate, "mlp_post", without_neurons)
    yield contest(
        "Add", al.Add("subject", directions[0]), "resid_pre", lambda x, _: x + directions[0]
    )
    project = al.Project("subject", directions[None])
    yield contest("Project", project, "resid_pre", lambda x, _: x - x @ basis @ basis.T)
    patch = al.Patch("subject", donor, directions=directions[None])
    yield contest("subspace patch", patch, "resid_pre", lambda x, y: x + (y - x) @ basis @ basis.T)
    yield contest(
        "SAE feature", al.Transform("subject", without_feature), "resid_pre", without_feature
    )


def attention_edits(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    batch, donor, over = _batches(bench, rows or LAYER_ROWS, "bare")
    # The donor's queries and keys give the donor's pattern, and attention can then stay fused.
    loops = _loops(bench, over, edits.layer_sweep, ["q", "k"], lambda *given: given[-1], True)
    lens = partial(edits.lens_patching, bench.model, "pattern")
    ours = partial(_effect, bench, batch, al.Patch("all", donor, "pattern"))
    peers = loops | {"lens": over(lens)}
    yield Benchmark("patterns by layer", len(batch), ours, peers)
    ours = partial(_effect, bench, batch, al.Knockout("last", "last", self_edge=True))
    peers = _loops(bench, over, edits.self_edge_sweep)
    yield Benchmark("self-edge by layer", len(batch), ours, peers)


def held_edits(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    batch, _, over = _batches(bench, rows or ONE_PASS_ROWS, "bare")
    cfg = bench.model.cfg
    layers, vector = [cfg.n_layers // 3, cfg.n_layers // 2], _random(bench, 1, cfg.d_model)[0]
    edit = al.Ablate("subject", "mlp_post").at(layers[0]) + al.Add("subject", vector).at(layers[1])
    loop = partial(edits.two_layers, bench.runners["transformers"], layers, vector)
    ours = partial(al.read, bench.model, batch, ANSWER, edit=edit)
    yield Benchmark("two edits at two layers", len(batch), ours, {"transformers": over(loop)})


def _loops(
    bench: Bench, over: Callable[..., Any], loop: Callable[..., Tensor], *arguments: Any
) -> dict[str, Any]:
    """A loop on transformers, and the same one resuming at each edited layer."""
    names = ("transformers", "expert")
    return {name: over(partial(loop, bench.runners[name], *arguments)) for name in names}


def _effect(
    bench: Bench, batch: al.Batch, edit: al.Edit, schedule: Any = None, layers: range | None = None
) -> Tensor:
    layers = layers or edits.swept_layers(bench.model.cfg.n_layers)
    return al.sweep(bench.model, batch, edit.at(layers), ANSWER, schedule).effect[:, layers]


def _random(bench: Bench, count: int, width: int) -> Tensor:
    values = torch.randn(count, width, generator=torch.Generator().manual_seed(bench.seed))
    return (values / width**0.5).to(bench.module.device, bench.module.dtype)


def _batches(bench: Bench, rows: int, prompt: str) -> tuple[al.Batch, al.Batch, Callable[..., Any]]:
    """A batch, a donor with other subject tokens, and a function that runs a loop on both."""
    batch = al.encode(bench.model, bench.examples(rows), template=TEMPLATES[prompt])
    batch = batch.with_anchors(last=batch.mask("answer.before.last"), every=batch.real)
    other = (batch.tokens + batch.anchors["subject"] * 7) % bench.model.cfg.d_vocab
    donor = al.Batch(other, batch.anchors, batch.attention_mask)
    return batch, donor, lambda loop: [partial(in_parts, loop, batch, bench.module.device, donor)]


BENCHMARKS: dict[str, Callable[[Bench, int | None], Iterable[Benchmark]]] = {
    "queries": queries,
    "layer-edits": layer_edits,
    "attention-edits": attention_edits,
    "held-edits": held_edits,
}
