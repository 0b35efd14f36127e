"""Matching by word overlap: the gold answer's words in another order, or enough of them.

A gold answer is a name, a description or a sentence, and each kind has its own rule. In each rule
`match` has the indices of the gold words that were found, and `missing` has the other gold words.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, product

from anchorlens.qa.grading.names import derived_positions, is_in_other_name
from anchorlens.qa.text.lexicon import BROAD_NOUNS, ENTITY_TYPES, NAME_QUALIFIERS
from anchorlens.qa.text.normalization import LEFT, NEGATION, PREFIX_LETTERS, RIGHT, Text, keys_of
from anchorlens.qa.text.words import Word, stem

# Recall is the share of the gold answer's words that a response has.
_MIN_RECALL = 1 / 3  # Below this, too little of the answer is there.
_HALF_RECALL = 0.5  # This is enough, unless other words take the place of the rest.
_HIGH_RECALL = 0.6  # This is enough even then.
_SENTENCE_RECALL = 0.75  # A reworded sentence needs more, since one word can change its claim.
# With at most this many more new words than a gold sentence, a response is a rewording of it.
_MAX_REWORDING_EXTRA = 2
# Among more new words than this, one word of a description may be there by chance.
_MAX_AROUND_ONE_WORD = 8
# With more other words than this between them, the words of a description belong to other things.
_MAX_BETWEEN = 6
# These two bound the work on a long response that holds the gold answer's words many times.
_MAX_CANDIDATES, _MAX_CLUSTERS = 64, 4
# Two forms of a long word may differ in their last letters, as "mitochondrion" and "-dria" do.
_ENDING_LETTERS = 2
# Shorter words are not antonyms, as the "it" of "unit" shows.
_MIN_ANTONYM_LETTERS = 4
_ANTONYM_PREFIXES = ("un", "in", "il", "im", "ir", "non", "dis")


def overlap_matches(
    response: Text, gold: Text, question: Text, partial: bool
) -> Iterator[list[int]]:
    """The words of a name in another order, or enough words of a description or a sentence."""
    if len(gold.words) == 1 and gold.words[0].key in response.positions:
        return  # The exact match has decided.
    distinct = {word.key: word for word in gold.content}.values()
    positions = {word: _find_word(response, word) for word in distinct}
    absent = [word for word in distinct if not positions[word]]
    if len(absent) == len(distinct):
        return
    if len(absent) == 1:
        positions[absent[0]] = derived_positions(response, absent[0])
    is_name = all(word.has_capital or word.is_number for word in gold.content)
    if is_name:
        covers = _covers_name
    else:
        covers = _covers_sentence if gold.is_sentence else _covers_description
    for candidate in islice(_candidates(response, positions, partial), _MAX_CANDIDATES):
        match, missing = list(candidate.values()), [w for w in distinct if w not in candidate]
        if any(word.is_number and word.key not in question.positions for word in missing):
            continue
        if not is_name and (_is_swapped(response, gold, match) or _has_antonym(response, missing)):
            continue
        if covers(response, gold, question, match, missing):
            yield match


def _find_word(response: Text, gold: Word) -> list[int]:
    """Where a gold word stands, or else another form of it that stemming does not reach."""
    if gold.key in response.positions or len(gold.key) < PREFIX_LETTERS or gold.is_number:
        return response.positions.get(gold.key, [])
    found = []
    for i in response.prefix_positions.get(gold.key[:PREFIX_LETTERS], []):
        word = response.words[i]
        root = max(len(word.key), len(gold.key)) - _ENDING_LETTERS
        # Two names that are so alike are often different places.
        if word.key[:root] == gold.key[:root] and not (word.has_capital and gold.has_capital):
            found.append(i)
    return found


def _candidates(
    response: Text, positions: dict[Word, list[int]], partial: bool
) -> Iterator[dict[Word, int]]:
    """All of the gold answer's words from anywhere, or some of them from one sentence."""
    if all(positions.values()):
        yield {word: found[0] for word, found in positions.items()}
        # A word's first place may be in some other name, so try the places that lie together.
        for centre in min(positions.values(), key=len)[:_MAX_CLUSTERS]:
            yield {w: min(found, key=lambda i: abs(i - centre)) for w, found in positions.items()}
    if partial:
        hits = sorted((i, word) for word, found in positions.items() for i in found)
        for _, sentence in groupby(hits, key=lambda hit: response.sentence_of[hit[0]]):
            first = {word: i for i, word in reversed(list(sentence))}
            yield {word: first[word] for word in positions if word in first}


def _covers_name(
    response: Text, gold: Text, question: Text, match: list[int], missing: list[Word]
) -> bool:
    """Whether a response has the words of a name, and none is part of some other name."""
    if len(gold.numbers) == len(gold.words) and "," not in gold.text:
        return match == sorted(match)  # A score of 3-1 is not 1-3.
    for i, side in product(match, (LEFT, RIGHT)):
        if is_in_other_name(response, i, side, gold):
            # If the question asks for rivers, "the Cheyenne River" is the "Cheyenne".
            other = response.words[i + side].key
            if other not in ENTITY_TYPES or other not in question.positions:
                return False
    if not missing:
        return True
    if not NAME_QUALIFIERS.isdisjoint(keys_of(missing)):
        return False
    # The question may supply the rest: asked for a robot, "Robert" is "Robert the Robot".
    has_new_name = question.lacks_any(response.words[i] for i in match if response.is_name(i))
    if has_new_name and keys_of(missing) <= question.positions.keys():
        return True
    # Two or more words of a longer name are enough, if the response says nothing else.
    return _count_specific(response, match) > 1 and len(match) == len(response.content)


