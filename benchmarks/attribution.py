"""The benchmark of attribution by integrated gradients."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

import anchorlens as al
from benchmarks.bench import Bench
from benchmarks.by_hand.attribution import integrated_mlps
from benchmarks.by_hand.parts import in_parts
from benchmarks.primitives import TEMPLATES
from benchmarks.table import Benchmark


def integrated(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    """An estimate of patching the subject's MLP outputs at each layer."""
    batch = al.encode(bench.model, bench.examples(rows or 24), template=TEMPLATES["bare"])
    # The donor has other subject tokens. Which ones does not matter for the time.
    other = (batch.tokens + batch.anchors["subject"] * 7) % bench.model.cfg.d_vocab
    donor = al.Batch(other, batch.anchors, batch.attention_mask)
    work = bench.model, batch, al.Patch("subject", donor, "mlp_out"), al.LogProb("answer")

    def ours() -> Tensor:
        return al.attribute(*work, method="integrated").effect

    over = partial(in_parts, batch=batch, device=bench.module.device, donor=donor)
    peers = {
        name: [partial(over, partial(integrated_mlps, bench.runners[name]))]
        for name in ("transformers", "expert")
    }
    yield Benchmark("integrated attribution, bare", len(batch), ours, peers)


BENCHMARKS = {"integrated": integrated}
