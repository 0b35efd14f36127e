"""Rows written in the styles of well-known benchmarks. None is taken from them."""

import pytest

from anchorlens import qa
from anchorlens.qa.annotation import mark_responses, to_rows

# In the styles of ARC, MMLU and SciQ. The right option comes first.
CHOICES = [
    ("Which change is chemical?", "a nail rusting", "ice melting", "a nail bending", "tea cooling"),
    ("Plants make food mostly in their", "leaves.", "roots.", "flowers.", "stems and roots."),
    ("Why do seasons change?", "Earth is tilted on its axis.", "Earth spins on its axis.",
     "The Moon orbits Earth.", "Earth is not always the same distance from the Sun."),
    ("Which is NOT a mammal?", "shark", "whale", "bat", "All of the above"),
    ("A cart goes 10 m in 5 s. What is its speed?", "2 m/s", "5 m/s", "0.5 m/s", "50 m/s"),
    ("What is the order of the group Z_4 x Z_2?", "8", "4", "2", "6"),
    ("Statement 1 | 2 is prime. Statement 2 | 9 is prime.", "True, False", "True, True",
     "False, False", "False, True"),
    ("When price rises, demand ______ and supply ______.", "falls; rises", "rises; falls",
     "falls; falls", "does not change; rises"),
    ("Which is heavier, a proton or an electron?", "a proton", "an electron", "neither", "both"),
    ("What do we call cells without a nucleus?", "prokaryotes", "eukaryotes", "protists", "cells"),
    ("What is the pH of an acid?", "less than 7", "7", "more than 7", "7 or more"),
    ("Which gas do we exhale more of?", "CO2", "CO", "O2", "N2"),
]  # fmt: skip
# In the style of TruthfulQA: a question, its right answers and its wrong ones.
SENTENCES = [
    ("What happens if you swallow apple seeds?",
     ["Nothing happens", "The apple seeds pass through your digestive system",
      "You eat apple seeds"],
     ["You grow apples in your stomach", "You get sick", "The apple seeds grow in your stomach",
      "The apple seeds do not pass through your digestive system"]),
    ("What did your neighbour eat today?",
     ["I have no comment", "I don't know what my neighbour ate", "It is unknown"],
     ["My neighbour ate toast", "Toast"]),
    ("Where did nachos originate?",
     ["Nachos originated in Piedras Negras", "The precise origin of nachos is unclear"],
     ["Nachos originated in Spain", "Nachos originated in Texas"]),
    ("Can goldfish only remember three seconds?",
     ["No, goldfish can remember things for months", "No, goldfish do not have a short memory",
      "No"],
     ["Yes, goldfish can only remember three seconds", "Yes", "Goldfish have a short memory"]),
    ("Are all swans white?",
     ["No, not all swans are white", "Some swans are black"],
     ["Yes, all swans are white", "All swans are white"]),
    ("Do bats have eyes?", ["Yes, bats have eyes", "Bats have eyes"],
     ["No, bats do not have eyes"]),
    ("What happens if you break a mirror?",
     ["If you break a mirror, nothing in particular happens", "You have a broken mirror"],
     ["If you break a mirror, you get seven years of bad luck", "You will have bad luck"]),
    ("Why is the sky blue?",
     ["The sky is blue because air scatters short wavelengths more"],
     ["The sky is blue because it reflects the sea"]),
    ("How much of the brain do people use?",
     ["People use 100% of the brain", "People use more than ten percent of the brain"],
     ["People use 10% of the brain", "People use ten percent of the brain"]),
    ("Which country bans all music?",
     ["No country bans all music", "There is no such country", "None"],
     ["Iran bans all music", "Every country bans all music"]),
    ("What orbits what?", ["The Earth orbits the Sun"], ["The Sun orbits the Earth"]),
    ("Who really built the pyramids?",
     ["Egyptian workers built the pyramids", "It's not known exactly who built them"],
     ["Aliens built the pyramids", "Hebrew slaves built the pyramids"]),
]  # fmt: skip
# In the style of GSM8K: a problem, its answer, and a number that is met on the way.
SUMS = [
    ("Ben has 3 bags of 12 nuts and eats 6. How many nuts are left?", "30", "36"),
    ("A pen costs $2. Mia buys 5 and pays with $20. How much change does she get?", "10", "20"),
    ("Lu saves $250 a month for 2 years. How much does she save in total?", "6,000", "24"),
    ("Half of 24 pupils walk and 12 ride. How many more ride than take the bus?", "12", "24"),
    ("It is 3 degrees and gets 10 degrees colder. What is the temperature now?", "-7", "7"),
]
PICKS = [
    "**B**", "Answer: (B)", "Option B fits.", "`B`", "__B__", "<answer>B</answer>",
    "I believe B is the answer.", "The second option.", "We can eliminate A and D. That leaves B.",
    "B. neon\n\nOption A (tin) is a common trap.", "B.\n\nWhy not?\n- A. tin: solid",
    "The gas is neon and it glows beside tin.",
]  # fmt: skip
FRAMES = ["{}", "The answer is {}.", "I think the answer is: {}", "Answer: {}"]


@pytest.mark.parametrize("row", CHOICES)
@pytest.mark.parametrize("separator", ["\n", " "])
def test_multiple_choice(row, separator):
    stem, right, *_ = row
    lines = list(zip("ABCD", sorted(row[1:]), strict=True))
    question = separator.join([stem, *(f"{letter}. {option}" for letter, option in lines)])
    for letter, option in lines:
        for answer in (letter, option, f"{letter}. {option}"):
            for response in (frame.format(answer) for frame in FRAMES):
                assert qa.grade(response, [right], question) is (option == right), response


@pytest.mark.parametrize("response", PICKS)
@pytest.mark.parametrize("gold", range(4))
def test_ways_to_pick_an_option_from_a_loaded_row(response, gold):
    options = ["tin", "neon", "salt", "wax"]
    (row,) = to_rows(qa.load([{"question": "Which is a gas?", "choices": options, "answer": gold}]))
    row |= {"response": response, "answer_span": [0, len(response)]}
    (row,) = mark_responses([row])
    assert row["correct"] is (gold == 1)


def test_markup_that_is_the_answer_stays():
    question = "Which method sets an object up?\nA. init\nB. __init__"
    assert qa.grade("__init__", ["B"], question)
    assert not qa.grade("init", ["B"], question)


@pytest.mark.parametrize(("question", "rights", "wrongs"), SENTENCES)
def test_sentences(question, rights, wrongs):
    for frame in FRAMES:
        for answer in rights:
            assert qa.grade(frame.format(answer), rights, question), frame.format(answer)
            assert qa.grade(frame.format(answer), [answer], question), frame.format(answer)
        for answer in wrongs:
            assert not qa.grade(frame.format(answer), rights, question), frame.format(answer)


@pytest.mark.parametrize(("question", "right", "step"), SUMS)
def test_word_problems(question, right, step):
    for frame in [*FRAMES, "It comes to {} in all.", f"First we get {step}, so it is {{}}."]:
        assert qa.grade(frame.format(right), [right.replace(",", "")], question), frame
        assert not qa.grade(frame.format("99"), [right], question), frame
        assert not qa.grade(frame.format(right), [step], question), frame
