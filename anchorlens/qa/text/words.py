"""Splitting a text into words and sentences, and the forms under which words are compared."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex
import snowballstemmer

from anchorlens.tokens.spans import Span


def word_set(words: str) -> frozenset[str]:
    """The words of a list that is written with spaces between them."""
    return frozenset(words.split())


ARTICLES = word_set("a an the")
WH_WORDS = word_set("who whom whose what which when where why how whats whos")
BE = word_set("is are was were be been being am isnt arent wasnt werent")
DO = word_set(
    "do does did dont doesnt didnt can cannot cant could will wont would shall should must might "
    "has have had hasnt havent hadnt"
)
AUXILIARIES = BE | DO
PREPOSITIONS = word_set(
    "of in on at to for from by with as about into onto over under after before during between "
    "through against among around within without near since until upon across along behind than "
    "per via off out up down"
)
CONJUNCTIONS = word_set("and or but nor if that while because although whether so")
PRONOUNS = word_set(
    "i me my you your he him his she her it its we us our they them their this these those "
    "there here"
)
STOPWORDS = frozenset().union(
    ARTICLES, WH_WORDS, AUXILIARIES, PREPOSITIONS, CONJUNCTIONS, PRONOUNS,
    word_set("not no also both any some ever many much such then very just"),
)  # fmt: skip
_MONTHS = "january february march april may june july august september october november december"
MONTHS = _MONTHS.split()
# Abbreviations and variant spellings, each with the word that it is compared as.
_VARIANTS = {month[:3]: month for month in MONTHS} | {
    "sept": "september", "st": "saint", "mt": "mount", "dr": "doctor", "jr": "junior",
    "jnr": "junior", "ltd": "limited", "ave": "avenue",
    "bce": "bc", "ce": "ad", "km": "kilometer", "kilometre": "kilometer", "metre": "meter",
    "ft": "feet", "foot": "feet", "kg": "kilogram", "lb": "pound", "lbs": "pound",
    "ml": "milliliter", "mg": "milligram", "mm": "millimeter",
    "hr": "hour", "hrs": "hour", "yr": "year", "yrs": "year", "cm": "centimeter",
    "centimetre": "centimeter", "litre": "liter", "colour": "color", "centre": "center",
    "grey": "gray", "vapour": "vapor", "sulphur": "sulfur", "aluminium": "aluminum",
    "northwestern": "northwest", "northeastern": "northeast", "southwestern": "southwest",
    "southeastern": "southeast",
}  # fmt: skip

# Scripts that are written without spaces.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]"
_WORD = regex.compile(
    rf"""(?:\p{{L}}\.){{2,}}+(?:\p{{L}}(?!{_LETTER}))?   # U.S.A.
    | \p{{L}}\.\p{{L}}(?!{_LETTER})                      # U.S
    | (?<![/\w])\d{{1,3}}+[/⁄]\d{{1,3}}+(?:st|nd|rd|th)?(?![/\w]|[.,]\d)   # 3/4
    | \d\d?:\d\d?(?!\d) | (?<![\w.)\]"”])\.\d++            # 3:30 and .5
    | \d++(?:,\d{{3}}(?!\d))*+(?:\.\d+)?[{_LETTER}--[¼-¾⅐-⅞]]*+(?:['’]s\b)?   # 1,200.5 and 21st
    | {_LETTER}++(?:['’]{_LETTER}++)*+(?:\+\+|\#(?!\w))?   # O'Neill's and C++
    | [{_UNSPACED}\p{{Emoji_Presentation}}]""",
    regex.VERBOSE | regex.V1,
)
_TWO_LETTERS = regex.compile(_LETTER * 2, regex.V1)
_SENTENCE_END = regex.compile(
    r"""(?:[!?]|(?<!(?:^|[\s.])(?:\p{L}|Mrs?|Ms|Dr|St|Mt|Jr|No|vs)|^\d\d?)\.)["”')*]*+\s++
    | \n\s*+""",
    regex.VERBOSE | regex.MULTILINE,
)
# Letters that Unicode does not take apart into a base and an accent.
_PLAIN_LETTERS = str.maketrans(
    {"ł": "l", "ø": "o", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th", "ħ": "h"}
    | dict.fromkeys("'’ʻʼ,", "")
)
# Words this short are often abbreviations, such as "CDs" and "SOS", so they keep their endings.
_MAX_UNSTEMMED = 3
# Smaller numbers are far more often counts than years, and larger ones are not dates yet.
_MIN_YEAR, _MAX_YEAR = 100, 2200


class Word(NamedTuple):
    """One word of a text. After `normalize`, a number of several words is one word too.

    Attributes:
        text: The word as it was typed. For a number of several words, the first of them.
        start: The offset of its first character.
        end: The offset after its last character.
        folded: Its `fold`, by which it is looked up in lists of words.
        key: What two words must share to be equal. It starts as `folded`, and `normalize` makes
            it the stem of a word or the digits of a number.
        value: The value of a number, which `normalize` fills in.
    """

    text: str
    start: int
    end: int
    folded: str
    key: str
    value: float | None = None

    @property
    def span(self) -> Span:
        """Its start and end."""
        return self.start, self.end

    @property
    def has_capital(self) -> bool:
        """Whether it has a capital letter, as "Lima" and "iPhone" do."""
        return self.text != self.text.lower()

    @property
    def is_stopword(self) -> bool:
        """Whether it only holds a sentence together. "US" and "WHO" are names."""
        return self.folded in STOPWORDS and not (len(self.text) > 1 and self.text.isupper())

    @property
    def is_possessive(self) -> bool:
        """Whether it ends as "Peru's" does."""
        return self.text.endswith(("'s", "’s"))

    @property
    def is_number(self) -> bool:
        """Whether it has a value."""
        return self.value is not None

    @property
    def is_year(self) -> bool:
        """Whether it is a number that could be a year."""
        return self.value is not None and _MIN_YEAR < self.value < _MAX_YEAR and self.text.isdigit()


def split_words(text: str) -> list[Word]:
    """The words of a text. In scripts written without spaces, each character is one."""
    words = [Word(m[0], m.start(), m.end(), key := fold(m[0]), key) for m in _WORD.finditer(text)]
    # In a sentence that is all in capitals, "OF" and "IS" are not abbreviations.
    if len(words) > 2 and text.isupper():
        return [word._replace(text=word.text.capitalize()) for word in words]
    return words


def sentence_starts(text: str) -> list[int]:
    """Where each sentence or line of a text starts. The dot of an abbreviation ends none."""
    return [0, *(found.end() for found in _SENTENCE_END.finditer(text.rstrip()))]


def has_words(text: str) -> bool:
    """Whether a text is more than punctuation."""
    return _WORD.search(text) is not None


@lru_cache(maxsize=2**16)
def fold(word: str) -> str:
    """A word without case, accents, possessive, or the dots of an abbreviation."""
    if word.isascii() and word.isalnum():
        return word.lower()
    plain = re.sub(r"(?<=[^\d])['’]s$", "", unicodedata.normalize("NFKD", word).casefold())
    plain = re.sub(r"^(?=\.\d)", "0", plain.removesuffix(":00"))
    return re.sub(r"[\u0300-\u036f]|(?<!\d)\.", "", plain).translate(_PLAIN_LETTERS) or word


@lru_cache(maxsize=2**16)
def stem(folded: str) -> str:
    """A folded word without its ending, so that plurals and tenses match."""
    singular = folded.removesuffix("s") if len(folded) > _MAX_UNSTEMMED + 1 else folded
    word = _VARIANTS.get(folded) or _VARIANTS.get(singular) or folded
    if word in MONTHS or len(word) <= _MAX_UNSTEMMED:
        return word
    return snowballstemmer.stemmer("english").stemWord(word)


def stem_set(words: str) -> frozenset[str]:
    """The stems of the words of a list that is written with spaces between them."""
    return frozenset(map(stem, words.split()))


def find_phrase(text: str, phrase: str) -> list[Span]:
    """Where a phrase stands as whole words. Case is ignored only if there is no exact match."""
    if not phrase.strip():
        return []
    pattern = r"\s+".join(map(re.escape, phrase.split()))
    for flags in (re.NOFLAG, re.IGNORECASE):
        spans = [found.span() for found in re.finditer(pattern, text, flags)]
        if whole := [span for span in spans if not _cuts_word(text, span)]:
            return whole
    return []


def _cuts_word(text: str, span: Span) -> bool:
    return any(edge > 0 and _TWO_LETTERS.match(text, edge - 1) for edge in span)


def join_spans(text: str, spans: Iterable[Span]) -> list[Span]:
    """Sort spans, and merge those that have no word, comma, quote or bracket between them."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and not re.search(r"[\w,;?\"“”()]", text[joined[-1][1] : start]):
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def outside(text: str, spans: Sequence[Span], taken: Sequence[Span]) -> list[Span]:
    """The words within `spans` that overlap no span of `taken`."""
    inside = [word.span for word in split_words(text) if overlaps(word.span, spans)]
    return join_spans(text, [span for span in inside if not overlaps(span, taken)])


def overlaps(span: Span, others: Iterable[Span]) -> bool:
    """Whether a span shares a character with any of the others."""
    return any(start < span[1] and span[0] < end for start, end in others)
