"""A fitted detector: it answers a question and says how far to trust the answer."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from anchorlens import Template, qa
from anchorlens.arguments import flag, integer, number
from anchorlens.detect import coverage, storage
from anchorlens.detect.answering import answer_in_chunks, question_table
from anchorlens.detect.evidence import CONFIDENCE_COLUMNS
from anchorlens.detect.fitting import fit_scorer
from anchorlens.detect.one_pass import Recorder
from anchorlens.detect.own_generate import OwnGenerate
from anchorlens.detect.passage import passage_dependence
from anchorlens.detect.provenance import Provenance
from anchorlens.detect.scorer import Scorer
from anchorlens.engine.settings import current, options
from anchorlens.errors import AnchorlensError
from anchorlens.models import input_device, tokenizer_of
from anchorlens.pathways.measures import A_ANCHORED, Q_ANCHORED

_LEADING_COLUMNS = ["question", "response", "exact_answer", "p_correct", "pathway"]
_HIDDEN_COLUMNS = ["response_tokens", *CONFIDENCE_COLUMNS]


@dataclass(frozen=True, eq=False, repr=False)
class Detector:
    """A calibrated P(correct) for the answers of one model under one prompt.

    Get one from `Detector.fit`, `Detector.load` or `Study.detector`.

    Attributes:
        scorer: The fitted parameters.
        prompt: How the model is asked.
        provenance: Identifies the model, so that any other is refused.
        excluded: How many of the rows given to `fit` could not be used, by reason.

    Example:
        >>> detector = al.load_study("runs/example").detector()
        >>> detector.save("detector")
        >>> detector = al.Detector.load("detector")
        >>> scores = detector.score(model, ["What is the capital of Peru?"] * 2, ["Lima", ""])
        >>> scores.p_correct.between(0, 1).tolist(), scores.excluded.iloc[1]
        ([True, False], 'empty response')
    """

    scorer: Scorer
    prompt: qa.Prompt
    provenance: Provenance
    excluded: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        model: Any,
        data: Any = None,
        *,
        prompt: qa.Prompt | Template | str = "auto",
        judge: "qa.Judge | None" = None,
        seed: int = 0,
        built_in: int | None = None,
    ) -> "Detector":
        """Have the model answer questions with known answers, and learn when it is right.

        Args:
            model: The model whose answers are to be scored.
            data: Anything that `qa.load` takes, or a list or dict of such sources. Every row is
                trained on. Without it, the detector rests on the model's own confidence and on the
                built-in questions.
            prompt: Anything that `qa.choose_prompt` takes.
            judge: A language model to find spans and grade, in place of the built-in rules.
            seed: Assigns the rows to cross-validation folds.
            built_in: How many built-in questions to ask first. By default 256, or none if `data`
                has that many usable rows, or holds any built-in question itself.

        Returns:
            A detector for this model and prompt.

        Raises:
            AnchorlensError: If no row can be used. Without built-in questions, also if too few
                answers are right, or too few are wrong.
        """
        seed = integer(seed, "seed", 0)
        built_in = None if built_in is None else integer(built_in, "built_in", 0)
        prompt = qa.choose_prompt(tokenizer_of(model), prompt)
        with options(probe_device=current.get().probe_device or input_device(model)):
            scorer, excluded = fit_scorer(model, data, prompt, judge, seed, built_in)
        return cls(scorer, prompt, Provenance.of(model, prompt), excluded)

    def score(
        self,
        model: Any,
        questions: Any,
        responses: str | Sequence[str] | None = None,
        *,
        threshold: float | None = None,
        pathway: bool = True,
        generate: Callable[..., Any] | None = None,
        prompt: qa.Prompt | Template | str | None = None,
        judge: "qa.Judge | None" = None,
    ) -> pd.DataFrame:
        """Have the model answer questions, or take given responses, and score each answer.

        Args:
            model: The model that the detector was fitted on.
            questions: One question, a list, or a `DataFrame` or `Dataset` with a `question` column.
                Subjects, spans and responses in a table are used as they are.
            responses: One for each question. Without them, the model answers. If one replaces a
                response in the table, the old response's span, tokens and grade are discarded.
            threshold: A P(correct) from 0 to 1, such as `Abstention.threshold`. It adds the column
                `answered`, which says whether a row reaches it.
            pathway: Whether to run the knockout, and the pass without a row's passage. Without
                them, `p_correct` is read from the passes in which the model answers, and the
                columns `pathway` and `passage_dependence` are empty.
            generate: The `generate` method of the transformers model that you hold, or a `partial`
                of it, to write the responses. It is given `input_ids`, `attention_mask`,
                `max_new_tokens` and `stopping_criteria`. It needs `pathway=False`.
            prompt: The prompt that you expect. The detector always uses its own, and raises an
                error if this one differs.
            judge: As for `fit`.

        Returns:
            Every input row, in order, with `response`, `exact_answer`, `p_correct`, `pathway` and
            the anchors as character spans: `subject_spans`, `relation_spans`,
            `exact_question_spans` and `answer_span`. A row that cannot be scored has no
            `p_correct`, and its reason in `excluded`. So has one whose response says more than its
            exact answer, or whose question is unlike those of the fit. `raw_score` is the score
            before those two checks. With a `context` column, `passage_dependence` is how much the
            passage raises the probability of the exact answer's tokens, on average.

        Raises:
            AnchorlensError: If the model's weights, their processing or the template are not those
                that the detector was fitted with.
        """
        rows = coverage.without_verdicts(question_table(questions, responses))
        # `abstention` gives an infinite threshold when no finite one is safe.
        if threshold is not None and threshold != np.inf:
            threshold = number(threshold, "threshold", 0, 1)
        if prompt is not None and qa.choose_prompt(tokenizer_of(model), prompt) != self.prompt:
            raise AnchorlensError(
                "This detector was fitted under another template. Leave out `prompt` to use its "
                "own, or fit a new detector."
            )
        if generate is not None and (pathway or not callable(generate)):
            raise AnchorlensError("Pass generate=model.generate together with pathway=False.")
        self.provenance.check(model, self.prompt)
        if flag(pathway, "pathway"):
            chunks = answer_in_chunks(model, rows, self.prompt, judge)
        else:
            recorder = self._recorder(generate)
            chunks = answer_in_chunks(model, rows, self.prompt, judge, recorder.terms, recorder)
        table = pd.concat([self._add_scores(*chunk, pathway) for chunk in chunks])
        if "context" in table:
            found = passage_dependence(model, table, self.prompt) if pathway else np.nan
            table["passage_dependence"] = found
        if threshold is not None:
            table["answered"] = table["p_correct"] >= threshold
        table = table.astype(dict.fromkeys(["exact_answer", "pathway"], "string"))
        return table[[*_LEADING_COLUMNS, *table.columns.drop(_LEADING_COLUMNS + _HIDDEN_COLUMNS)]]

    def save(self, folder: str | Path) -> None:
        """Write `detector.json` and `detector.safetensors` into `folder`, replacing any there.

        Raises:
            AnchorlensError: If the folder cannot be written to, or its `detector.json` is
                unreadable or of a newer format.
        """
        settings = {
            "provenance": asdict(self.provenance),
            "prompt": json.loads(self.prompt.to_json()),
            "excluded": dict(self.excluded),
        }
        storage.write(Path(folder).expanduser(), settings, self.scorer.tensors())

    @classmethod
    def load(cls, folder: str | Path) -> "Detector":
        """Returns the detector that `save` wrote into `folder`.

        Raises:
            AnchorlensError: If its files are missing, damaged or of a newer format.
        """
        settings, tensors = storage.read(Path(folder).expanduser())
        try:
            prompt = qa.Prompt.from_json(json.dumps(settings["prompt"]))
            provenance = Provenance(**settings["provenance"])
            return cls(Scorer.from_tensors(tensors), prompt, provenance, settings["excluded"])
        except (LookupError, TypeError) as error:
            raise AnchorlensError(f"The detector in {folder} is incomplete: {error}.") from error

    def _add_scores(
        self, table: pd.DataFrame, found: Mapping[str, Any], pathway: bool
    ) -> pd.DataFrame:
        """`found` holds the usable rows' activations, or without `pathway` a recorder's terms."""
        kept = table["excluded"].isna().to_numpy()
        p_correct = np.full(len(table), np.nan)
        exact, pathways = np.full((2, len(table)), None)
        excluded = table["excluded"].to_numpy(object, copy=True)
        if len(rows := table[kept]):
            if pathway:
                p_correct[kept] = self.scorer.p_correct(rows, found)
            else:
                p_correct[kept] = self.scorer.for_one_pass().combine(rows, found).double().sigmoid()
            if pathway and self.scorer.probes is not None:
                pathways[kept] = np.where(self.scorer.q_anchored(found), Q_ANCHORED, A_ANCHORED)
            if np.isnan(p_correct[kept]).any():
                raise AnchorlensError("Some activations are not finite. Use bfloat16 or float32.")
            spans = zip(rows["response"], rows["answer_span"], strict=True)
            exact[kept] = [response[start:end] for response, (start, end) in spans]
            unfamiliar = coverage.unfamiliar(self.scorer, rows, found)
            excluded[kept] = coverage.withheld(rows, p_correct[kept], unfamiliar)
        covered = pd.isna(excluded)
        pathways[~covered] = None
        return table.assign(
            exact_answer=exact,
            p_correct=np.where(covered, p_correct, np.nan),
            pathway=pathways,
            excluded=pd.Series(excluded, table.index, object),
            raw_score=p_correct,
        )

    def _recorder(self, generate: Callable[..., Any] | None) -> Recorder:
        reads = self.scorer.for_one_pass().weights, self.scorer.familiarity
        return Recorder(*reads) if generate is None else OwnGenerate(*reads, generate)

    def __repr__(self) -> str:
        return f"Detector({self.provenance.model}, {self._pathway})"

    @property
    def _pathway(self) -> str:
        layer = self.scorer.layer
        return "no pathway" if layer is None else f"pathway at layer {layer}"

    def _repr_html_(self) -> str:
        facts = {
            "Detector for": f"{self.provenance.model} ({self.provenance.dtype})",
            "Weights": self.provenance.weights,
            "Template": ("chat: " if self.prompt.template.chat else "") + self.prompt.template.text,
            "Reads": ", ".join(sorted(self.scorer.weights)) + ", log-probabilities",
            "Gives": self._pathway,
            **{f"Left out of the fit: {reason}": n for reason, n in self.excluded.items()},
        }
        cell = '<td style="text-align:left;white-space:pre-wrap">{}</td>'.format
        cells = (cell(escape(name)) + cell(escape(str(value))) for name, value in facts.items())
        rows = "".join(f"<tr>{pair}</tr>" for pair in cells)
        return f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'
