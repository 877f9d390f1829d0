"""Pick the maths out of a reply's final answer, and out of a reference."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from rlvr.rewards.base import UnusableError, accepted_answers
from rlvr.rewards.verifiers.answers import (
    DISPLAY_MATH,
    NEGATED,
    SENTENCE_END,
    Claim,
    afterthought,
    final_claims,
    without_reasoning,
)
from rlvr.rewards.verifiers.latex import FUNCTIONS, normalise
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
_PROSE_WORD = re.compile(rf"(?<![\\a-zA-Z])(?!(?:a?(?:{FUNCTIONS})x?|sqrt|abs|pi)(?![a-zA-Z]))[a-zA-Z]{{2,}}")
_DIGIT_OR_SYMBOL = re.compile(r"[\d\\¼-¾π]")
_OPERATOR = re.compile(r"[-+*/=<>^&\u00d7\u00f7\u00b7\u2212\u2264\u2265]+")
_INEQUALITY = re.compile(r"[<>\u2264\u2265]|\\[lg](?:t|e|eq|eqslant)(?![a-z])")
# A bullet or a dangling "=" at the start, and GSM8K's notes for a calculator: "<<3*15=45>>".
_CLUTTER = re.compile(r"^(?:[=*] |- (?=.*=))|<<[^<>]*>>")
# Where an answer ends and a remark on it starts.
_ASIDE = re.compile(
    r",? (?:because|since|which|as|so|given|when)\b|, not\b"
    r"|,? \((?!or\b|pi\b)[a-zA-Z]{2,}+(?!\()"  # "(see above)", but not "(sqrt(2))".
)
# "If she has 3 hens," before the clause that answers.
_OPENING_CLAUSE = re.compile(
    r"^(?:(?:that )?(?:if|when|after|before|once|since|because|given|with)\b.*?|[^,]* later), (?=.*\d)",
    re.IGNORECASE,
)
_NEW_CLAUSE = re.compile(r"[,;\u2013\u2014]| - |\b(?:and(?= )|but|if|that|who|where|while|after|before)\b")
# The words before a number that is what a sentence tells, as in "3 shirts cost 45".
_BEFORE_RESULT = re.compile(
    r"(?:(?<!\bto )\b(?:is|are|was|were|ha(?:s|ve|d)|paid|made|spent|got"
    r"|(?:equal|cost|pay|get|give|make|earn|need|take|spend|weigh|hold|total|leave)s?)"
    r"|\b(?:(?:will|would|must) be|(?:comes?|amounts?|equal) to|total of|left with|in fact|in all))"
    r"(?: about| approximately| exactly| only)?:?$",
    re.IGNORECASE,
)
# The words before a number that only sets the scene, as in "after 3 days" and "on day 3".
_BEFORE_CIRCUMSTANCE = re.compile(
    r"\b(?:(?:after|before|during|within|in|on|at|by|for|from|of|to|with|over|among|between|per)"
    r"(?: the)?(?: \w+)?|that|the|all|every|these|his|her|their|\w+ing)$",
    re.IGNORECASE,
)
_OFFERS_ANOTHER = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b")
_FINAL_ANSWER = re.compile("final answer is")
# "\frac" in a string that was not escaped starts with a form feed, and "\times" with a tab.
_LOST_BACKSLASH = re.compile(r"(?:^|[\b\t\f])(?:(?:rac|oxed|egin|ext)\{|imes\b)")
_BOUND = re.compile(r"\b(?:than|at least|at most)$")
_JOINER = re.compile(
    r"and|to|or|and/or|plus|minus|times|over|divided by|(?:or |but )?(?:maybe|perhaps|possibly)",
    re.IGNORECASE,
)
_ENDS_IN_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|(?:could|might|may)(?: also)? be)$")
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
        elif _LOST_BACKSLASH.search(text):
            raise UnusableError(f"the reference {text[:80]!r} has lost a backslash; double it in the file")
        elif _is_worked_solution(text):
            raise UnusableError(r"the reference is a worked solution with no \boxed{} or #### answer")
        else:
            answer = normalise(text)

        if not answer:
            raise UnusableError(f"the reference {text[:80]!r} holds no answer")
        has_cases = r"\begin" in answer  # A lone brace may stand before them.
        if answer.count("{") != answer.count("}") and not has_cases:
            raise UnusableError(f"the braces in the reference {text[:80]!r} do not match")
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
    claims = _final_answer_after_boxes(text, claims) or claims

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


def _final_answer_after_boxes(text: str, claims: list[Claim]) -> list[Claim]:
    """Return a bare "final answer" that follows the last box, which then held only a step on the way."""
    if not claims or not claims[-1].boxed or not re.search(r"\d", claims[-1].text):
        return []
    marker = _FINAL_ANSWER.search(text, claims[-1].end)
    if not marker:
        return []

    start = marker.start()
    later = []
    for claim in final_claims(text[start:]) or []:
        if _has_prose(claim.text[:MAX_CHARACTERS]) or not re.search(r"\d", claim.text):
            return []
        later.append(Claim(claim.text, start + claim.start, start + claim.end))
    return later


def _unmarked_answers(text: str) -> list[str]:
    """Take a reply that is all maths as it is. From any other, take its last value and those beside it."""
    if re.search(r"\d", text):
        text = _IDEOGRAPHS.sub(" words ", text)  # Chinese has no spaces to set a number apart.
    if "\n" not in text and not _has_prose(text[:MAX_CHARACTERS]):
        return [text]

    # Display maths may span lines, which end no sentence.
    ending = DISPLAY_MATH.sub(lambda maths: " ".join(maths[0].split()), text[-MAX_CHARACTERS:])
    for sentence in reversed(SENTENCE_END.split(text[:-MAX_CHARACTERS] + ending)):
        if _GIVING_UP.search(sentence):
            return []
        values = list(_values(sentence[-MAX_CHARACTERS:]))
        if not values:
            continue

        last = _side_by_side(values)[-1]
        if NEGATED.search(last[0].lead_in):
            return []
        return [value.text for value in last]
    return [text]


def _answers_in_phrase(phrase: str) -> list[str]:
    """Take the value that the words after "the answer is" tell, and any that are offered beside it."""
    # One character over the limit is kept, so that an answer that is too long is still seen to be.
    phrase = _OPENING_CLAUSE.sub("", phrase[: MAX_CHARACTERS + 1])
    phrase = _ASIDE.split(phrase)[0]
    if not _has_prose(phrase):
        return [phrase]
    values = list(_values(phrase))
    if not values:
        return [phrase]

    told = _told(_side_by_side(values))
    if NEGATED.search(told[0].lead_in) or _BOUND.search(told[0].lead_in):
        return []
    return [value.text for value in told]


def _told(groups: list[list[_Value]]) -> list[_Value]:
    """Pick what a sentence tells: the values after its verb, or else the first that do not set the scene."""
    told: list[_Value] = []
    for group in groups:
        lead_in = group[0].lead_in
        if told and _OFFERS_ANOTHER.search(lead_in):
            return told + group
        if told and _NEW_CLAUSE.search(lead_in):
            break
        if _BEFORE_RESULT.search(lead_in) or (not told and not _BEFORE_CIRCUMSTANCE.search(lead_in)):
            told = group
    if told:
        return told

    # "After 3 days it is up by 18" has its clause last. "After 3 days with 2 pumps" has none.
    opens_with_scene = _BEFORE_CIRCUMSTANCE.fullmatch(groups[0][0].lead_in)
    ends_with_clause = len(groups[-1][0].lead_in.split()) > 2
    return groups[-1] if opens_with_scene and ends_with_clause else groups[0]


def _side_by_side(values: list[_Value]) -> list[list[_Value]]:
    """Group the values that are offered together. "x < 1 or x > 3" is one value."""
    groups = [values[:1]]
    for value in values[1:]:
        last = groups[-1][-1]
        connective = value.lead_in.strip(", ")
        if connective in ("and", "or") and _INEQUALITY.search(last.text + value.text):
            groups[-1][-1] = last._replace(text=f"{last.text} {connective} {value.text}")
        elif _joins(value.lead_in):
            groups[-1].append(value)
        else:
            groups.append([value])
    return groups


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
            lead_in = "," if text.endswith((",", ";")) else ""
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
