"""Times each public call that computes beside its peer, on a short row, many rows and a long row.

The short row runs on the chosen model, since fixed costs matter only beside a real pass. The large
cases run on a small random Llama, so that the loops by hand take seconds.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

import anchorlens as al
from benchmarks import attribution, edits, other_calls, primitives, readouts, sampling
from benchmarks.bench import FILLERS, SMALL, Bench, random_llama
from benchmarks.by_hand import calls, fits, sweeps
from benchmarks.by_hand.parts import Part, in_parts
from benchmarks.by_hand.peers import Pass
from benchmarks.by_hand.sampling import sample
from benchmarks.measure import Timing, timed
from benchmarks.table import Benchmark, Table, uncompared

# The rows of the case with many. The long row has twice as many tokens.
MANY = 1000
# A bare prompt and its answer have about this many tokens.
SHORT = 20
# Work this short is repeated. Most lines of the large cases take longer.
_AT_LEAST = 0.2
_TEMPLATE, _ANSWER, _PAIR = primitives.TEMPLATES["bare"], al.LogProb("answer"), [260, 290]


def race(bench: Bench, rows: int | None, table: Table) -> None:
    many = rows or MANY
    small = _small(bench, many)
    long = replace(small, filler=max(0, 2 * many - SHORT))
    al.route(long.model, 2 * many + 4 * SHORT)
    for each, n_rows in ((bench, 1), (small, many), (long, 1)):
        quick = replace(table, multipliers=each.multipliers(), at_least=_AT_LEAST, rate=0)
        for benchmark in benchmarks(each, n_rows):
            work = f"{benchmark.work}, {SHORT + each.filler} tokens"
            quick.run(replace(benchmark, work=work))


def growth(bench: Bench, rows: int | None) -> None:
    """Print what ten times the rows, and ten times the length, cost in each of our calls."""
    many = rows or MANY
    small = _small(bench, many)
    al.route(small.model, 2 * many + 4 * SHORT)
    sizes = [(many // 10, SHORT), (many, SHORT), (1, many // 5), (1, 2 * many)]
    found: dict[str, list[Timing | None]] = defaultdict(lambda: [None] * len(sizes))
    for column, (n_rows, length) in enumerate(sizes):
        for benchmark in _all(replace(small, filler=max(0, length - SHORT)), n_rows):
            found[benchmark.work][column] = replace(timed(benchmark.ours, _AT_LEAST), result=None)
    print("| work |", *(f"{n} rows of {length} tokens |" for n, length in sizes))
    print("|---" * (1 + len(sizes)) + "|")
    for work, timings in found.items():
        cells = (f"{t.seconds:.3g} s, {t.megabytes:.0f} MB |" if t else "|" for t in timings)
        print(f"| {work} |", *cells)


def _small(bench: Bench, rows: int) -> Bench:
    """Its vocabulary shrinks with it, or the unembedding would be most of a pass."""
    texts = [f"Q: {e.question}\nA: {e.answer}" for e in bench.examples(rows)] + [
        " ".join(FILLERS)
    ] * 9
    tokenizer = bench.model.tokenizer.train_new_from_iterator(
        texts, SMALL["vocab_size"], show_progress=False
    )
    like = bench.module.lm_head.weight
    models = random_llama(SMALL, tokenizer, str(like.device), like.dtype)
    return Bench.of(*models, (), bench.data, bench.seed)


def benchmarks(bench: Bench, rows: int) -> Iterator[Benchmark]:
    """One for each call, edit and readout. Each keeps one peer, transformers if it has that."""
    for benchmark in _all(bench, rows):
        forms = benchmark.peers.get("transformers")
        yield replace(benchmark, peers={"transformers": forms}) if forms else benchmark


def _all(bench: Bench, rows: int) -> Iterator[Benchmark]:
    yield from _single_runs(bench, rows)
    yield from readouts.readouts(bench, rows)
    yield from edits.held_edits(bench, rows)
    for work in ("cumulative", "window", "patching", "attribution", "generate"):
        yield primitives.contest(bench, work, "bare", rows, singly=False)
    # The first sweeps the heads of every layer, which takes minutes by hand.
    yield from islice(edits.queries(bench, rows), 1, None)
    yield from edits.layer_edits(bench, rows)
    yield from edits.attention_edits(bench, rows)
    yield from attribution.integrated(bench, rows)
    yield from _without_a_pass(bench, rows)
    yield from other_calls.benchmarks(bench, rows)


def _single_runs(bench: Bench, rows: int) -> Iterator[Benchmark]:
    model, peer, n_layers = bench.model, bench.runners["transformers"], bench.model.cfg.n_layers
    batch = al.encode(model, bench.examples(rows), template=_TEMPLATE)
    prompts = batch.with_anchors(last=batch.mask("answer.before.last")).keep("answer.before")
    other = (prompts.tokens + prompts.anchors["subject"] * 7) % model.cfg.d_vocab
    donor = al.Batch(other, prompts.anchors, prompts.attention_mask)
    knockout, difference = al.Knockout("subject"), al.LogitDiff(*_PAIR, at="last")

    def contest(
        work: str, ours: Callable[..., Any], on: al.Batch, loop: Callable[..., Tensor], *args: Any
    ) -> Benchmark:
        lent = donor if on is prompts else None
        by_hand = partial(in_parts, partial(loop, peer, *args), on, bench.module.device, lent)
        return Benchmark(work, len(on), partial(ours, model, on), {"transformers": [by_hand]})

    def reading(readout: Any, **options: Any) -> Callable[..., Tensor]:
        return partial(al.read, readout=readout, **options)

    def token_scores(*given: Any) -> Tensor:
        return al.read(*given, al.TokenScores("answer"))[..., 1].nansum(-1)

    def reused(*given: Any) -> Tensor:
        with al.reuse(model, fixed_weights=True):
            al.remember(*given)
            return torch.stack([al.read(*given, _ANSWER, edit=e) for e in (None, knockout)], 1)

    def factor_gradient(*given: Any) -> Tensor:
        factor = torch.ones(len(batch), n_layers, requires_grad=True)
        al.backward(*given, al.Rescale("subject", None, factor), _ANSWER, lambda v, _: v.sum())
        return factor.grad

    def saliency(*given: Any) -> Tensor:
        queries = {"": ~al.Anchor("subject")}
        return al.edge_saliency(*given, "subject", queries, _ANSWER, lambda v, _: v.sum())[""]

    def largest_logit(peer: Any, part: Part) -> Tensor:
        return calls.last_logits(peer, part).amax(-1)

    largest = al.Metric(lambda logits, rows: logits[rows.mask("last")].amax(-1), at="last")
    kept, middle = al.Activations("mlp_out", "answer.last"), n_layers // 2
    path = reading(difference, edit=al.PathPatch("last", donor, to="logits"), layers=middle)
    yield contest("LogProb", reading(_ANSWER), batch, sweeps._score)
    yield contest("TokenScores", token_scores, batch, sweeps._score)
    yield contest("LogitDiff", reading(difference), prompts, calls.logit_difference, _PAIR)
    yield contest("KL", reading(al.KL("last"), edit=knockout), prompts, calls.kl)
    yield contest("Metric", reading(largest), prompts, largest_logit)
    yield contest("Activations", reading(kept), batch, calls.activations)
    yield contest("PathPatch", path, prompts, calls.direct_path, middle, _PAIR)
    yield contest("remember, and two reads", reused, batch, calls.before_and_after)
    yield contest("backward", factor_gradient, batch, calls.edge_gradients, False)
    yield contest("edge_saliency", saliency, batch, calls.edge_gradients, True)
    yield _intervene(bench, batch)

    drawn = model, prompts, primitives.NEW_TOKENS
    ours = uncompared(partial(sampling.generate, *drawn, temperature=0.8))
    forms = [partial(sample, bench.module, *drawn[1:], n=1, temperature=0.8)]
    yield Benchmark("sampling", len(prompts), ours, {"transformers": forms})
    # TransformerLens's edge attribution refuses grouped heads. `--work edges` has it on GPT-2.
    work = model, prompts, donor, difference
    circuit = al.attribute_edges(model, prompts[:1], donor[:1], difference).top(100)
    yield Benchmark("attribute_edges", rows, uncompared(partial(al.attribute_edges, *work)))
    yield Benchmark("Circuit.evaluate", rows, uncompared(partial(circuit.evaluate, *work)))
    spliced = partial(al.splice, prompts, "subject", donor)
    yield Benchmark("splice", rows, uncompared(spliced))


def _intervene(bench: Bench, batch: al.Batch) -> Benchmark:
    """The user makes the pass, so the peer is the same pass with a hook written by hand."""
    model, tokens = bench.model, batch.tokens.to(bench.module.device)
    part = Part(batch.rows, tokens, tokens, {"subject": batch.mask("subject").to(tokens.device)})

    def ours() -> Tensor:
        with al.intervene(model, batch, al.Knockout("subject")):
            return model(tokens, stop_at_layer=model.cfg.n_layers)[batch.real].cpu()

    def by_hand() -> Tensor:
        work = Pass(tokens, part.edges("subject"), range(model.cfg.n_layers))
        return bench.runners["lens"].run(work)[0][batch.real].cpu()

    return Benchmark("intervene", len(batch), ours, {"lens": [by_hand]})


def _without_a_pass(bench: Bench, rows: int) -> Iterator[Benchmark]:
    examples, tokenizer = bench.examples(rows), bench.model.tokenizer
    ours = uncompared(partial(al.encode, bench.model, examples, template=_TEMPLATE))
    forms = [partial(calls.encode, tokenizer, examples)]
    yield Benchmark("encode", rows, ours, {"transformers": forms})
    texts = [example.question for example in examples]
    ours = uncompared(partial(al.encode_text, bench.model, texts))
    forms = [partial(tokenizer, texts, padding=True, return_tensors="pt")]
    yield Benchmark("encode_text", rows, ours, {"transformers": forms})
    if rows > SHORT:  # A probe needs some rows of each class.
        cfg, rng = bench.model.cfg, np.random.default_rng(bench.seed)
        values = rng.standard_normal((rows, cfg.n_layers, cfg.d_model), dtype=np.float32)
        labels, l2 = values[:, 0, 0] > rng.standard_normal(rows), [cfg.d_model / 4]
        forms = [partial(fits.probes, values, labels, l2, parallel=False)]

        def fitted() -> Tensor:
            return al.fit_probes(values, labels, l2=l2)(torch.from_numpy(values))

        yield Benchmark("fit_probes", rows, fitted, {"sklearn": forms})
