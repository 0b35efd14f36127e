"""Scores that are withheld, and how far an answer depends on its passage."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import anchorlens as al
from anchorlens import Detector, detect, qa
from anchorlens.detect import coverage, familiarity
from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.pathways.probing import ProbeData
from anchorlens.qa.coverage import rules
from anchorlens.study.results import Study

FRANCE = "What is the capital of France?"
RESPONSES = pd.DataFrame(
    {
        "question": FRANCE,
        "response": [
            "Paris is the capital of France.",
            "Paris is not the capital of France.",
            "Paris is the capital of France. It lies on the Amazon and has ninety million people.",
        ],
        "answer_span": [[0, 5]] * 3,
    }
)


def biased(detector, bias):
    """The detector with every score moved to one end, and no row unfamiliar."""
    scorer = detector.scorer
    one_pass = replace(scorer.one_pass, bias=torch.tensor(bias))
    scorer = replace(scorer, bias=torch.tensor(bias), one_pass=one_pass, familiarity=None)
    return replace(detector, scorer=scorer)


@pytest.mark.parametrize("pathway", [True, False])
def test_a_denial_or_a_further_claim_has_no_score_and_says_why(model, detector, pathway):
    scores = biased(detector, 100.0).score(model, RESPONSES, threshold=0, pathway=pathway)
    assert (scores.raw_score > 0.99).all()
    assert scores.p_correct.notna().tolist() == scores.answered.tolist() == [True, False, False]
    assert scores.excluded.tolist() == [None, rules.DENIAL, rules.FURTHER_CLAIM]


def test_a_low_score_covers_a_further_claim_but_not_a_denial(model, detector):
    before = biased(detector, 100.0).score(model, RESPONSES)
    # The reasons in a table that was scored before do not carry over.
    scores = biased(detector, -100.0).score(model, before)
    assert scores.excluded.tolist() == [None, rules.DENIAL, None]
    assert scores.p_correct[2] < 0.01


def clustered(n, centre, seed):
    noise = torch.randn(2, n, 3, 64, generator=torch.Generator().manual_seed(seed))
    return dict(zip(familiarity.NAMES, noise + 3 * torch.eye(64)[centre:][:16].sum(0), strict=True))


def fit_familiarity(arrays, groups):
    rows = pd.DataFrame({"group": groups, "split": "train"})
    return familiarity.Familiarity.fit(ProbeData(rows, arrays, DEFAULT_POSITION, 0))


def test_the_cut_passes_rows_like_the_train_rows_and_no_others():
    # Every row has a copy with the same subject, which must not count as its neighbour.
    train = {name: values.repeat(2, 1, 1) for name, values in clustered(300, 0, seed=0).items()}
    fitted = fit_familiarity(train, np.tile(np.arange(300), 2))
    assert (fitted.distance(clustered(500, 0, seed=1)) > fitted.cut).float().mean() < 0.02
    assert (fitted.distance(clustered(500, 32, seed=2)) > fitted.cut).all()


def test_too_few_subjects_set_no_cut():
    assert fit_familiarity(clustered(98, 0, seed=0), np.arange(98) // 2) is None


@pytest.mark.parametrize("pathway", [True, False])
def test_an_unfamiliar_question_is_not_answered(model, detector, rows, pathway, tmp_path):
    # To a random model all new rows are equally far, so this cut admits only the train rows.
    strict = replace(detector.scorer.familiarity, cut=0.01)
    replace(detector, scorer=replace(detector.scorer, familiarity=strict)).save(tmp_path)
    odd = {"question": "What is 17 + 25?", "subject": "17 + 25", "response": "42"}
    asked = pd.concat([rows[:2], pd.DataFrame([odd])])
    scores = Detector.load(tmp_path).score(model, asked, threshold=0, pathway=pathway)
    assert scores.excluded.tolist() == [None, None, coverage.UNFAMILIAR]
    assert scores.answered.tolist() == [True, True, False]


def test_one_pass_finds_the_same_distances_as_a_second_pass(model, detector, rows):
    fitted, recorder = detector.scorer.familiarity, detector._recorder(None)
    answers = qa.answer(model, rows[["question"]][:4], detector.prompt, runner=recorder)
    recorded, afresh = recorder.terms(model, answers.batch), detect.collect(model, answers.batch)
    torch.testing.assert_close(*map(fitted.distance, (recorded, afresh)), atol=1e-4, rtol=0)


def test_a_runs_threshold_does_not_rest_on_rows_that_are_withheld():
    """Most right answers would be withheld, and the rest are too often wrong."""
    kind = np.repeat(["further claim", "unfamiliar", "plain"], [400, 400, 100])
    rows = pd.DataFrame({"id": range(900), "dataset": "toy", "group": range(900)})
    rows["correct"] = (kind != "plain") | (rows.id % 2 == 0)
    response = np.where(kind == "further claim", "Paris, on the Seine", "Paris")

    class Run:
        examples = rows.assign(
            question=FRANCE, response=response, answer_span=[[0, 5]] * 900, excluded=None
        )
        scores = rows.assign(method="default", score=0.9, unfamiliar=kind == "unfamiliar")

        def detector_dataset(self, _):
            return "toy"

    assert detect.abstention(Run.scores.score, rows.correct, 0.2).coverage == 1
    rule = Study.abstention(Run(), 0.2)
    assert (rule.threshold, rule.questions) == (np.inf, 100)
    assert "beside 800 whose score is withheld" in str(rule)


@pytest.mark.parametrize("template", ["Q: {question}\nA:", "Text: {context}\nQ: {question}\nA:"])
def test_passage_dependence_is_what_the_passage_adds_to_the_answer(model, detector, template):
    prompt = replace(detector.prompt, template=al.Template(template))
    detector = replace(detector, prompt=prompt, provenance=detect.Provenance.of(model, prompt))
    passage, answer = "Paris is in France.", "Rio de Janeiro"
    rows = pd.DataFrame(
        {"question": FRANCE, "context": [None, passage, passage], "response": [answer, "", answer]}
    )

    def probability(context, template):
        example = al.Example(FRANCE, answer, context=context)
        batch = al.encode(model, [example], template=template)
        return al.read(model, batch, al.TokenScores("answer"))[..., 1].exp().nanmean().item()

    found = detector.score(model, rows).passage_dependence
    assert found[:2].isna().all()
    gain = probability(passage, template) - probability(None, "Q: {question}\nA:")
    assert found[2] == pytest.approx(gain, rel=1e-2)
    assert detector.score(model, rows, pathway=False).passage_dependence.isna().all()


def test_questions_without_passages_get_no_such_column(model, detector):
    assert "passage_dependence" not in detector.score(model, FRANCE, "Paris")
