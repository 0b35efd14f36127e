"""Token patching: words of the question are swapped for another's, and the answer is kept."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Bool

from anchorlens import Anchor, Batch, qa, read, splice
from anchorlens.arguments import one_of
from anchorlens.models import Model, describe
from anchorlens.pathways import style
from anchorlens.pathways.bands import LayerSummary
from anchorlens.pathways.claims import Judgement, claim, judge_gap
from anchorlens.pathways.definition import Experiment, Sample
from anchorlens.pathways.experiments.random_knockout import other_tokens, random_tokens
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.positions import EXACT_QUESTION
from anchorlens.pathways.split import choose_donors
from anchorlens.pathways.tables import Tables, where

ANCHORS = {"subject": Anchor("subject"), "relation": Anchor("relation"), "both": EXACT_QUESTION}
PARTS = {
    "subject": "the subject",
    "relation": "the relation",
    "both": "subject and relation",
    "random": "random tokens",
}


def token_patching(
    model: Model, batch: Batch, donor: Batch, readout: Any, part: str = "both", *, seed: int = 0
) -> Any:
    """Read the model when part of each question comes from a donor and the answer is kept.

    Args:
        model: The model.
        batch: Questions with their responses.
        donor: The questions that the words are taken from, row for row.
        readout: Usually `Probes`. A dict of readouts is answered from one pass.
        part: `subject`, `relation` or `both`. `random` is the control, which swaps the
            `random_tokens` of the two questions.
        seed: Chooses the tokens of the control.

    Returns:
        What `read` returns for the readout.

    Raises:
        AnchorlensError: If a row or its donor has no such part.

    Example:
        >>> answer = al.LogProb("answer")
        >>> patched = al.pathways.token_patching(model, batch, batch[[1, 2, 0]], answer, "subject")
        >>> (patched < al.read(model, batch, answer)).tolist()
        [True, True, True]
    """
    return read(model, swap_tokens(batch, donor, part, seed), readout)


def swap_tokens(batch: Batch, donor: Batch, part: str, seed: int = 0) -> Batch:
    """The batch that `token_patching` runs."""
    if one_of(part, "part", list(PARTS)) == "random":
        batch, donor = (b.with_anchors(random=random_tokens(b, seed)) for b in (batch, donor))
    return splice(batch, ANCHORS.get(part, part), donor)


def run(sample: Sample) -> Iterator[Tables]:
    donors = choose_donors(sample.rows, where(sample.examples, split="test"), sample.seed)
    donor = qa.encode_answers(sample.model, donors, sample.prompt)
    for part in PARTS:
        able = _has(sample.batch, part) & _has(donor, part)
        yield sample.skipped(f"patch_{part}", ~able, "no such tokens in the question or its donor")
        if able.any():
            yield from _patch(sample.only(able), donor[np.flatnonzero(able).tolist()], part)


def _has(batch: Batch, part: str) -> Bool[np.ndarray, " example"]:
    mask = other_tokens(batch) if part == "random" else batch.mask(ANCHORS[part], allow_empty=True)
    return mask.any(1).numpy()


def _patch(sample: Sample, donor: Batch, part: str) -> Iterator[Tables]:
    name, swapped = f"patch_{part}", swap_tokens(sample.batch, donor, part, sample.seed)
    # A row's seed is a hash of its tokens.
    same = np.array([a == b for a, b in zip(swapped.seeds(0), sample.batch.seeds(0), strict=True)])
    long = ~same & (np.asarray(swapped.lengths) > describe(sample.model).n_ctx)
    yield sample.skipped(name, same, "the donor has the same tokens")
    yield sample.skipped(name, long, "longer than the context once patched")
    if (able := ~same & ~long).any():
        sample = replace(sample, batch=swapped).only(able)
        yield sample.effects(name, read(sample.model, sample.batch, sample.probes))


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    effects = {part: rows.effect(f"patch_{part}", f"patching {PARTS[part]}") for part in PARTS}
    for part, effect in effects.items():
        yield from rows.percents(f"patch_{part}", effect.flips, rows.pathways(), effect)
    both, control = effects["both"], effects["random"]
    yield from rows.gaps("patch_both", 100 * both.flips, both)
    excess = 100 * (both.flips - control.flips)
    yield from rows.means("contrast", excess, {"patch_over_random": rows.everyone})


@claim(
    "Token patching flips more Q-Anchored verdicts.",
    "patch_both",
    "token_patching",
    topic="token patching",
)
def judge(at: LayerSummary) -> Judgement:
    (q, a), control = at.pair("patch_both"), at("patch_random")
    sentence = (
        f"On right answers, another question's key words flip {q:.0f}% of Q-Anchored verdicts and "
        f"{a:.0f}% of A-Anchored ones."
    )
    gap = judge_gap(at, "patch_both", sentence, larger=True)
    check = f"Random tokens flip {control:.0f}% of all verdicts. {gap.check}"
    return Judgement(sentence, check, gap.decision, [control, *gap.quoted])


EXPERIMENT = Experiment(
    run=run,
    sample=128,
    right_only=True,
    passes=lambda n_layers, n_heads: len(PARTS),
    curves=curves,
    claims=[judge],
    figures={
        "token_patching": style.lines(
            {f"patch_{part}": PARTS[part].removeprefix("the ").capitalize() for part in PARTS},
            "Token patching",
            "On right answers, words of the question are swapped for another question's while the "
            "answer stays. Swapping random tokens is the control.",
            style.percent_axis("Verdicts flipped"),
        )
    },
)
