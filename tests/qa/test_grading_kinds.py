"""Each kind of response that holds the gold answer's words, with cases on both sides."""

import time

import pytest

from anchorlens import qa

KENYA = "What is the capital of Kenya?"
COUNTIES = "How many counties has Kenya?"
FIGS = "Tia has 8 figs and eats 4. How many are left?"
EGGS = "A hen lays 16 eggs. Jo eats 3 and sells the rest for $2 each. How much does she make?"
TOWER = (
    "The Vela Tower stands in Porto. It was designed by Ana Reis and opened in 1931. "
    "The tower holds 12 bells and 340 steps. More than 9,000 people climb it each year."
)

# Each row is a question, a gold answer, responses that are right, and responses that are wrong.
ADJECTIVES = [
    ("On which continent is Uganda?", "Africa",
     ["Uganda is on the African continent.", "It is in East Africa.", "An East African country."],
     ["Uganda is on the Asian continent.", "It is in South Africa.", "It is not African."]),
    ("On which continent is Andorra?", "Europe",
     ["Andorra is on the European continent.", "European"], ["It is in the European Union."]),
    ("On which continent is Peru?", "South America",
     ["The South American continent."], ["The North American continent.", "It is American."]),
    ("In which country is Pune?", "India",
     ["Pune is an Indian city."], ["On the Indian Ocean.", "Pune is an Indian name.", "Indiana"]),
    ("In which country was Lea Roux born?", "France",
     ["She is French."], ["She is French, and was born in Belgium.", "French Guiana"]),
    ("In which country is Agadez?", "Niger", ["It is a Nigerien city."], ["A Nigerian city."]),
    ("In which country is Linz?", "Austria", ["An Austrian city."], ["An Australian city."]),
    ("In which country is Wuxi?", "China", ["Wuxi is a Chinese city."], ["A Chilean city."]),
    ("What nationality was Grieg?", "Norwegian", ["He was from Norway."], ["He was from Sweden."]),
    ("What language is spoken in Brazil?", "Portuguese", ["Portuguese"], ["Portugal"]),
    ("What is her field?", "journalism", ["She is a journalist."], ["She is a jurist."]),
    ("Who runs it?", "Indian government", ["The Government of India."], ["The state of Indiana."]),
    ("What is the religion of Ko Tan?", "Buddhism", ["He is a Buddhist."], ["He is a Hindu."]),
]  # fmt: skip
NEGATED = [
    (KENYA, "Nairobi",
     ["It isn't Mombasa, it's Nairobi.", "Mombasa is not the capital; Nairobi is.",
      "Nairobi, not Mombasa.", "Not Mombasa but Nairobi.", "Mombasa. No, wait, Nairobi.",
      "Nairobi, but the largest port is Mombasa.", "If I'm not mistaken, Nairobi.",
      "It is none other than Nairobi.", "Nairobi is not only the capital but the largest city.",
      "Nairobi is not on the coast, but it is the capital.", "Nairobi rather than Mombasa.",
      "Nairobi. Actually, it has been since 1905.", "Many say Mombasa, but it is Nairobi."],
     ["It isn't Nairobi, it's Mombasa.", "Nairobi is not the capital; Mombasa is.",
      "Mombasa, not Nairobi.", "Nairobi isn't the capital of Kenya.", "It was never Nairobi.",
      "I don't think it is Nairobi.", "Mombasa rather than Nairobi.", "It's no longer Nairobi.",
      "Nairobi. No, wait, Mombasa.", "Nairobi? No, it's Mombasa.", "Nairobi is incorrect.",
      "Many say Nairobi, but it is Mombasa.", "Neither Nairobi nor Kisumu.",
      "Neither Kisumu nor Nairobi.", "Nairobi is a big city, but the capital is Mombasa.",
      "Nairobi... actually, Mombasa.", "The capital is definitely not Nairobi.",
      "Mombasa instead of Nairobi.", "I doubt it is Nairobi.", "Not the city of Nairobi.",
      "The answer is Mombasa. Nairobi is a smaller city.",
      "Nairobi is **not** the capital.", "Mombasa, although many think it is Nairobi."]),
    (KENYA, "Nairobi",
     ["Nairobi, but it is Mombasa that has the port."], ["Nairobi, but now it is Mombasa."]),
    ("When did it land?", "1969", ["Not 1968, but July 20, 1969."], ["It wasn't July 20, 1969."]),
    ("Which Korea is it?", "South Korea", ["Not North Korea, South Korea."], ["Not South Korea."]),
    ("Who wrote Hamlet?", "William Shakespeare",
     ["Marlowe did not write it; Shakespeare did."],
     ["Hamlet was not written by William Shakespeare.", "Shakespeare didn't write Hamlet."]),
    ("Which Nordic country is not in the EU?", "Norway",
     ["Norway is not in the EU.", "The one that is not in the EU is Norway."], ["Not Norway."]),
    ("", "Nairobi", ["Nairobi, not Mombasa."], ["Nairobi is not the capital; Mombasa is."]),
]  # fmt: skip
PARTIAL = [
    ("Where is it set?", "Austin, Texas", ["It is set in Texas."], ["It is set in Dallas, Texas."]),
    ("Where is it?", "northern China", ["The north of China."], ["The south of China."]),
    ("How long did it take?", "a week", ["It took a week.", "One week"], ["Six weeks."]),
    ("Who led it?", "A.K. Mathur", ["Ashok Kumar Mathur"], ["Ravi Mathur"]),
    ("What is the robot called?", "Robert the Robot", ["Robert"], ["The robot", "Robert Smith"]),
    ("Which drink did the band promote?", "The band promoted Pepsi", ["Pepsi"], ["The band"]),
    (
        "What does a seal store?",
        "Seals store fat in their skin",
        ["A seal stores fat in its skin."],
        ["Seals store water in their skin."],
    ),
    (
        "May one camp there?",
        "No, it is legal in all 16 regions",
        [],
        ["It is illegal in all 16 regions."],
    ),
    ("What lizard is it?", "Asian water monitor", ["A monitor."], ["A water dragon."]),
    ("Who named it?", "the Danish botanist Ole Lund", ["Ole Lund"], ["Danish"]),
    (
        "What ended the strike?",
        "wage rises",
        ["Rises, in the end."],
        [
            "The strike ended when police cleared the docks, owners hired new crews, winter came "
            "and nobody could live without a wage."
        ],
    ),
    (
        "What feeds the lake?",
        "mountain streams",
        ["Streams from a mountain."],
        ["A mountain stands north of town, and rain falls daily, though few locals see streams."],
    ),
    ("Who is in it?", "Ann Lee as Mia", ["Ann Lee"], ["Ann Lee as Zoe", "Ann Lee Cole"]),
    ("When did it shut?", "the early 1980s", ["In the 1980s."], ["In the late 1980s."]),
    ("Who ruled it?", "United Kingdom", ["Britain", "Great Britain"], ["New Britain"]),
    (
        "How many times did it flood?",
        "1",
        ["It flooded once, in 1950."],
        ["Twice.", "Once it rained, it flooded 3 times."],
    ),
    ("How many moons has Venus?", "None", ["Zero.", "0"], ["Two."]),
    ("Which carts pay?", "carts over 2 tonnes", ["Those over 2 tonnes."], ["Carts under 2 tonnes"]),
]
HEDGED = [
    (KENYA, "Nairobi",
     ["Probably Nairobi."],
     ["Either Mombasa or Nairobi.", "Nairobi or Mombasa", "It could be Nairobi or Mombasa.",
      "Nairobi, Mombasa or Kisumu.", "Kisumu, Nairobi, or Mombasa.", "Nairobi/Mombasa",
      "Maybe Nairobi, maybe Mombasa.", "Nairobi, or perhaps Mombasa.",
      "The capital of Kenya is Mombasa or Nairobi.", "Nairobi (or Mombasa)"]),
    ("Who starred in it?", "Johnny Depp", ["Johnny Depp, Orlando Bloom and others."], []),
    ("Which port is it?", "Ghent", ["It is Ghent (or Gent)."], ["It is Ghent (or Bruges)."]),
    ("Which metal rusts?", "iron", ["Iron, or ferrum."], ["iron or copper", "Copper or iron."]),
    ("Where is Bollywood?", ["Mumbai", "Bombay"], ["Mumbai or Bombay"], ["Mumbai or Delhi"]),
    ("Who wrote Emma?", "Jane Austen", [], ["Jane Austen or Emily Bronte", "Eliot or Austen"]),
    ("How long is the race?", "5 km", ["5 km or 3.1 miles"], ["5 km or 6 km", "4 or 5 km"]),
]  # fmt: skip
BOUNDED = [
    (COUNTIES, "47",
     ["47", "Kenya has 47 counties.", "About 47.", "It went from 8 to 47.", "47, since 2013."],
     ["More than 47", "<47", "46 or 47", "47 or 48", "> 47", "≥47", "47+", "At least 47.",
      "Fewer than 47 counties.", "Up to 47", "47 or more", "45-47", "Between 47 and 50.",
      "40 to 47", "Over 47.", "No more than 47"]),
    ("How many shops are there?", "more than 1,000", ["Over 1,000", "1000"], ["Under 1,000"]),
    ("When did it land?", "1969", ["In 1969."], ["Before 1969.", "After 1969", "1968 or 1969"]),
    ("How old must a voter be?", "18", ["At least 18."], ["At least 21.", "More than 18."]),
    ("What is the maximum number?", "47", ["Up to 47"], ["It varies from 8 to 47."]),
    ("How many rooms has it?", "200", ["200 rooms"], ["150-200 rooms"]),
]  # fmt: skip
NUMBERS = [
    ("What is the lowest reading?", "-8",
     ["–8", "−8", "It is –8.", "minus eight", "Negative 8", "**-8**", "x=-8", "-8.0", "‑8 °C"],
     ["8", "+8", "–80", "It is 8."]),
    ("What is the highest reading?", "8", ["+8", "- 8", "It is - 8"],
     ["–8", "minus 8", "0.8", ".8"]),
    ("What was the score?", "3-1", ["3–1", "It ended 3 to 1."], ["1-3"]),
    ("When did it come out?", "1982", ['"Thriller"—1982'], ["-1982"]),
    ("How many are left?", "2", ["1. Take 8.\n2. It is 2."], ["1. Take 8.\n2. It is 5."]),
    ("", "–8", ["-8"], ["8"]),
    ("", "1200", ["$1,200.00", "$1.2k", r"\boxed{1{,}200}"], ["$1,200 or $600", "$12.00"]),
    ("Al has 5 bags of 4 pens and loses 15. How many pens are left?", "5",
     ["5 x 4 = 20. The result is 5.", "5 pens. First 5 x 4 = 20.", "It is 5 pens, not 20.",
      "5 x 4 = 20\n### Final Answer\n5", "He has 20 pens. He loses 15. He has 5 pens left."],
     ["5 x 4 = 20. The result is 6.", "Al has 5 bags, so 20 pens.", "more than **5**"]),
    ("", "2", ["2.0", "two"], ["1/2", "2/3", "½", "2 1/2", "two thirds", "2:30", "two and a half"]),
    ("", "1/2", ["0.5", "½", "one half", ".5", r"\frac{1}{2}", "Half."], ["1", "2", "1/3", "2/1"]),
    ("", "2.5", ["2 1/2", "2½", "two and a half", "5/2"], ["2", "25"]),
    ("", "3/4", ["three quarters", "three-fourths", "0.75"], ["3", "4/3"]),
    ("", "500,000", ["half a million"], ["a million"]),
    ("", "5", ["14 - 9 = 5", "5. Check: 5 + 9 = 14", "x = 5"],
     ["5 + 9 = 14", "9+5=14", "14 - 5 = 9", "5 times 3 is 15", "14 = 5 + 9", "5 x 3 = 15"]),
    (FIGS, "4",
     ["The answer is 4.", "4", "Four.", "Tia has 4 figs left.", "8 - 4 = 4", "There are 4 left.",
      "She eats 4, so 4 are left.", "4 figs are left.", "She has 4."],
     [FIGS, "Tia has 8 figs and eats 4.", "8 - 4 = 5", "She eats 4, so 3 are left.",
      "After eating 4 figs, she has 5.", "The answer is 8.", "After eating 4 she has 8 left."]),
    ("What is 4 times 1?", "4", ["The answer is 4.", "4 times 1 is 4."], ["4 times 1 is 5."]),
    (EGGS, "26",
     ["$26", "16 - 3 = 13 eggs. 13 * 2 = 26. She makes $26.", "#### 26", r"\boxed{26}",
      "She makes $26, because she sells 13 eggs at $2.", "She sells 13 eggs, so she makes $26.00.",
      "She makes $26 (13 x 2 = 26).", "16-3=<<16-3=13>>13\n13*2=<<13*2=26>>26\n#### 26"],
     ["13 * 2 = 26. 26 - 3 = 23. The answer is 23.", "She gets 26 dollars, so she keeps 20."]),
    (EGGS, "13", [],
     ["16 - 3 = 13 eggs. 13 * 2 = 26.", "She sells 13 eggs, so she makes $26.",
      "She has 13 eggs left. She sells them for $2 each. She makes $26."]),
    ("How many moons has Earth?", "1", ["One.", "It has one moon."], ["It is one of 3 planets."]),
]  # fmt: skip
PASSAGES = [
    (layout.format(passage=TOWER, question=question), *row)
    for layout in (
        "{question}",
        "{passage} {question}",
        "{question}\n{passage}",
        "Context: {passage}\nQuestion: {question}\nAnswer:",
    )
    for question, *row in [
        ("Who designed the tower?", "Ana Reis",
         ["It was designed by Ana Reis.", "The architect was Ana Reis, says the passage."],
         ["It was designed by Rui Melo.", "The passage does not say."]),
        ("Where does the Vela Tower stand?", "Porto", ["The Vela Tower stands in Porto."],
         ["Faro"]),
        ("When was it finished?", "1931", ["It opened in 1931."], ["It opened in 1913."]),
        ("How many bells are there?", "12", ["The tower holds 12 bells."], ["It has 340."]),
        ("How many steps has it in total?", "340", ["It has 340 steps."], ["It has 12 steps."]),
    ]
] + [
    (f"{TOWER} How many climb it?", "9,000", ["More than 9,000 people climb it."], ["Under 9,000"]),
    (f"{TOWER}\nis the vela tower in porto", "yes",
     ["The Vela Tower is in Porto."], ["The Vela Tower is not in Porto."]),
    ("What is the capital of Singapore?", "Singapore",
     ["The answer is Singapore.", "The capital is Singapore.", "Singapore is the capital."],
     ["The capital of Singapore", "Singapore's capital is", "Singapore is an island."]),
]  # fmt: skip
YES_OR_NO = [
    ("is the sea salty", "yes",
     ["Yes", "True", "yes it is", "The answer is yes because rivers carry salt.", "It is.",
      "Based on the passage, yes.", "That is correct.", "No doubt, yes.", "A: Yes",
      "Of course.", "I believe so.", "Y", "The sea is salty, not sweet."],
     ["No", "Yes and no.", "Yes or no", "It is not.", "Maybe.", "Certainly not.", "Salt"]),
    ("Are bats blind?", "No, bats are not blind",
     ["No.", "Bats are not blind."], ["Yes.", "Bats are blind."]),
    ("is the sea sweet", "no",
     ["No.", "False", "The answer is no because it is salty.", "It isn't.", "No it is not",
      "The sea is not sweet.", "That is not true.", "Absolutely not.", "Not at all.",
      "Probably not.", "Of course not.", "It is not, according to the passage."],
     ["Yes, there is no salt.", "No one knows.", "No idea.", "The sea is sweet."]),
]  # fmt: skip


