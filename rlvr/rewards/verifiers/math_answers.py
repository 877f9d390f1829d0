"""Pick the maths out of a reply's final answer, and out of a reference."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from rlvr.rewards.base import UnusableError, accepted_answers
from rlvr.rewards.verifiers.answers import (
    NEGATED,
    SENTENCE_END,
    afterthought,
    final_claims,
    without_reasoning,
)
from rlvr.rewards.verifiers.latex import normalise
from rlvr.rewards.verifiers.units import SCALES, UNITS

MAX_CHARACTERS = 2000
"""The length of one answer. A longer one is wrong."""
MAX_ANSWERS = 32
MAX_REFERENCE_WORDS = 8
"""A reference with more words than this is taken for a worked solution."""

# "In" is far more often a preposition than an inch.
_UNIT_WORDS = {*UNITS, *SCALES, "percent", "am", "pm"} - {"in"}

_GIVING_UP = re.compile(
    r"\b(?:(?:cannot|can't|can not|unable to|not able to|impossible to|could not|couldn't) (?:be )?"
    r"(?:solve|determine|answer|find|tell|say|finish|work|figure|compute)|(?:do not|don't) know"
    r"|not sure|give up|giving up|no idea|i'm stuck|i am stuck|fails\b|(?:does not|doesn't) work"
    r"|is (?:wrong|incorrect|not (?:right|correct|the answer)))",
    re.IGNORECASE,
)
_DELIMITED_MATH = re.compile(
    r"\$\$.+?\$\$"
    r"|(?<!\\)\$(?=\S)[^$]+(?<=[^\s\\(])\$(?!\d)"  # "$x + 1$", but not the prices in "$5 and $6".
    r"|\\\(.+?\\\)"
    r"|\\\[.+?\\\]"
)
_COMMAND_WITH_WORDS = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}")
# Two letters or more, which are no command and no function.
_PROSE_WORD = re.compile(r"(?<![\\a-zA-Z])(?!sqrt|sin|cos|tan|log|pi\b|ln\b)[a-zA-Z]{2,}")
_DIGIT_OR_SYMBOL = re.compile(r"[\d\\¼-¾π]")
_OPERATOR = re.compile(r"[-+*/=<>^\u00d7\u00f7\u00b7\u2212\u2264\u2265]+")
# A bullet or a dangling "=" at the start, and GSM8K's notes for a calculator: "<<3*15=45>>".
_CLUTTER = re.compile(r"^(?:[=*] |- (?=.*=))|<<[^<>]*>>")
# Where an answer ends and a remark on it starts.
_ASIDE = re.compile(r",? (?:because|since|which|as|so|after|given|when)\b|,? \((?!or\b)[a-zA-Z]{2,}|, not\b")
_BOUND = re.compile(r"\b(?:than|at least|at most)$")
_JOINER = re.compile(
    r"(?:and|to|or|and/or|(?:or |but )?(?:maybe|perhaps|possibly|(?:it )?(?:could|might|may)(?: also)? be))",
    re.IGNORECASE,
)
_ENDS_IN_HEDGE = re.compile(r"\b(?:or|maybe|perhaps)$")
# "Negative 5" and "is minus 5", but not the subtraction "8 minus 5".
_SPOKEN_SIGN = re.compile(r"\b(?:(?i:negative)|((?:is|be|equals) )minus) (?=\$?\d)")
_IDEOGRAPHS = re.compile("[\u3000-\u9fff\uff0c\uff1a]+")


class _Value(NamedTuple):
    """A stretch of maths in a sentence, with its unit."""

    text: str
    lead_in: str
    """The words since the value before it."""


def math_answers(reply: str) -> list[str]:
    """Return a reply's final answer, normalised: several if it hedges or lists parts, or none."""
    text = _SPOKEN_SIGN.sub(r"\1-", without_reasoning(reply).strip())
    answers = _distinct(_raw_answers(text))
    if len(answers) > MAX_ANSWERS or any(len(answer) > MAX_CHARACTERS for answer in answers):
        return []

    normalised = [normalise(answer) for answer in answers]
    return [answer for answer in _distinct(normalised) if answer]


def math_references(reference: Any) -> list[str]:
    """Return the accepted answers, normalised. A worked solution must mark its answer."""
    references = []
    for text in accepted_answers(reference):
        if final_claims(text) is not None:
            answer = ", ".join(math_answers(text))
        elif _is_worked_solution(text):
            raise UnusableError(r"the reference is a worked solution with no \boxed{} or #### answer")
        else:
            answer = normalise(text)

        if not answer:
            raise UnusableError(f"the reference {text[:80]!r} holds no answer")
        references.append(answer)
    return references


def _distinct(texts: list[str]) -> list[str]:
    """Drop repeats, and keep the order."""
    return list(dict.fromkeys(texts))


