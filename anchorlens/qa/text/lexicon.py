"""The lists of English words that stand in for a tagger and a parser.

Look up `Word.folded` in a `word_set`, and `Word.key` in a `stem_set`.
"""

from anchorlens.qa.text.words import STOPWORDS, stem_set, word_set

_REGULAR_VERBS = """
accept act add adopt affect air allow announce appear apply appoint approve arrive ask attack
attend belong believe call carry cause celebrate change compose conduct connect consider consist
contain control cover create cross decide declare defeat define depend derive describe design
destroy determine develop die differ direct discover divide earn elect end enter establish exist
explain film finish flow follow form found gain happen help host include introduce invade invent
join kill land last launch learn live locate look marry mean move name need occur open operate
originate own paint pass pay perform play premiere produce propose provide publish reach receive
record refer regulate release remain replace represent require retire return rule save say score
serve sign start stay stop support travel try turn use visit voice want work
"""
_IRREGULAR_VERBS = """
beat become becomes became begin begins began begun bring brings brought build builds built buy
bought born break broke broken choose chose chosen come comes came coming draw drew drawn drive
drove eat eats ate fall falls fell fight fought find finds fly flew get gets got getting give
gives gave given go goes went gone going grow grows grew grown hold holds held keep kept know
knew known laid lead leads led leave leaves left lie lies lose loses lost make makes made meant
meet meets met paid put ran run runs said see saw seen sell sold send sent set shot sing sings
sang sung sit speak spoke spoken stand stands starred starring take takes took taken teach taught
tell told think wear wore win wins won write writes wrote written
"""


def _inflections(verb: str) -> list[str]:
    if verb.endswith("y") and verb[-2] not in "aeiou":
        return [verb, verb[:-1] + "ies", verb[:-1] + "ied"]
    ending = "es" if verb.endswith(("s", "sh", "ch")) else "s"
    return [verb, verb + ending, verb.rstrip("e") + "ed"]


VERBS = word_set(_IRREGULAR_VERBS).union(*map(_inflections, _REGULAR_VERBS.split()))
#: In "the meaning of X" these say what is asked, whereas "the battle of X" is one subject.
RELATION_NOUNS = word_set("""
name names meaning definition purpose role function origin source capital author writer singer
director founder owner creator inventor father mother cast population size length location
difference example examples type types kind kinds part parts number amount list form setting theme
cause causes effect effects result importance significance value age date year time idea job goal
goals objective title roles structure width height area position leader members member rulers end
start beginning history nature basis use uses total percentage
""")
#: Alone, these nouns stand in for the answer or set the scene. They are not a question's subject.
PLACEHOLDER_NOUNS = word_set("""
actor actress person man woman guy girl singer artist artists band player players team teams world
body time name song one people character map
""")
#: These open a question or a request, and so have a capital without being a name.
SENTENCE_OPENERS = STOPWORDS | word_set("""
name list give tell identify complete according approximately roughly originally excluding
including apart besides aside other currently based born located known founded released directed
written starring famous prior throughout today please define describe explain state following first
last most all one two three four five calculate compute solve evaluate simplify convert add
subtract multiply divide
""")
#: Words that may stand in lower case inside a name.
NAME_CONNECTORS = word_set("of the and for de la le du da del der van von di al el y a an")
#: Words of a question that say nothing about the relation, as in "What is X called?".
VAGUE_WORDS = word_set("name called named known kind type take takes took place get come comes")
#: Words that a response puts around its answer, and that an answer span leaves out.
SPAN_FILLERS = word_set("""
answer called named known located situated found based born commonly generally typically usually
often currently officially approximately actually indeed correct name
""")
#: Words that a response may put around any answer, so that they never give another answer.
ANSWER_FILLERS = stem_set("""
answer correct right final called named known located situated found based actually indeed think
believe say said would probably likely clearly simply definitely certainly according passage text
context states question itself name option choice best therefore thus hence sure fact well okay ok
im id thats result really
""")
#: Words beside a number or date that a response need not repeat.
APPROXIMATORS = stem_set("approximately roughly nearly almost circa c early late mid least more ad")
#: The "Mount" of "Mount Everest". A name is the same without these, and none is a name alone.
ENTITY_TYPES = stem_set("""
mount lake river sea ocean island isle mountain city town county state province republic kingdom
empire university college company corporation inc ltd club fc team party church language desert
award district region station stadium airport hotel
""")
#: The same, with the titles of people.
TITLES = ENTITY_TYPES | stem_set("""
sir dame lord lady mr mrs ms doctor professor president king queen prince princess emperor pope
general captain justice senator governor prime minister junior sr
""")
#: Alone, these say too little to stand for "horror film" or "punk rock".
BROAD_NOUNS = TITLES | stem_set("""
film movie music song album novel fiction literature game series show television tv video genre
style rock pop metal sport player person people group system type form name year day time area
part place country world religion
""")
#: With one of these, a name is another name: West Virginia is not Virginia.
NAME_QUALIFIERS = stem_set("north south east west northern new equatorial latin central united")
