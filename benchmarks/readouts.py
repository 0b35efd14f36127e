"""Benchmarks in reading attention, the logit lens and direct attribution."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import anchorlens as al
from benchmarks.bench import Bench
from benchmarks.by_hand import readouts as by_hand
from benchmarks.by_hand.parts import Part, in_parts
from benchmarks.table import Benchmark

ROWS = 64


def readouts(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    """Each reads the token that predicts the answer. The peers run no token after that one."""
    model, module = bench.model, bench.module
    batch = al.encode(model, bench.examples(rows or ROWS), template="Q: {question}\nA:")
    prompts = batch.with_anchors(last=batch.mask("answer.before.last")).keep("answer.before")
    correct = batch.tokens.cpu()[batch.mask("answer.first")]
    wrong = (correct + 1) % model.cfg.d_vocab
    difference = al.LogitDiff(correct, wrong)

    def benchmark(
        work: str, ours: Callable[[], Tensor], *peers: Callable[[Part], Tensor]
    ) -> Benchmark:
        forms = ([partial(in_parts, peer, prompts, module.device)] for peer in peers)
        return Benchmark(
            work, len(batch), ours, dict(zip(("transformers", "lens"), forms, strict=True))
        )

    def direct() -> Tensor:
        shares = al.direct_attribution(model, batch, difference)
        return torch.cat([shares.heads, shares.mlps[..., None]], dim=-1)

    yield benchmark(
        "attention to the subject",
        partial(al.read, model, batch, al.Attention("answer.before.last", "subject")),
        partial(by_hand.attention, module),
        partial(by_hand.cached_attention, model),
    )
    for work, readout, score in (
        ("logit lens", "answer.first", partial(by_hand.log_prob, correct)),
        ("logit lens of a difference", difference, partial(by_hand.difference, correct, wrong)),
    ):
        yield benchmark(
            work,
            partial(al.read, model, batch, al.LogitLens(readout)),
            partial(by_hand.logit_lens, score, module),
            partial(by_hand.cached_logit_lens, score, model),
        )
    towards = partial(by_hand.direction, correct, wrong, module)
    yield benchmark(
        "direct attribution",
        direct,
        partial(by_hand.direct, towards, module),
        partial(by_hand.cached_direct, towards, model),
    )


BENCHMARKS = {"readouts": readouts}
