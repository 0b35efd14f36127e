"""The stages of the default study that run the model, by hand on transformers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

import anchorlens as al
from anchorlens import pathways, qa
from anchorlens.detect.comparison import SEEDS
from anchorlens.detect.features import KNOCKED_OUT
from anchorlens.detect.reweighting import STEPS, ReweightedProbe, minibatches
from anchorlens.pathways.experiments import token_patching
from anchorlens.pathways.positions import TOKENS
from anchorlens.qa.annotation import to_rows
from anchorlens.qa.followups import allow_abstention, p_true_batch
from anchorlens.qa.prompts import first_line
from benchmarks.by_hand import generation, gradients
from benchmarks.by_hand.parts import Part, in_parts
from benchmarks.by_hand.peers import Pass
from benchmarks.by_hand.stages import Given, Stage
from benchmarks.by_hand.sweeps import windows

EXACT = "exact_question"


def answers(given: Given) -> Iterator[Stage]:
    rows, test = given.stages.data.examples, given.test
    yield Stage(
        ("answer",), len(rows), list(rows["response"]), _ask(given, rows, given.prompt, str)
    )
    expected = list(test["id"].map(given.stages.data.asked_again("idk")))
    forms = _ask(given, test, allow_abstention(given.prompt, given.model), qa.is_abstention)
    yield Stage(("idk",), len(test), expected, forms)


def _ask(
    given: Given, rows: pd.DataFrame, prompt: qa.Prompt, judge: Callable[[str], Any]
) -> list[Callable[[], Any]]:
    tokenizer, questions = given.model.tokenizer, [al.Example(q) for q in rows["question"]]
    prompts = al.encode(given.model, questions, template=prompt.template)

    def judged(generate: Callable[[], list[list[int]]]) -> list[Any]:
        return [judge(first_line(tokenizer.decode(tokens))[0] or "") for tokens in generate()]

    ends = generation.line_ends(tokenizer)
    forms = generation.forms(given.peer.module, prompts, prompt.max_new_tokens, ends)
    return [partial(judged, form) for form in forms]


def p_true(given: Given) -> Iterator[Stage]:
    """Each verdict is one token, so one pass gives both."""
    both = p_true_batch(given.model, to_rows(given.test), given.prompt)
    words = both.tokens[both.anchors["exact_answer"]][:2]

    def chance(part: Part) -> Float[Tensor, " row"]:
        hidden = given.peer.run(Pass(part.tokens))[0][part.anchors["exact_answer"].roll(-1, 1)]
        return (hidden @ given.peer.module.lm_head.weight[words].T).softmax(-1)[:, 0]

    expected = given.test["id"].map(given.stages.data.asked_again("p_true")).to_numpy()
    yield Stage(("p_true",), len(expected), expected, [_over(given, chance, both[::2])])


def activations(given: Given) -> Iterator[Stage]:
    """Three sites at five tokens, untouched and under knockout. The probes' outputs are checked."""
    batch, layers = given.encode(given.kept), range(given.n_layers)
    places = [*TOKENS.values(), al.Anchor("prompt").last, al.Anchor("subject").last]
    batch = batch.with_anchors(**{str(n): batch.mask(place) for n, place in enumerate(places)})

    def read(knocked_out: bool, part: Part) -> Float[Tensor, "row layer"]:
        def pick(x: Tensor) -> Tensor:
            return torch.stack([part.last(str(n), x) for n in range(len(places))])

        edit = (part.edges(EXACT), layers) if knocked_out else ()
        _, kept = given.peer.run(
            Pass(part.tokens, *edit, keep=("attn_out mlp_out resid_post", pick))
        )
        values = rearrange(kept, "(layer site) token row d -> site token row layer d", site=3)
        return given.probes(values[1, 0])

    for ours, name, knocked_out in (
        (("untouched", "detector_inputs"), pathways.DEFAULT_POSITION, False),
        (("knockout",), KNOCKED_OUT, True),
    ):
        run = _over(given, partial(read, knocked_out), batch)
        yield Stage(ours, len(batch), given.probes(given.array(name)), [run])


