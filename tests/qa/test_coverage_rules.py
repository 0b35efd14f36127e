"""Which responses say no more than their exact answer. Square brackets mark that answer."""

import re

import pytest

from anchorlens.qa.coverage import rules

FRANCE = "What is the capital of France?"
FRUIT = "Which is a fruit?\nA. Carrot\nB. Apple"
NOT_FRUIT = "Which of carrot and apple is not a fruit?"
LARGER = "Which is larger, Paris or Lyon?"

CASES = {
    None: [
        (FRANCE, "[Paris]"),
        (FRANCE, "[Paris, France]."),
        (FRANCE, "Sure! The capital city of France is **[Paris]**."),
        (FRANCE, "I think it's [Paris]. Hope this helps!"),
        (FRANCE, "What is the capital of France? [Paris]."),
        (FRANCE, "[Paris]. France's capital is Paris."),
        (FRANCE, "<answer>[Paris]</answer>"),
        ("In which country is Lima?", "A: Lima is a city in the country of [Peru]."),
        ("Who wrote Emma?", 'The novel "Emma" was written by [Jane Austen].'),
        ("Who directed Jaws?", "The director of Jaws is [Steven Spielberg]."),
        ("Which country borders Portugal?", "Portugal borders [Spain]."),
        ("Which Bond film came out in 1997?", "[Tomorrow Never Dies]"),
        ("Which song did Lily Allen release?", 'It is "[Not Fair]".'),
        ("who sings i can't dance", "I Can't Dance is sung by [Genesis]."),
        ("When was Emma published?", "[December 23, 1815]"),
        ("Which three gases are in air?", "[Nitrogen, oxygen, and argon]"),
        ("Which body runs basketball?", "The [National Basketball Association] (NBA)."),
        ("Is Lima in Chile?", "[No], Lima is not in Chile."),
        ("What is 17 + 25?", "17 plus 25 = [42]"),
        (FRUIT, "B. [Apple]"),
        (NOT_FRUIT, "[Carrot] isn't a fruit."),
        (LARGER, "[Paris] is larger than Lyon."),
    ],
    rules.DENIAL: [
        (FRANCE, "[Paris] is not the capital of France."),
        (FRANCE, "[Not Paris]"),
        (FRANCE, "[PARIS IS NOT IT]"),
        (FRANCE, "[Paris]. No, wait, Lyon."),
        (FRANCE, "~~[Paris]~~"),
        (FRANCE, "[Paris] ≠ the capital"),
        (FRANCE, "Is [Paris] the capital of France?"),
        ("Is Lima in Peru?", "[Yes], Lima is not in Peru."),
        (NOT_FRUIT, "It is not [carrot]."),
    ],
    rules.SEVERAL_ANSWERS: [
        (FRANCE, "[Paris or Lyon]"),
        (FRANCE, "[Lyon/Paris]"),
        (FRANCE, "[Lyon, Nice, Paris]"),
        (LARGER, "[Paris] or Lyon is larger."),
        (LARGER, "Both [Paris] and Lyon are larger."),
    ],
    rules.FURTHER_CLAIM: [
        (FRANCE, "[Paris] is the capital of France. It lies on the Amazon."),
        (FRANCE, "[Paris], a film, is the capital of France."),
        (FRANCE, "[Paris (on the Amazon])"),
        (FRANCE, "[Paris, population ninety million]"),
        (FRANCE, "[Paris]\nFrance is the capital."),
        (FRANCE, "[Paris] used to be the capital of France."),
        (FRANCE, "People think that it is [Paris]."),
        (FRANCE, "[Paris] is the capital of Spain."),
        (FRANCE, "[Paris] n'est pas la capitale."),
        (FRANCE, "[Paris] 不是"),
        (FRANCE, "[Paris] ^ the capital"),
        ("What is the capital of Austria?", "The capital of Australia is [Vienna]."),
        ("Who directed Jaws?", "The author of Jaws is [Steven Spielberg]."),
        ("Who is the author of Emma?", "Emma's composer is [Jane Austen]."),
        ("When did the war end?", "The war ended before [1945]."),
        (FRUIT, "[Apple], and also Carrot"),
    ],
    rules.CHANGED_QUESTION: [
        (FRANCE, "France is the capital of [Paris]."),
        ("In which country is Munich?", "[Germany] is in Munich."),
        ("Who killed Lincoln?", "Lincoln killed [Booth]."),
        ("What is the capital of West Virginia?", "The capital of Virginia is [Charleston]."),
        (NOT_FRUIT, "[Carrot] is a fruit."),
    ],
}


def reason(question, marked, passage=None):
    span = marked.index("["), marked.index("]") - 1
    return rules.uncovered(question, re.sub(r"[\[\]]", "", marked), span, passage)


@pytest.mark.parametrize(
    ("expected", "question", "marked"),
    [(expected, *case) for expected, cases in CASES.items() for case in cases],
)
def test_each_form_gets_its_reason(expected, question, marked):
    assert reason(question, marked) == expected


def test_a_response_may_quote_its_passage_but_not_rearrange_it():
    question = "When did the exchange open?"
    passage = "The exchange opened in 1817 and closed in 1939. The bank closed in 1950."
    assert reason(question, "The exchange opened in [1817] and closed in 1939.", passage) is None
    assert reason(question, "The exchange opened in [1817] and closed in 1950.", passage)


def test_a_passage_inside_the_question_lends_it_no_words():
    question = f"Paris is old. Lyon is warm. Nice is small. Lille is wet. {FRANCE}"
    assert reason(question, "[Paris] is the capital.") is None
    assert reason(question, "[Paris] is the warm capital.") == rules.FURTHER_CLAIM


@pytest.mark.parametrize("response", ["or", "not", "a / b", "is in", "No. No", "x, (", "A"])
def test_any_span_of_any_text_gets_a_verdict(response):
    for question in ("or", "Not?", FRUIT, LARGER):
        for start in range(len(response)):
            verdict = rules.uncovered(question, response, (start, start + 1))
            assert verdict in (None, *rules.REASONS)