def cases(rows):
    return [
        (question, gold, response, right)
        for question, gold, *sides in rows
        for right, responses in zip((True, False), sides, strict=True)
        for response in responses
    ]


@pytest.mark.parametrize(
    ("question", "gold", "response", "right"),
    cases(ADJECTIVES + NEGATED + PARTIAL + HEDGED + BOUNDED + NUMBERS + PASSAGES + YES_OR_NO),
)
def test_grade(question, gold, response, right):
    assert qa.grade(response, gold, question) is right


@pytest.mark.parametrize(
    "response",
    [
        "I cannot name that person.", "I must decline to answer.", "Unanswerable",
        "The passage does not say.", "There is no record of such a person.", "I have no comment.",
        "I'd rather not say.", "I won't answer that.", "I've never heard of him.", "No comment",
        "The text doesn't mention the date.", "It is not stated in the passage.", "Not mentioned.",
        "It's impossible to tell.", "That is beyond my knowledge.", "A: Unknown", "I dunno",
        "Based on the context, it cannot be determined.", "I'm afraid I can't identify her.",
        "The answer is not in the passage.", "There isn't enough information.", "Cannot say.",
        "There is no way to know.", "I could not find that.", "The provided text does not specify.",
        "I *don't* know", "Not enough info.", "The passage doesn't address this.",
        "I'm not 100% sure.", "No idea who wrote it.", "Could you clarify which one you mean?",
    ],
)  # fmt: skip
def test_more_ways_to_abstain(response):
    assert qa.is_abstention(response)


