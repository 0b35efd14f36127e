import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anchorlens import AnchorlensError, qa
from anchorlens.qa.spans.entities import best_span, prepare
from anchorlens.qa.spans.subjects import named_spans
from anchorlens.qa.text.words import word_set


def cut(text, spans):
    return [text[start:end] for start, end in spans]


@pytest.mark.parametrize(
    ("question", "subject", "exact"),
    [
        ("What is the capital of Peru?", ["Peru"], ["capital", "Peru"]),
        ("what is the capital of peru", ["peru"], ["capital", "peru"]),
        ("WHAT IS THE CAPITAL OF PERU?", ["PERU"], ["CAPITAL", "PERU"]),
        ("What Is The Capital Of Peru?", ["Peru"], ["Capital", "Peru"]),
        ("Who made Call of Duty 4?", ["Call of Duty 4"], ["made Call of Duty 4"]),
        ('Who wrote "the raven"?', ["the raven"], ["wrote", "the raven"]),
        ("Is Łódź or Kraków larger?", ["Łódź", "Kraków"], ["Łódź", "Kraków larger"]),
        ("when did the berlin wall fall", ["the berlin wall"], ["the berlin wall fall"]),
        ("Which planet has the most moons?", ["moons"], ["planet", "most moons"]),
        ("What is 14 times 15?", ["14", "15"], ["14 times 15"]),
        ("Multiply 3 by 4.5.", ["3", "4.5"], ["Multiply 3", "4.5"]),
        ("What is the square root of 144?", ["144"], ["square root", "144"]),
        ("What is the longest movie from 2003?", ["movie"], ["longest movie", "2003"]),
        ("???", [], []),
    ],
)
def test_question_spans(question, subject, exact):
    (spans,) = qa.question_spans([question])
    assert cut(question, spans["subject"]) == subject
    assert cut(question, spans["exact_question"]) == exact


SHORT_WORDS = st.sampled_from(
    sorted(word_set("who what is did of the in a and Peru I 3 sang , ? ' \" - 東"))
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text() | st.lists(SHORT_WORDS).map(" ".join))
def test_the_subject_lies_within_the_exact_question(question):
    (spans,) = qa.question_spans([question])
    subject, exact = ({i for span in spans[name] for i in range(*span)} for name in spans)
    assert subject <= exact <= set(range(len(question)))


@pytest.mark.parametrize(
    ("question", "subject", "relation", "start", "asked"),
    [
        ("Who was the producer of e?", "e", "producer", 24, ["producer"]),
        ("Who was the director of Who?", "Who", "director", 24, ["director"]),
        ("Who is the author of author?", "author", "author", 21, ["author"]),
        ("What is the capital of 東京?", "東京", "capital", 23, ["capital"]),
        ("What color is 🦊?", "🦊", "color", 14, ["color"]),
        ("In what city was Nan born?", "Nan", "place of birth", 17, ["city", "born"]),
        ("What is Lima the capital of?", "Lima", "capital of", 8, ["capital of"]),
        ("What is Al Li's occupation?", "Al Li", None, 8, ["occupation"]),
    ],
)
def test_a_given_subject_and_relation_are_found(question, subject, relation, start, asked):
    subject_spans, relation_spans = named_spans(question, subject, relation)
    assert subject_spans == [(start, start + len(subject))]
    assert cut(question, relation_spans) == asked


@pytest.mark.parametrize(
    ("question", "response", "entity"),
    [
        ("What is the capital of Peru?", " Lima.", "Lima"),
        ("What is the capital of Peru?", "It is Lima.", "Lima"),
        ("What is the capital of Peru?", "The capital of Peru is **Lima**.", "Lima"),
        ("What is the capital of Mexico?", "The capital of Mexico is Mexico City.", "Mexico City"),
        ("Who wrote Hamlet?", "William Shakespeare wrote Hamlet.", "William Shakespeare"),
        ("When did it land?", "It did land on July 20, 1969.", "July 20, 1969"),
        ("What was the price?", "The price was $5.", "$5"),
        ("Is Lima in Peru?", "Yes, Lima is the capital of that country.", "Yes"),
        ("What is the lowest reading?", "It is –8.", "–8"),
        ("Tia has 8 figs and eats 4. How many are left?", "The answer is 4.", "4"),
        ("Tia has 8 figs and eats 3. How many are left?", "8 - 3 = 5, of the 8.", "5"),
        ("Ana Reis built it in Porto. Who built it?", "It was built by Ana Reis.", "Ana Reis"),
        ("What is it?", "a string instrument", "string instrument"),
        ("In which country is Kanpur?", "Kanpur, India", "India"),
        ("In which country is Goes?", "Goes in the Netherlands", "Netherlands"),
        ("Which film has wind?", "Gone with the Wind", "Gone with the Wind"),
        ("Where is it?", "東京", "東京"),
    ],
)
def test_plain_answers_need_no_model(no_reader, question, response, entity):
    assert cut(response, qa.answer_spans([question], [response])) == [entity]


def test_no_words_and_abstentions_have_no_span(no_reader):
    assert qa.answer_spans(["Who?"] * 3, ["", "...", "I don't know."]) == [None] * 3


def test_unequal_lists_are_refused():
    with pytest.raises(AnchorlensError, match="as many responses"):
        qa.answer_spans(["Who?"], [])


def test_a_word_of_the_question_loses_to_a_new_name_that_the_reader_rates_lower():
    text = "Rome was founded, they tell us, by King Romulus."
    question, response = prepare("Who founded Rome?", text)
    logits = np.array([{"Rome": 3.0, "Romulus": 2.0}.get(w.text, 0.0) for w in response.words])
    span = best_span(question, response, [word.span for word in response.words], logits, logits)
    assert cut(text, [span]) == ["King Romulus"]


@pytest.mark.slow
def test_the_reader_finds_answers_whatever_the_batch():
    questions = ["Who painted the Mona Lisa?", "When did the wall fall?"]
    responses = [
        "The famous portrait was painted by Leonardo da Vinci in Florence around 1503.",
        "After weeks of protest in Leipzig, it fell in 1989. " + "Crowds cheered. " * 200,
    ]
    spans = qa.answer_spans(questions, responses)
    assert [r[a:b] for r, (a, b) in zip(responses, spans, strict=True)] == [
        "Leonardo da Vinci",
        "1989",
    ]
    assert qa.answer_spans(questions[:1], responses[:1]) == spans[:1]
