"""Benchmarks of edge attribution, the evaluation of a circuit, and path patching.

They run the greater-than task on GPT-2, whichever model the other benchmarks use, since
TransformerLens's edge attribution refuses grouped heads.
"""

from collections.abc import Iterator
from functools import cache, partial
from itertools import product
from typing import Any

from torch import Tensor

import anchorlens as al
from benchmarks.bench import Bench
from benchmarks.by_hand import circuits
from benchmarks.greater_than import GreaterThan
from benchmarks.table import Benchmark, uncompared


def forward_passes(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    """The peer is one plain forward pass over the same rows, so a ratio of 0.5 is two of them."""
    model = _gpt2(bench)
    task = GreaterThan.generate(model, rows or 64, bench.seed)
    work = model, task.clean, task.corrupted, task.readout
    circuit = al.attribute_edges(*work).top(200).prune()
    peers = {"lens": [uncompared(partial(model, task.clean.tokens))]}
    for name, ours in {
        "edge attribution": partial(al.attribute_edges, *work),
        "edge attribution, five steps": partial(al.attribute_edges, *work, steps=5),
        "evaluating a circuit": partial(circuit.evaluate, *work),
    }.items():
        yield Benchmark(
            f"{name}, beside one forward pass", len(task.clean), uncompared(ours), peers
        )


def edges(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    """TransformerLens takes seconds for each row, so there are few."""
    model = _gpt2(bench)
    task = GreaterThan.generate(model, rows or 2, bench.seed)
    attribute = partial(al.attribute_edges, model, task.clean, task.corrupted, task.readout)
    table = attribute().to_frame()
    ranked = list(zip(table.sender, table.receiver, strict=True))
    peers = {"lens": [partial(circuits.edge_scores, model, task, ranked)]}
    yield Benchmark(
        "edge attribution", len(task.clean), lambda: attribute().to_frame().score.to_numpy(), peers
    )


def paths(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    """The paths from a head in the middle of the model to the values of every later head.

    TransformerLens holds the sender and moves the receiver, so we make an edit for each receiver.
    """
    model = _gpt2(bench)
    task, cfg = GreaterThan.generate(model, rows or 4, bench.seed), model.cfg
    layer = (cfg.n_layers - 1) // 2
    path = partial(al.PathPatch, "all", task.corrupted, heads=[(layer, 1)], to_site="v")
    receivers = product(range(layer + 1, cfg.n_layers), range(cfg.n_heads))
    edits = {str(head): path(to=[head]) for head in receivers}

    def ours() -> Tensor:
        return al.sweep(model, task.clean, edits, task.readout, al.all_layers()).intervened.mean(0)

    peers = {"lens": [lambda: circuits.path_effects(model, task, layer, 1)[layer + 1 :].flatten()]}
    yield Benchmark(f"path patching, {len(edits)} paths", len(task.clean), ours, peers)


def _gpt2(bench: Bench) -> Any:
    is_gpt2 = bench.module.config.model_type == "gpt2"
    return bench.model if is_gpt2 else _load_gpt2(str(bench.module.device))


@cache
def _load_gpt2(device: str) -> Any:
    model = al.load_model("gpt2", device=device)
    al.route(model)
    return model


BENCHMARKS = {"circuits": forward_passes, "edges": edges, "paths": paths}