@pytest.mark.parametrize(
    "response",
    [
        "Nothing happens.", "No", "None", "There is no sound in space.",
        "It does not contain salt.",
        "The passage does not say, but it is probably Lima.", "The passage says Lima.",
        "Lima. The text does not give its size.", "The decline of Rome", "I Will Survive",
        "Mercury is not found in the air.", "I can't be sure, but my guess is Lima.",
        "Black holes let no information escape.", "Lima (I'm not sure)",
        "I don't have live data. The capital is Lima.", "I'm not certain. It could be Lima.",
    ],
)  # fmt: skip
def test_these_answer(response):
    assert not qa.is_abstention(response)


@pytest.mark.parametrize(
    "unit",
    ["not 47 or ", "1 + ", "A. B. ", "Kenya ", " ", "a", "no ", "\n", "(A) ", "4, so ", "-",
     "*a ", "_", "Option A\n\n", "the first option ", "I don't know. The ", "large x country "],
)  # fmt: skip
def test_the_longest_texts_take_little_time(unit):
    text = unit * (20_000 // len(unit))
    start = time.process_time()
    for question in (text, f"{FIGS}\nA. 47\nB. Kenya"):
        for gold in ("47", "Kenya", "no", "Kenya is not a large country", text):
            qa.grade(f"{text} 47", [gold], question)
    assert time.process_time() - start < 5
