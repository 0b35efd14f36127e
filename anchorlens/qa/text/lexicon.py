"""The few English words that have to be known to take a question apart without a parser."""

from anchorlens.qa.text.words import FUNCTION_WORDS, word_set

_REGULAR = """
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
_IRREGULAR = """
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
    return [
        verb,
        verb + ("es" if verb.endswith(("s", "sh", "ch")) else "s"),
        verb.rstrip("e") + "ed",
    ]


VERBS = frozenset(
    [*_IRREGULAR.split(), *(form for verb in _REGULAR.split() for form in _inflections(verb))]
)
#: In "the meaning of X" these say what is asked, whereas "the battle of X" is one subject.
RELATIONS = word_set("""
name names meaning definition purpose role function origin source capital author writer singer
director founder owner creator inventor father mother cast population size length location
difference example examples type types kind kinds part parts number amount list form setting theme
cause causes effect effects result importance significance value age date year time idea job goal
goals objective title roles structure width height area position leader members member rulers end
start beginning history nature basis use uses total percentage
""")
#: Alone, these stand for the answer or for the scene, and are not what a question is about.
GENERIC = word_set("""
actor actress person man woman guy girl singer artist artists band player players team teams world
body time name song one people character map
""")
#: These open a question or a request, and so have a capital without being a name.
OPENERS = FUNCTION_WORDS | word_set("""
name list give tell identify complete according approximately roughly originally excluding
including apart besides aside other currently based born located known founded released directed
written starring famous prior throughout today please define describe explain state following first
last most all one two three four five calculate compute solve evaluate simplify convert add
subtract multiply divide
""")
#: Words that may stand in lower case inside a name.
CONNECTORS = word_set("of the and for de la le du da del der van von di al el y a an")
#: Words of a question that only point at its answer.
VAGUE = word_set("name called named known kind type take takes took place get come comes")
#: Words with which a response hands over its answer.
FILLERS = word_set("""
answer called named known located situated found based born commonly generally typically usually
often currently officially approximately actually indeed correct name
""")