def interventions(given: Given) -> Iterator[Stage]:
    """The random control, the answer alone, and the four kinds of token patching."""

    def taking_part(experiment: str) -> tuple[pd.DataFrame, Float[np.ndarray, "row layer"]]:
        after = given.found("effects", "after", given.test, experiment=experiment)
        took_part = ~np.isnan(after[:, 0])
        return given.test[took_part], after[took_part]

    def probed(hidden: str | None, part: Part) -> Float[Tensor, "row layer"]:
        edit = (part.edges(hidden), range(given.n_layers)) if hidden else ()
        return given.probes(torch.stack(_probe_inputs(given, part, *edit), 1))

    rows, expected = taking_part("random_knockout")
    batch = given.encode(rows)
    batch = batch.with_anchors(random=pathways.random_tokens(batch))
    run = _over(given, partial(probed, "random"), batch)
    yield Stage(("random_knockout",), len(rows), expected, [run])

    rows, expected = taking_part("answer_only")
    batch = given.encode(rows).keep(al.Anchor("all").first | al.Anchor("answer"))
    run = _over(given, partial(probed, None), _up_to_probe(batch))
    yield Stage(("answer_only",), len(rows), expected, [run])

    runs, expected = [], []
    for kind in token_patching.PARTS:
        rows, after = taking_part(f"patch_{kind}")
        if len(rows):
            donors = given.encode(pathways.choose_donors(rows, given.test, 0))
            swapped = token_patching.swap_tokens(given.encode(rows), donors, kind)
            runs.append(_over(given, partial(probed, None), _up_to_probe(swapped)))
            expected.append(after)
    joined = np.concatenate(expected)
    yield Stage(("token_patching",), len(joined), joined, [lambda: torch.cat([f() for f in runs])])


def sweeps(given: Given) -> Iterator[Stage]:
    """Only the steps that reach the probe's layer run, and they stop there."""
    layer, n_heads = given.layer, given.model.cfg.n_heads

    def curve(steps: list[tuple[range, Tensor]], part: Part) -> Float[Tensor, "row step"]:
        edges, weight, bias = part.edges(EXACT), given.probes.weight, given.probes.bias
        edits = [(), *((edges & heads[:, None, None], layers) for layers, heads in steps)]
        values = [_probe_inputs(given, part, *edit, stop=layer + 1)[layer] for edit in edits]
        return (torch.stack(values, 1) @ weight[layer] + bias[layer]).sigmoid()[:, 1:]

    rows = given.sample("window")
    steps = [(w, torch.tensor([True])) for w in windows(given.n_layers) if w.start <= layer]
    expected = given.found("sweeps", "after", rows, experiment="window")[:, : len(steps)]
    run = _over(given, partial(curve, steps), _up_to_probe(given.encode(rows)))
    yield Stage(("window",), len(rows), expected, [run])

    rows, each_head = given.sample("heads"), torch.eye(n_heads, dtype=torch.bool)
    steps = [(range(k, k + 1), head) for head in each_head for k in range(layer + 1)]
    by_head = [given.found("sweeps", "after", rows, head=head) for head in range(n_heads)]
    run = _over(given, partial(curve, steps), _up_to_probe(given.encode(rows)))
    yield Stage(("heads",), len(rows), np.hstack([a[:, : layer + 1] for a in by_head]), [run])


def saliency(given: Given) -> Iterator[Stage]:
    rows = given.sample("saliency")
    correct = torch.tensor(rows["correct"].to_numpy(np.float32))
    work = partial(gradients.saliency, given.peer, given.probes, given.layer, correct)
    found = [given.found("saliency", "value", rows, target=to) for to in ("answer", "later")]
    run = _over(given, work, _up_to_probe(given.encode(rows)))
    yield Stage(("saliency",), len(rows), np.stack(found, 1)[..., : given.layer + 1], [run])


def reweighting(given: Given) -> Iterator[Stage]:
    batch, evidence = _up_to_probe(given.encode(given.kept)), given.stages.evidence()

    def run() -> Float[np.ndarray, "row seed"]:
        nets = [ReweightedProbe(evidence.blind(seed)) for seed in SEEDS]
        steps = minibatches(nets[0].data, STEPS)
        return np.stack([gradients.reweight(given.peer, batch, net, steps) for net in nets], 1)

    (task,) = given.stages.reweighting()
    yield Stage(("pathway_reweighting",), len(batch), task.tensors()["scores"], [run])


def _probe_inputs(given: Given, part: Part, *edit: Any, stop: int | None = None) -> list[Tensor]:
    keep = ("mlp_out", partial(part.last, "exact_answer"))
    return given.peer.run(Pass(part.tokens, *edit, keep=keep, stop=stop))[1]


def _up_to_probe(batch: al.Batch) -> al.Batch:
    return batch.keep(~al.Anchor("exact_answer").after)


def _over(given: Given, work: Callable[[Part], Tensor], batch: al.Batch) -> Callable[[], Tensor]:
    return partial(in_parts, work, batch, given.peer.module.device)


STAGES = (answers, activations, p_true, interventions, saliency, sweeps, reweighting)