def _is_worked_solution(text: str) -> bool:
    """Tell whether a reference is too long, or has too many words, to be just an answer."""
    if len(text) > MAX_CHARACTERS:
        return True
    words = _PROSE_WORD.findall(_COMMAND_WITH_WORDS.sub("", text))
    return len(words) > MAX_REFERENCE_WORDS


def _has_prose(text: str) -> bool:
    """Tell whether a text has words outside LaTeX's commands."""
    return bool(_PROSE_WORD.search(_COMMAND_WITH_WORDS.sub("", text)))


def _raw_answers(text: str) -> list[str]:
    """Return the maths that a text gives as its final answer, as it is written there."""
    claims = final_claims(text)
    if claims is None:
        return _unmarked_answers(text)

    answers = []
    for claim in claims:
        if claim.boxed:
            answers.append(claim.text)
        else:
            answers += _answers_in_phrase(claim.text)
    if not answers:
        return []

    # After "or maybe", a value is a second answer only if no other words come first.
    for value in _values(afterthought(text, claims)):
        if not value.lead_in:
            answers.append(value.text)
            break
    return answers


def _unmarked_answers(text: str) -> list[str]:
    """Take a reply that is all maths as it is. From any other, take its last value and those beside it."""
    if re.search(r"\d", text):
        text = _IDEOGRAPHS.sub(" words ", text)  # Chinese has no spaces to set a number apart.
    if "\n" not in text and not _has_prose(text[:MAX_CHARACTERS]):
        return [text]

    for sentence in reversed(SENTENCE_END.split(text)):
        if _GIVING_UP.search(sentence):
            return []
        values = list(_values(sentence[-MAX_CHARACTERS:]))
        if not values:
            continue

        first = len(values) - 1
        while first > 0 and _joins(values[first].lead_in):
            first -= 1
        if NEGATED.search(values[first].lead_in):
            return []
        return [value.text for value in values[first:]]
    return [text]


def _answers_in_phrase(phrase: str) -> list[str]:
    """Take the first value after "the answer is", and any that are offered beside it."""
    # One character over the limit is kept, so that an answer that is too long is still seen to be.
    phrase = _ASIDE.split(phrase[: MAX_CHARACTERS + 1])[0]
    if not _has_prose(phrase):
        return [phrase]
    values = list(_values(phrase))
    if not values:
        return [phrase]

    first = values[0]
    if NEGATED.search(first.lead_in) or _BOUND.search(first.lead_in):
        return []

    answers = [first.text]
    for value in values[1:]:
        if not _joins(value.lead_in):
            break
        answers.append(value.text)
    return answers


def _joins(words: str) -> bool:
    """Tell whether the words between two values put them side by side, as in "5 pens or maybe 6"."""
    return bool(_JOINER.fullmatch(words.strip("(, ")) or _ENDS_IN_HEDGE.search(words))


def _values(sentence: str) -> Iterator[_Value]:
    """Yield each stretch of maths in a sentence."""
    tokens = _DELIMITED_MATH.sub(_as_one_token, sentence).split()
    labelled = zip(tokens, _label_maths(tokens), strict=True)

    lead_in = ""
    for is_maths, group in groupby(labelled, key=lambda pair: pair[1]):
        text = " ".join(token for token, _ in group)
        # Operators and letters alone, such as a dash between words, are no value.
        if is_maths and _DIGIT_OR_SYMBOL.search(text):
            yield _Value(_tidy(text), lead_in)
            lead_in = ""
        else:
            lead_in = f"{lead_in} {text}".strip()


def _as_one_token(maths: re.Match[str]) -> str:
    """Rewrite delimited maths so that it has no space to be split at, and a backslash to be known by."""
    return r"\(" + maths[0].replace(" ", "~") + r"\)"


def _label_maths(tokens: list[str]) -> list[bool]:
    """Tell for each token whether it is a number, a symbol, an operator, a variable or a unit."""
    is_operator = [bool(_OPERATOR.fullmatch(token)) for token in tokens]

    labels = []
    follows_maths = False
    for index, token in enumerate(tokens):
        word = token.strip("*.,;:!)").lower()
        word = re.split(r"[/^]", word)[0]  # "km/h" and "cm^2" are known by their start.
        is_unit = follows_maths and word in _UNIT_WORDS
        is_variable = len(word) == 1 and any(is_operator[max(0, index - 1) : index + 2])

        is_maths = bool(_DIGIT_OR_SYMBOL.search(token)) or is_operator[index] or is_variable or is_unit
        labels.append(is_maths)
        follows_maths = is_maths
    return labels


def _tidy(value: str) -> str:
    """Remove the sentence's punctuation from a value."""
    value = _CLUTTER.sub("", value).rstrip(".,;:")
    may_be_interval = "[" in value or "]" in value
    if value.count("(") != value.count(")") and not may_be_interval:
        return value.strip("()")
    return value
