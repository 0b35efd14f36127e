"""Benchmarks of the position by layer map, and of a sweep with several readouts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import anchorlens as al
from benchmarks.bench import Bench
from benchmarks.by_hand import maps
from benchmarks.by_hand.parts import in_parts
from benchmarks.primitives import TEMPLATES
from benchmarks.table import Benchmark

# Two ordinary tokens. Unused special ones can have equal logits, whose difference shows nothing.
_PAIR = 260, 290
# The other libraries' loops take as long as that of transformers, and a map is slow to repeat.
_LOOPS = ("transformers", "expert", "float64")


def positions(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    """TransformerLens's own tool is several times slower than the loop, so it is timed once."""
    # A donor that differs from the first token on leaves us no shared prefix to skip.
    cases = ("bare", "subject", 2), ("bare", "all", 1), ("chat", "subject", 1)
    for case, (prompt, anchor, usual) in enumerate(cases):
        examples = [replace(example, answer="") for example in bench.examples(rows or usual)]
        batch = al.encode(bench.model, examples, template=TEMPLATES[prompt])
        other = batch.tokens + batch.mask(anchor).to(batch.tokens.device) * 7
        donor = al.Batch(other % bench.model.cfg.d_vocab, batch.anchors, batch.attention_mask)
        peers = {
            name: [partial(maps.position_map, runner, batch, donor, _PAIR)]
            for name, runner in bench.runners.items()
            if name in _LOOPS
        }
        if not case:
            peers["lens"] = [partial(maps.lens_position_map, bench.model, batch, donor, _PAIR)]
        work = f"position by layer, {prompt}, donor differs at {anchor}"
        yield Benchmark(work, len(batch), partial(_position_map, bench, batch, donor), peers)


def _position_map(bench: Bench, batch: al.Batch, donor: al.Batch) -> Tensor:
    edit, readout = al.Patch("all", donor), al.LogitDiff(*_PAIR)
    # The peers have a zero at padding, where we have a gap.
    return al.sweep(bench.model, batch, edit, readout, al.each_position()).effect.nan_to_num()


def several_readouts(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    model, cfg = bench.model, bench.model.cfg
    batch = al.encode(model, bench.examples(rows or 4), template=TEMPLATES["bare"])
    weight = torch.randn(cfg.n_layers, cfg.d_model, generator=torch.Generator().manual_seed(0))
    probes = al.Probes(weight / cfg.d_model, torch.zeros(cfg.n_layers), "mlp_out", "answer.last")
    three = {"answer": al.LogProb("answer"), "kl": al.KL(), "probes": probes}

    def ours() -> Tensor:
        curves = al.sweep(model, batch, al.Knockout("subject"), three, al.window(5))
        return torch.stack([curve.effect for curve in curves.values()], dim=1)

    over = partial(in_parts, batch=batch, device=bench.module.device)
    peers = {
        name: [partial(over, partial(maps.three_readouts, runner, probes))]
        for name, runner in bench.runners.items()
    }
    yield Benchmark("window knockout, three readouts", len(batch), ours, peers)


BENCHMARKS = {"positions": positions, "several-readouts": several_readouts}
