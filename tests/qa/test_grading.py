import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anchorlens import qa

RIGHT = [
    ("The capital is LIMA.", ["Lima"]),
    ("Lodz", ["Łódź"]),
    ("Beatles", ["The Beatles"]),
    ("New York", ["New\xa0York"]),
    ("首都は東京です", ["東京"]),
    ("🦊", ["🦊"]),
    ("the U.S.", ["US"]),
    ("It is in the US.", ["US"]),
    ("Na", ["na"]),
    ("It", ["It"]),
    ("That was The Who.", ["The Who"]),
    ("Vitamin A", ["A"]),
    ("twenty-one", ["21"]),
    ("There are 3.", ["three"]),
    ("1,200", ["1200"]),
    ("two hundred and six", ["206"]),
    ("2.5 million", ["2,500,000"]),
    ("the 16th", ["sixteenth"]),
    ("about $2.2 billion", ["$2.187 billion"]),
    ("Henry the Eighth", ["Henry VIII"]),
    ("July 20, 1969", ["20 July 1969"]),
    ("20 Jul 1969", ["1969-07-20"]),
    ("20 July 1969", ["7/20/1969"]),
    ("In 1969.", ["20 July 1969"]),
    ("Wilhelm Rontgen", ["Wilhelm Conrad Röntgen"]),
    ("It was Shakespeare.", ["William Shakespeare"]),
    ("J. R. R. Tolkien", ["John Ronald Reuel Tolkien"]),
    ("Everest", ["Mount Everest"]),
    ("Tucson", ["Tucson, Arizona"]),
    ("the gallbladder", ["gall bladder"]),
    ("horses", ["Horse"]),
    ("Yes, both are.", ["yes"]),
    ("No, they are not.", ["no"]),
    ("I'm not sure, but I think Lima.", ["Lima"]),
    ("Unknown", ["Unknown"]),
    ("Lima", "Lima"),
]
WRONG = [
    ("Poland", ["pol"]),
    ("banana", ["na"]),
    ("Paris --- France", ["---"]),
    ("anything", [""]),
    ("anything", []),
    ("", ["Lima"]),
    ("It is in Peru.", ["India", "IN"]),
    ("It is not known to us.", ["US"]),
    ("It is Carrie.", ["It"]),
    ("There is no such place.", ["Norway", "NO"]),
    ("A vitamin called C", ["Vitamin A"]),
    ("New Delhi", ["New York"]),
    ("York", ["New York"]),
    ("West Virginia", ["Virginia"]),
    ("South America", ["United States", "America"]),
    ("North Korea", ["South Korea"]),
    ("United States", ["United Kingdom"]),
    ("Australia", ["Austria"]),
    ("Nigeria", ["Niger"]),
    ("Janet Jackson", ["Michael Jackson"]),
    ("Michael Jordan", ["Michael Jackson"]),
    ("John Doe and Jane Smith", ["John Smith"]),
    ("Henry VII", ["Henry VIII"]),
    ("field hockey", ["ice hockey"]),
    ("It is a film.", ["horror film"]),
    ("physicist", ["physician"]),
    ("1970", ["1969"]),
    ("the 1960s", ["1960"]),
    ("19", ["1969"]),
    ("3.5", ["35"]),
    ("5", ["-5"]),
    ("twenty-one", ["one"]),
    ("5 kilometres", ["5 miles"]),
    ("July 21, 1969", ["20 July 1969"]),
    ("June 1969", ["20 July 1969"]),
    ("Yes, there is no difference.", ["no"]),
    ("No.", ["yes"]),
    ("Not true.", ["true"]),
    ("I have no idea.", ["no"]),
    ("I don't know if it is Lima.", ["Lima"]),
    ("It is not Lima.", ["Lima"]),
]


@pytest.mark.parametrize(("response", "aliases"), RIGHT)
def test_accepts(response, aliases):
    assert qa.grade(response, aliases) is True


@pytest.mark.parametrize(("response", "aliases"), WRONG)
def test_rejects(response, aliases):
    assert qa.grade(response, aliases) is False


CAPITAL = "What is the capital of Djibouti?"
CHOICE = "Which is older, Ada Lovelace or Alan Turing?"
SAME = "Are Lima and Cusco in the same country?"


@pytest.mark.parametrize(
    ("question", "response", "gold", "right"),
    [
        (CAPITAL, CAPITAL, "Djibouti", False),
        (CAPITAL, "The capital of Djibouti is Obock.", "Djibouti", False),
        (CAPITAL, "The capital of Djibouti is Djibouti.", "Djibouti", True),
        (CAPITAL, "It is Djibouti.", "Djibouti", True),
        (
            "Who is the father of Tom Reed?",
            "Tom Reed's father is unknown to history.",
            "Al Reed",
            False,
        ),
        ("Who is the father of Tom Reed?", "Tom Reed", "Al Reed", False),
        (CHOICE, CHOICE, "Ada Lovelace", False),
        (CHOICE, "Ada Lovelace is older than Alan Turing.", "Ada Lovelace", True),
        (CHOICE, "Alan Turing is older than Ada Lovelace.", "Ada Lovelace", False),
        (CHOICE, "Of Ada Lovelace and Alan Turing, Turing is older.", "Alan Turing", True),
        (CHOICE, "Of Ada Lovelace and Alan Turing, Turing is older.", "Ada Lovelace", False),
        ("What colour is snow? White, red or blue?", "Snow is white.", "White", True),
        (SAME, SAME, "yes", False),
        (SAME, "Lima and Cusco are in the same country.", "yes", True),
        (SAME, "Lima and Cusco are not in the same country.", "yes", False),
        (SAME, "Lima and Cusco are not in the same country.", "no", True),
    ],
)
def test_only_what_the_response_adds_to_the_question_counts(question, response, gold, right):
    assert qa.grade(response, [gold], question) is right


@pytest.mark.parametrize(
    "response",
    [
        "I don't know",
        "I don’t know.",
        "Sorry, I do not have that information.",
        "I'm not sure.",
        "I'm sorry, but I can't answer that. Please check an atlas.",
        "As an AI, I don't have that record. I can, however, give general information on music.",
        "Unknown.",
        "There is not enough information to say.",
    ],
)
def test_abstentions(response):
    assert qa.is_abstention(response)


@pytest.mark.parametrize(
    "response",
    [
        "Lima",
        "",
        "I Can't Help Myself",
        "The Unknown Soldier",
        "I don't know for sure, but it is Lima.",
        "It is Lima. I don't know its size.",
    ],
)
def test_answers_are_not_abstentions(response):
    assert not qa.is_abstention(response)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.text(), st.text(), st.text())
def test_any_text_can_be_graded(response, alias, question):
    assert qa.grade(response, [alias], question) in (True, False)


@settings(derandomize=True, deadline=None)
@given(st.text("abcdeIÉłø 1.,-'").filter(lambda text: any(map(str.isalnum, text))))
def test_a_gold_answer_is_right(alias):
    assert qa.grade(alias, [alias])
