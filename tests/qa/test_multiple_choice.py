import pytest

from anchorlens import qa
from anchorlens.qa.spans.subjects import named_spans
from anchorlens.qa.text.questions import parse_question

STEM = "Which metal is liquid?"
METAL = f"{STEM}\nA. Iron\nB. Mercury\nC. Tin"
LAYOUTS = [
    METAL,
    f"{METAL}\nAnswer:",
    f"{STEM} A. Iron B. Mercury C. Tin",
    f"{STEM} (A) Iron (B) Mercury (C) Tin",
    f"{STEM} a) Iron, b) Mercury, or c) Tin",
    f"{STEM}\nOptions:\nA: Iron\nB: Mercury\nC: Tin",
]
RIGHT = [
    "B", "b", "B.", "(B)", "**B**", "B. Mercury", "B) Mercury", "mercury", "The answer is B.",
    "The answer is Mercury.", "Option B", "Mercury (B)", "A: B", "A: Mercury", "B is correct.",
    "A liquid metal is mercury.", "B, because iron is solid.", "Not A but B.", "I would say B",
    "Iron is solid, so the answer is B.", "B. Mercury. Iron and tin are solid.", "It's B, not C.",
    "Mercury is liquid, while iron is solid.", "A is wrong. B is right.", "A. No, wait, B.",
    "Iron is solid and mercury is liquid.", "Answer: B", r"\boxed{B}", "B Mercury",
    "I'm not sure, but I think B.", "Mercury, which melts at -39 C.",
]  # fmt: skip
WRONG = [
    "A", "a", "C.", "D", "Iron", "A. Iron", "A. Mercury", "B. Iron", "A or B", "B and C", "B, C",
    "Iron and mercury", "Either mercury or tin.", "Not B.", "It isn't mercury, it's tin.",
    "The answer is A.", "The answer is A because mercury is a gas.", "Vitamin B", "Gold", "",
    "I don't know.", "A. Iron\nB. Mercury\nC. Tin", "Mercury is not liquid; tin is.", METAL,
    "B. Actually, the answer is C.", "Mercury is liquid and tin is liquid.",
]  # fmt: skip


@pytest.mark.parametrize("question", LAYOUTS)
def test_options_are_read_however_they_are_typed(question):
    parsed = parse_question(question)
    assert (parsed.stem, parsed.options) == (STEM, ("Iron", "Mercury", "Tin"))


@pytest.mark.parametrize(
    "question",
    [
        "Who is A. B. de Villiers?",
        "Did A. Lincoln meet B. Franklin?",
        "Carrots hold vitamin A. Meat holds vitamin B. Which is in carrots?",
        "A: Hello.\nB: Go away.\nWho is rude?",
    ],
)
def test_initials_and_speakers_are_not_options(question):
    assert parse_question(question).options == ()


@pytest.mark.parametrize("response", RIGHT + WRONG)
def test_a_letter_or_the_text_counts(response):
    grades = {qa.grade(response, [gold], q) for q in LAYOUTS for gold in ("Mercury", "B", "(b)")}
    assert grades == {response in RIGHT}


@pytest.mark.parametrize(
    ("response", "right"),
    [("A", True), ("A.", True), ("a", True), ("The answer is A", True), ("A is right.", True),
     ("A because it rusts", True), ("A metal.", False), ("It is a metal.", False), ("A: C", False),
     ("A good choice is tin.", False)],
)  # fmt: skip
def test_the_article_is_not_the_letter(response, right):
    assert qa.grade(response, ["Iron"], METAL.replace("is liquid", "rusts")) is right


@pytest.mark.parametrize(
    "options",
    [
        ["carbon", "carbon dioxide", "carbon monoxide", "solid carbon dioxide"],
        ["I only", "II only", "I and II", "I, II and III"],
        ["Iron", "Tin", "Both A and B", "None of the above"],
        ["5", "-5", "5.5", "1/5", "55", "5%"],
        ["x > 5", "x < 5", "x = 5", "x + 5"],
        ["TT", "Tt", "tt"],
        ["True, True", "True, False", "False, True", "False, False"],
        ["Vitamin B", "Vitamin A", "Vitamin D", "Vitamin C"],
        ["It rises.", "It does not rise.", "It rises, then falls.", "Cannot be determined"],
        ["Yes", "No", "Unknown", "Not enough information", "I don't know"],
        ["The Sun orbits the Earth.", "The Earth orbits the Sun."],
        ["a cell", "cells", "a cell wall"],
        ["2 + 2", "2 x 3", "1 or 2", "0, 1"],
    ],
)
def test_options_that_overlap_are_told_apart(options):
    lines = [f"{letter}. {option}" for letter, option in zip("ABCDEF", options, strict=False)]
    question = "\n".join(["Which is it?", *lines])
    for line, option in zip(lines, options, strict=True):
        for response in (option, line, line[0], f"The answer is {option}.", f"I pick {line}"):
            assert [o for o in options if qa.grade(response, [o], question)] == [option], response
            assert not qa.is_abstention(response, question)


def test_an_option_that_is_a_letter_is_read_as_text_unless_it_has_a_label():
    question = "Which blood group has both antigens?\nA. B\nB. AB\nC. A"
    assert [qa.grade(r, ["AB"], question) for r in ("AB", "B. AB", "B", "A. B")] == [1, 1, 0, 0]
    assert [qa.grade(r, ["A"], question) for r in ("A", "C", "C. A", "A. B")] == [1, 1, 1, 0]


def test_a_shorter_form_of_one_option_counts():
    question = "Who wrote Emma?\nA. Jane Austen\nB. Emily Bronte\nC. Anne Bronte"
    assert qa.grade("Austen", ["Jane Austen"], question)
    assert not qa.grade("Bronte", ["Anne Bronte"], question)


def test_numbers_of_the_stem_and_of_the_working_are_not_picks():
    question = "Tia has 8 figs and eats 3. How many are left?\nA. 3\nB. 5\nC. 8"
    for response in ("8 - 3 = 5", "She eats 3 of 8, so 5 are left.", "five"):
        assert [gold for gold in "358" if qa.grade(response, [gold], question)] == ["5"]


def test_declining_is_an_abstention_unless_it_is_an_option():
    assert qa.is_abstention("Unknown", METAL)
    assert qa.is_abstention("I don't know if it is B.", METAL)
    assert not qa.is_abstention("Unknown", f"{METAL}\nD. Unknown")


@pytest.mark.parametrize("question", LAYOUTS)
def test_the_subject_and_relation_come_from_the_stem(question):
    assert qa.question_spans([question]) == qa.question_spans([STEM])
    assert named_spans(question, "metal", None) == named_spans(STEM, "metal", None)
    assert named_spans(question, "Mercury", None)[0] == []


@pytest.mark.parametrize(
    ("response", "answer"),
    [("A", "A"), (" B.", "B"), ("B. Mercury", "Mercury"), ("The answer is C.", "C"),
     ("A liquid metal is mercury.", "mercury"), ("Iron is solid, so the answer is (B).", "B"),
     ("A: C", "C"), ("It is unknown.", "unknown"), ("Gold", "Gold")],
)  # fmt: skip
def test_the_answer_span_is_the_letter_or_the_option(no_reader, response, answer):
    ((start, end),) = qa.answer_spans([f"{METAL}\nD. Unknown"], [response])
    assert response[start:end] == answer
