"""Words with their places in a text, and the forms under which two spellings are one word."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

from anchorlens.tokens.tokenizing import Span


def word_set(words: str) -> frozenset[str]:
    """The words of a list that is written with spaces between them."""
    return frozenset(words.split())


ARTICLES = word_set("a an the")
ASKING = word_set("who whom whose what which when where why how whats whos")
BE = word_set("is are was were be been being am isnt arent wasnt werent")
DO = word_set(
    "do does did dont doesnt didnt can cannot cant could will wont would shall should must might "
    "has have had hasnt havent hadnt"
)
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
FUNCTION_WORDS = frozenset().union(
    ARTICLES, ASKING, BE, DO, PREPOSITIONS, CONJUNCTIONS, PRONOUNS,
    word_set("not no also both any some ever many much such then very just"),
)  # fmt: skip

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
# Letters that Unicode does not take apart into a base and an accent.
_PLAIN = str.maketrans(
    {"ł": "l", "ø": "o", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th", "ħ": "h"}
    | dict.fromkeys("'’ʻʼ,", "")
)


class Word(NamedTuple):
    """A word as typed, its place, and its `fold`."""

    text: str
    start: int
    end: int
    key: str

    @property
    def is_capital(self) -> bool:
        """Whether it has a capital letter, as "Lima" and "iPhone" do."""
        return self.text != self.text.lower()

    @property
    def is_function(self) -> bool:
        """Whether it only holds a sentence together. "US" and "WHO" are names."""
        return self.key in FUNCTION_WORDS and not (len(self.text) > 1 and self.text.isupper())


def split_words(text: str) -> list[Word]:
    """The words of a text. In scripts written without spaces, each character is one."""
    words = [Word(m[0], m.start(), m.end(), fold(m[0])) for m in _WORD.finditer(text)]
    if len(words) > 2 and text.isupper():  # Here "OF" and "IS" are no abbreviations.
        return [word._replace(text=word.text.capitalize()) for word in words]
    return words


def sentence_starts(text: str) -> list[int]:
    """Where each sentence or line of a text starts. The dot of an abbreviation ends none."""
    return [0, *(found.end() for found in _SENTENCE_END.finditer(text.rstrip()))]


_SENTENCE_END = regex.compile(
    r"""(?:[!?]|(?<!(?:^|[\s.])(?:\p{L}|Mrs?|Ms|Dr|St|Mt|Jr|No|vs)|^\d\d?)\.)["”')*]*+\s++
    | \n\s*+""",
    regex.VERBOSE | regex.MULTILINE,
)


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
    return re.sub(r"[\u0300-\u036f]|(?<!\d)\.", "", plain).translate(_PLAIN) or word


def find_phrase(text: str, phrase: str) -> list[Span]:
    """Where a phrase stands as whole words: in its own case if it does, or else in any."""
    if not phrase.strip():
        return []
    body = r"\s+".join(map(re.escape, phrase.split()))
    for flags in (re.NOFLAG, re.IGNORECASE):
        found = [m.span() for m in re.finditer(body, text, flags)]
        if whole := [s for s in found if not _cuts(text, s[0]) and not _cuts(text, s[1])]:
            return whole
    return []


def _cuts(text: str, position: int) -> bool:
    return position > 0 and _INSIDE.match(text, position - 1) is not None


_INSIDE = regex.compile(_LETTER * 2, regex.V1)


def join_spans(text: str, spans: Iterable[Span]) -> list[Span]:
    """Spans in order, made one where no word and no comma stands between them."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and not re.search(r"[\w,;?\"“”()]", text[joined[-1][1] : start]):
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def outside(text: str, spans: Sequence[Span], taken: Sequence[Span]) -> list[Span]:
    """The words within `spans` that no span of `taken` touches."""
    words = [w for w in split_words(text) if touches(w, spans) and not touches(w, taken)]
    return join_spans(text, [(word.start, word.end) for word in words])


def touches(word: Word, spans: Iterable[Span]) -> bool:
    """Whether a word overlaps any of the spans."""
    return any(start < word.end and word.start < end for start, end in spans)
