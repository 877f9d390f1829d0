"""Tell whether a part of a reference names what the whole does: "Curie" does, and "University" does not."""

import re

from rlvr.rewards.verifiers.units import SCALES

MAX_NAME_WORDS = 4
"""A longer reference is not taken for a person's name."""


def _word_set(text: str) -> frozenset[str]:
    """Split a list of words."""
    return frozenset(text.split())


FILLERS = _word_set("of in on at to for by and or is was it with from de")
"""Words that earn no partial credit by themselves."""

# Words for a kind of thing. They may be left out, and name nothing by themselves.
_KINDS = _word_set(
    "academy agency air airlines airport album area army association avenue award awards band bank battle "
    "bay beach board book bridge building canal castle cathedral center centre championship channel church "
    "city club coast college committee company corporation council county court cup department desert "
    "district dynasty empire entertainment falls fc festival film football force forest foundation games "
    "group gulf high highway hospital hotel house inc institute international island islands jr kingdom lake "
    "language league library ltd magazine ministry mount mountain mountains museum music national navy "
    "network news ocean office palace park party peninsula people pictures press prize province railway "
    "records region republic revolution river road school sea season series service show society square "
    "stadium state station street studios system team theater theatre times tower town treaty union "
    "university valley village war world"
)
# Words that name nothing by themselves, but without which it is something else: "York" is not "New York".
_QUALIFIERS = _word_set(
    "new old north south east west northern southern eastern western central upper lower great little united "
    "first second third saint st san santa los las not no non day hall hill king prince queen"
).union(SCALES)
_TITLES = _word_set("dr emperor general king lord mr mrs president prince princess professor queen sir")
_NUMBER = re.compile(r"\d|^[ivx]+$")
_INITIAL = re.compile(r"(?<![\w.])[A-Z]\. ")
_MONTHS = _word_set(
    "january february march april may june july august september october november december "
    "jan feb mar apr jun jul aug sep sept oct nov dec"
)


def is_short_form(part: list[str], whole: list[str], written: str) -> bool:
    """Tell whether some words of a reference are enough to stand for it.

    Args:
        part: The answer's words, which are all in the reference.
        whole: The reference's words.
        written: The reference itself, whose capitals tell a name from a description.
    """
    if whole[0] in _TITLES and len(whole) > 1:
        whole = whole[1:]
    numbers = {word for word in whole if _NUMBER.search(word)}
    if numbers and _MONTHS.intersection(whole):
        return False  # A date is right only in full.
    if not (numbers | _QUALIFIERS.intersection(whole)).issubset(part):
        return False
    if whole[0] in numbers and written.islower():
        return True  # "42" for "42 episodes".

    telling = [word for word in whole if word not in FILLERS and word not in _KINDS]
    kept = [word for word in telling if word in part]
    too_common = _QUALIFIERS | numbers
    if _INITIAL.search(written):  # It is a person's name, so even a common word can be the surname.
        too_common -= {whole[-1]} - numbers
    if not any(len(word) > 1 and word not in too_common for word in kept):
        return False
    return 2 * len(kept) > len(telling) or (telling[-1] in kept and _may_be_a_person(whole, written))


def _may_be_a_person(whole: list[str], written: str) -> bool:
    """Tell whether a reference looks like a name whose last word is a surname."""
    if len(whole) > MAX_NAME_WORDS or FILLERS.intersection(whole) - {"de"}:
        return False
    words = written.split()
    return words[0] != "The" and words[0][0].isupper() and words[-1][0].isupper()
