"""Time the study beside the same one written by hand: `python -m benchmarks.study`.

Both generate, fit probes, knock out, run the random control and ask again with leave to abstain.
The hand-written one uses transformers and scikit-learn for all of that. It is given the questions'
anchors, the grades and the split for nothing, and it writes no tables and no report.
"""

import tempfile
from functools import partial
from typing import Any

import pandas as pd
import torch
import transformers
import tyro
from jaxtyping import Float
from torch import Tensor

import anchorlens as al
from anchorlens import pathways, qa
from anchorlens.probes.task import STRENGTHS
from anchorlens.qa.followups import with_leave
from anchorlens.study.settings import EXPERIMENTS, Settings
from benchmarks import by_hand, peers, probes
from benchmarks.measure import timed

MAIN_JOB = ("idk", "random_knockout")


def activations(
    module: Any, batch: al.Batch, hidden: Tensor | None
) -> Float[Tensor, "row layer d"]:
    """MLP output at the last exact answer token, with attention to `hidden` knocked out."""
    peer, layers = peers.Transformers(module), range(module.config.num_hidden_layers)

    def one_pass(part: by_hand.Part) -> Tensor:
        edit = () if hidden is None else (part.edges(), layers)
        return torch.stack(
            peer.run(peers.Pass(part.tokens, *edit, keep=("mlp_out", part.last)))[1], 1
        )

    keys = batch.real if hidden is None else hidden
    batch = batch.with_anchors(subject=keys, answer=batch.anchors["exact_answer"])
    return by_hand.in_parts(one_pass, batch, batch, module.device)


def study_by_hand(model: Any, module: Any, examples: pd.DataFrame) -> None:
    """The passes and the fits of the study."""
    prompt, kept = qa.choose_prompt(model.tokenizer), examples[examples.excluded.isna()]
    test = (kept.split == "test").to_numpy()
    ends = [model.tokenizer.eos_token_id, *model.tokenizer.encode("\n", add_special_tokens=False)]
    for rows, asking in ((examples, prompt), (kept[test], with_leave(prompt, model))):
        questions = [al.Example(question) for question in rows.question]
        prompts = al.encode(model, questions, template=asking.template)
        by_hand.generate(module, prompts, asking.max_new_tokens, ends)

    batch = qa.encode_answers(model, kept, prompt)
    untouched = activations(module, batch, None).numpy()
    activations(module, batch, batch.anchors["exact_question"])
    activations(module, batch[test], pathways.random_tokens(batch[test]))
    grid = [untouched.shape[-1] * strength for strength in STRENGTHS]
    labels = kept.correct.to_numpy(bool)[~test]
    probes.scikit_learn(untouched[~test], labels, grid)


def main(model: str = Settings().model, limit: int | None = None) -> None:
    """Time the study with no arguments, without the stages that the four figures do not need."""
    held = al.load_model(model, device="cpu")
    module = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    skip = [name for name in EXPERIMENTS if name not in MAIN_JOB]
    with tempfile.TemporaryDirectory() as out:
        ours = timed(
            partial(al.run_study, held, limit=limit, skip=skip, out=out, progress=False), 0
        )
        examples = ours.result.examples
    peer = timed(partial(study_by_hand, held, module, examples), 0)
    probes.show(f"The four figures' study, {len(examples)} rows", ours, peer, "")


if __name__ == "__main__":
    tyro.cli(main)