def _covers_description(
    response: Text, gold: Text, question: Text, match: list[int], missing: list[Word]
) -> bool:
    """Whether a response has enough words of a description, beyond those of the question."""
    is_scattered = max(match) - min(match) + 1 - len(gold.words) > _MAX_BETWEEN
    if is_scattered or any(word.key in ("no", "not") for word in missing):
        return False
    new = [i for i in match if question.lacks(response.words[i])]
    extra = {i for i, w in enumerate(response.words) if gold.lacks(w) and question.lacks(w)}
    misses_name = gold.content[-1] in missing and gold.content[-1].has_capital
    needs_all = gold.is_negated or "and" in gold.positions or misses_name
    if not needs_all and not extra and _count_specific(response, new):
        return True  # "Python" is only less exact than "Indian rock python".
    recall = _new_word_recall(gold, question, missing)
    substitutes = _substitutes(response, gold, question, match)
    if recall < _MIN_RECALL or (recall <= _HALF_RECALL and substitutes):
        return False
    if recall < 1 and len(new) == 1:  # A lone word may be there by chance, or in another phrase.
        neighbours = {new[0] + side for side in (LEFT, RIGHT) if response.adjacent(new[0], side)}
        if neighbours & extra or len(extra) > _MAX_AROUND_ONE_WORD:
            return False
    expected = _directions(missing)
    given = _directions(response.words_around(min(match), max(match), before=3, after=1))
    if expected and given and expected.isdisjoint(given):  # Southern China is not northern China.
        return False
    # Asked which drink a band promoted, "Pepsi" is all of "The band promoted Pepsi".
    is_complete = not missing or (recall == 1 and not substitutes)
    return is_complete or _has_enough(response, gold, question, match)


def _covers_sentence(
    response: Text, gold: Text, question: Text, match: list[int], missing: list[Word]
) -> bool:
    """Whether a response says what a gold sentence adds to the question, and nothing against it."""
    start = bisect_left(response.sentence_of, response.sentence_of[min(match)])
    stop = bisect_right(response.sentence_of, response.sentence_of[max(match)])
    # A negation must be close to the match to count against it, as in "does not really pass".
    near = response.words[start if gold.is_negated else max(min(match) - 2, start) : max(match) + 2]
    is_negated = NEGATION.search(response.text, near[0].start, near[-1].end) is not None
    if is_negated != gold.is_negated:
        return False
    if any(key in gold.positions and key not in response.positions for key in ("more", "less")):
        return False
    recall = _new_word_recall(gold, question, missing)
    if recall == 1:
        return True
    has_enough = _has_enough(response, gold, question, match)
    if not question.lacks_any(filter(gold.lacks, response.words[start:stop])):  # It adds nothing.
        return recall >= _HALF_RECALL and (bool(question.words) or has_enough)
    n_new, n_gold = (sum(map(question.lacks, text.words)) for text in (response, gold))
    if n_new <= n_gold + _MAX_REWORDING_EXTRA:
        return recall >= _SENTENCE_RECALL and not _substitutes(response, gold, question, match)
    return recall >= _MIN_RECALL and has_enough


def _new_word_recall(gold: Text, question: Text, missing: list[Word]) -> float:
    """The recall of the words that the gold answer adds to the question."""
    new = keys_of(filter(question.lacks, gold.content)) or keys_of(gold.content)
    return len(new - keys_of(missing)) / len(new)


def _has_enough(response: Text, gold: Text, question: Text, match: list[int]) -> bool:
    """Whether most gold words are there, or else half of them or three, with no substitute."""
    n_specific, recall = _count_specific(response, match), len(match) / len(keys_of(gold.content))
    if n_specific > 1 and (recall >= _HIGH_RECALL or len(match) == len(response.content)):
        return True
    has_some = n_specific > 2 or (n_specific > 0 and recall >= _HALF_RECALL)
    return has_some and not _substitutes(response, gold, question, match)


def _count_specific(response: Text, indices: list[int]) -> int:
    words = (response.words[i] for i in indices)
    return sum(word.key not in BROAD_NOUNS and not word.is_number for word in words)


def _substitutes(response: Text, gold: Text, question: Text, match: list[int]) -> bool:
    """Whether the response has "field hockey" where the gold answer has "ice hockey"."""
    for i, side in product(match, (LEFT, RIGHT)):
        if (given := response.adjacent(i, side)) and given.key not in question.positions:
            for j in gold.positions.get(response.words[i].key, []):
                if (expected := gold.adjacent(j, side)) and expected.key not in response.positions:
                    return True
    return False


def _is_swapped(response: Text, gold: Text, match: list[int]) -> bool:
    """Whether two words have changed places around a verb, as in "The Sun orbits the Earth"."""
    given = [word.key for word in response.words[min(match) : max(match) + 1]]
    expected = [word.key for word in gold.words]
    if len(given) != len(expected) or set(given) != set(expected):
        return False
    moved = [i for i, key in enumerate(expected) if key != given[i]]
    return len(moved) == 2 and not set(expected[moved[0] + 1 : moved[1]]) <= {"and", "or", "is"}


def _has_antonym(response: Text, missing: list[Word]) -> bool:
    """Whether a response has "illegal" for the gold answer's "legal", or the reverse."""
    return any(
        len(antonym) >= _MIN_ANTONYM_LETTERS and stem(antonym) in response.positions
        for word, prefix in product(missing, _ANTONYM_PREFIXES)
        for antonym in (prefix + word.folded, word.folded.removeprefix(prefix))
    )


def _directions(words: Iterable[Word]) -> set[str]:
    return {way for word in words for way in ("north", "south", "east", "west") if way in word.key}
