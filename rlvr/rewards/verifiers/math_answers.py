"""Pick the maths out of a reply's final answer, and out of a reference."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from rlvr.rewards.base import UnusableError, accepted_answers
from rlvr.rewards.verifiers.answers import (
    NEGATED,
    SENTENCE_END,
    afterthought,
    final_claims,
    without_reasoning,
)
from rlvr.rewards.verifiers.latex import normalise
from rlvr.rewards.verifiers.quantities import SCALES, UNITS

MAX_CHARACTERS = 2000
"""Of one answer. A longer one is wrong."""
MAX_ANSWERS = 32

_GIVING_UP = re.compile(
    r"\b(?:(?:cannot|can't|can not|unable to|not able to|impossible to|could not|couldn't) (?:be )?"
    r"(?:solve|determine|answer|find|tell|say|finish|work|figure|compute)|(?:do not|don't) know"
    r"|not sure|give up|giving up|no idea|i'm stuck|i am stuck|fails\b|(?:does not|doesn't) work"
    r"|is (?:wrong|incorrect|not (?:right|correct|the answer)))",
    re.IGNORECASE,
)
_DELIMITED = re.compile(r"\$\$.+?\$\$|(?<!\\)\$(?=\S)[^$]+(?<=[^\s\\(])\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]")
_PROSE = re.compile(r"(?<![\\a-zA-Z])(?!sqrt|sin|cos|tan|log|pi\b|ln\b)[a-zA-Z]{2,}")
_OPERATOR = re.compile(r"[-+*/=<>^\u00d7\u00f7\u00b7\u2212\u2264\u2265]+")
_ASIDE = re.compile(r",? (?:because|since|which|as|so|after|given|when)\b|,? \((?!or\b)[a-zA-Z]{2,}|, not\b")
_JOINER = re.compile(
    r"(?:and|to|or|and/or|(?:or |but )?(?:maybe|perhaps|possibly|(?:it )?(?:could|might|may)(?: also)? be))",
    re.IGNORECASE,
)
_SPOKEN_SIGN = re.compile(r"\b(?:(?i:negative)|((?:is|be|equals) )minus) (?=\$?\d)")
_IDEOGRAPHS = re.compile("[\u3000-\u9fff\uff0c\uff1a]+")


def math_answers(reply: str) -> list[str]:
    """Return a reply's final answer, normalised: several if it hedges or lists parts, or none."""
    text = _SPOKEN_SIGN.sub(r"\1-", without_reasoning(reply).strip())
    if (claims := final_claims(text)) is None:
        answers = _unmarked(text)
    else:
        answers = [a for claim in claims for a in ([claim.text] if claim.boxed else _in_phrase(claim.text))]
        if answers:
            answers += [run for lead, run in _runs(afterthought(text, claims)) if not lead][:1]
    answers = list(dict.fromkeys(answers))
    if len(answers) > MAX_ANSWERS or any(len(answer) > MAX_CHARACTERS for answer in answers):
        return []
    return [answer for answer in dict.fromkeys(map(normalise, answers)) if answer]


def math_references(reference: Any) -> list[str]:
    """Return the accepted answers, normalised. A worked solution must mark its answer."""
    references = []
    for text in accepted_answers(reference):
        marked = final_claims(text) is not None
        if not marked and (len(text) > MAX_CHARACTERS or len(_PROSE.findall(_without_text(text))) > 8):
            raise UnusableError(r"the reference is a worked solution with no \boxed{} or #### answer")
        if not (answer := ", ".join(math_answers(text)) if marked else normalise(text)):
            raise UnusableError(f"the reference {text[:80]!r} holds no answer")
        references.append(answer)
    return references


def _without_text(text: str) -> str:
    """Remove the words that belong to LaTeX commands."""
    return re.sub(r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}", "", text)


def _unmarked(text: str) -> list[str]:
    """Take a reply that is all maths as it is, and from any other its last value."""
    if re.search(r"\d", text):
        text = _IDEOGRAPHS.sub(" words ", text)
    if "\n" not in text and not _PROSE.search(_without_text(text[:MAX_CHARACTERS])):
        return [text]
    for sentence in reversed(SENTENCE_END.split(text)):
        if _GIVING_UP.search(sentence):
            return []
        if runs := list(_runs(sentence[-MAX_CHARACTERS:])):
            first = len(runs) - 1
            while first and _joins(runs[first][0]):
                first -= 1
            return [] if NEGATED.search(runs[first][0]) else [run for _, run in runs[first:]]
    return [text]


def _in_phrase(phrase: str) -> list[str]:
    """Take the first value after "the answer is", and any that are offered beside it."""
    phrase = _ASIDE.split(phrase[: MAX_CHARACTERS + 1])[0]
    if not _PROSE.search(_without_text(phrase)) or not (runs := list(_runs(phrase))):
        return [phrase]
    if NEGATED.search(runs[0][0]) or re.search(r"\b(?:than|at least|at most)$", runs[0][0]):
        return []
    last = 1
    while last < len(runs) and _joins(runs[last][0]):
        last += 1
    return [run for _, run in runs[:last]]


def _joins(words: str) -> bool:
    """Tell whether the words between two values put them side by side, as in "5 pens or maybe 6"."""
    return bool(_JOINER.fullmatch(words.strip("(, ")) or re.search(r"\b(?:or|maybe|perhaps)$", words))


def _runs(sentence: str) -> Iterator[tuple[str, str]]:
    """Yield each stretch of maths in a sentence, with its unit, after the words that lead up to it."""
    tokens = _DELIMITED.sub(lambda match: f"\\({match[0].replace(' ', '~')}\\)", sentence).split()
    solid = [bool(re.search(r"[\d\\¼-¾π]", token)) for token in tokens]
    operator = [bool(_OPERATOR.fullmatch(token)) for token in tokens]
    is_maths: list[bool] = []
    for place, token in enumerate(tokens):
        word, after_maths = re.split(r"[/^]", token.strip("*.,;:!)").lower())[0], is_maths[-1:] == [True]
        unit = after_maths and word != "in" and (word in UNITS or word in [*SCALES, "percent", "am", "pm"])
        variable = len(word) == 1 and any(operator[max(0, place - 1) : place + 2])
        is_maths.append(solid[place] or operator[place] or variable or unit)
    lead = ""
    for maths, group in groupby(range(len(tokens)), is_maths.__getitem__):
        places = list(group)
        text = " ".join(tokens[place] for place in places)
        if maths and any(solid[place] for place in places):
            text = re.sub(r"^(?:[=*] |- (?=.*=))|<<[^<>]*>>", "", text).rstrip(".,;:")
            yield (
                lead,
                text.strip("()")
                if text.count("(") != text.count(")") and "[" not in text and "]" not in text
                else text,
            )
            lead = ""
        else:
            lead = f"{lead} {text}".strip()
