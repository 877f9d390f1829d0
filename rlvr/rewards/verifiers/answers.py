"""Find what a reply gives as its final answer.

The time taken is linear in the reply's length, since a policy can repeat one token up to its limit.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

SHORT_GAP = 60
"""Two answers with fewer characters between them are given together, unless the words say otherwise."""
NEGATION_CHARACTERS = 30
"""How far before an answer a "not" is looked for."""
CONTEXT_CHARACTERS = 200
"""How far before and after an answer a hedge is looked for."""
EXPLANATION_CHARACTERS = 200


def _whole_words(pattern: str) -> re.Pattern[str]:
    """Compile alternatives that match as whole words, in any case."""
    return re.compile(rf"\b(?:{pattern})(?!\w)", re.IGNORECASE)


HEDGE = _whole_words(
    r"or|either|maybe|perhaps|possibly|alternatively|another possib\w+|(?:could|might|may|can)(?: also)? be"
)
CORRECTION = _whole_words(
    r"wait|actually|really|mistake|error|wrong|incorrect|correct(?:ing|ion|ed)|correct (?:answer|value)"
    r"|instead|misread|miscounted|forgot|oops|sorry|re-?(?:check|comput|calculat|do)\w*"
    r"|should be|i mean|no[,:]"
)
SECOND_THOUGHTS = ("wait", "actually", "oops", "sorry", "i mean")
"""The corrections that can take an answer back even if no other is marked after them."""
CONCLUSION = _whole_words(r"so|thus|therefore|hence|then|final|finally|total|gives|but")
NEGATED = re.compile(
    r"(?:\bnot=?|n't|\bnever|\\neq?|≠"
    r"|(?<![^\sxyz])!=)"  # "a != 7" and "x!=7", but "5!=120" and "n!=120" have a factorial.
    r"(?: be| equal(?: to)?)?[ $*(\\]*\Z",
    re.IGNORECASE,
)
"""Matches text that ends in a negation of whatever comes next."""
SENTENCE_END = re.compile(
    # A full stop, unless it ends an initial or an abbreviation. Each lookbehind must have a fixed width.
    r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Jr|vs|sq|Mt|No))"
    r"(?<!\b(?:Mrs|Gen|Rev|Jan|Feb|Aug|Sep|Oct|Nov|Dec))(?<!\bProf)(?<!\b[ap]\.m)\.\s"
    r"|\?\s"
    r"|(?<=[a-z]{2})!\s(?![a-z])"  # After a digit or one letter, it is a factorial.
    r"|\n"
)
DISPLAY_MATH = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)

_ALTERNATIVE = re.compile(
    r"[\s$.,(\\)\]*]*"
    r"(?:(?:or |but )?(?:maybe|perhaps|possibly|it (?:could|might|may)(?: also)? be)|or) (?P<offer>.*)",
    re.IGNORECASE,
)
# The start of `\boxed{5}`, or all of `\boxed 5`.
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{| +(?P<unbraced>-?[\w./\\]+))")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER_TAG = re.compile(r"<answer>(?P<content>(?:(?!</?answer>).)*)</answer>", re.DOTALL | re.IGNORECASE)
_ANSWER_MARKER = re.compile(
    # GSM8K's "#### 45", but not a Markdown heading such as "#### 1. Setup".
    r"(?:(?<!#)####(?=[ \t*]*[-\u2212+$\\(.\d])(?! *\d+[.)] +[A-Z*])"
    # "A: 45" on the last line.
    r"|^A:(?=.*\s*\Z)"
    # "The answer is", "Answer:" and the like.
    r"|\banswer(?: to (?:the|this|your) \w+)?\**(?: (?:is|would be|will be|should be|must be)\b| ?[:=]))"
    # Any colons, spaces and ends of bold type that follow.
    r"(?:[\s:]|\*+(?=[\s:]))*",
    re.IGNORECASE | re.MULTILINE,
)
# What lies between the two markers of "Answer: the final answer is".
_START_OF_MARKER = re.compile(r"(?:so )?(?:the|my)(?: final| correct)?", re.IGNORECASE)
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|math\w+|mbox|boxed)\b|[{}\\]")
_DIGIT = re.compile(r"\d")


@dataclass(frozen=True)
class Claim:
    """An answer that a reply states, and its span there, marker included."""

    text: str
    start: int
    end: int
    boxed: bool = False
    """A boxed one is all answer. Any other may have words around it."""


def without_reasoning(reply: str) -> str:
    """Return what follows the reply's thinking. Thinking that never ends leaves nothing."""
    after_thinking = reply.rpartition("</think>")[2]
    return after_thinking.partition("<think>")[0]


def without_text_commands(text: str) -> str:
    r"""Remove LaTeX's commands for text, and all braces and backslashes: `\text{Ulm}` becomes `Ulm`."""
    return _TEXT_COMMAND.sub("", text)


def describe_answers(answers: list[str]) -> str:
    """Say what was taken as the answer, for a score's explanation."""
    if not answers:
        return "no final answer"
    return "answer: " + " | ".join(answers)[:EXPLANATION_CHARACTERS]


def final_claims(text: str) -> list[Claim] | None:
    """Return the answers that stand at the end of a text.

    Boxes beat `<answer>` tags, which beat phrases such as "the answer is".

    Returns:
        None if the text marks nothing as its answer. Otherwise a list: with several answers if the text
        hedges or lists parts, and with none if it breaks off or takes them back.
    """
    claims = list(boxes(text)) or list(_tags(text)) or list(_phrases(text))
    if not claims:
        return None
    last = claims[-1]
    if last.boxed and not last.text:
        return []

    corrections = list(CORRECTION.finditer(text, last.end))
    if corrections:
        start = corrections[-1].end()
        corrected = list(_phrases(text, start))
        rest = text[start:].strip()
        if corrected:
            claims = corrected
        elif _takes_back(last, corrections, rest):
            last_sentence = SENTENCE_END.split(rest)[-1]
            return [Claim(last_sentence, start, len(text))]

    claims = [claim for claim in claims if claim.text and not _is_negated(text, claim)]
    return _given_with_the_last(text, claims)


def stated(reply: str) -> list[str]:
    """Return the answers in words that a reply marks, without what they rule out; or else its last line."""
    text = without_reasoning(reply).strip()
    claims = final_claims(text)
    if claims is None:
        return text.splitlines()[-1:]

    answers = []
    for claim in claims:
        if claim.boxed:
            answers.append(claim.text)
        else:
            answers.append(claim.text.partition(", not ")[0])

    alternative = afterthought(text, claims)
    if alternative:
        answers.append(alternative)
    return answers


def afterthought(text: str, claims: list[Claim]) -> str:
    """Return what is offered straight after the last answer, as in "or maybe 6", or else ""."""
    if not claims:
        return ""
    end = claims[-1].end
    alternative = _ALTERNATIVE.match(text[end : end + CONTEXT_CHARACTERS])
    return alternative["offer"] if alternative else ""


def boxes(text: str) -> Iterator[Claim]:
    """Yield the contents of the outermost boxes. One that is never closed is empty."""
    position = 0
    while True:
        box = _BOX.search(text, position)
        if not box:
            return
        if box["unbraced"]:
            content = box["unbraced"]
            position = box.end()
        else:
            content, position = _read_to_closing_brace(text, box.end())
        yield Claim(content.strip(), box.start(), position, boxed=True)


def _read_to_closing_brace(text: str, start: int) -> tuple[str, int]:
    """Return the content of the braces that open just before `start`, and the position after them."""
    depth = 1
    for token in _BRACE_OR_ESCAPE.finditer(text, start):
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if depth == 0:
            return text[start : token.start()], token.end()
    return "", len(text)


def _tags(text: str) -> Iterator[Claim]:
    """Yield the contents of `<answer>` tags, or of the phrase that marks the answer in one."""
    for tag in _ANSWER_TAG.finditer(text):
        answers = [claim.text for claim in _phrases(tag["content"])]
        if not answers:
            answers = [tag["content"].strip()]
        for answer in answers:
            yield Claim(answer, tag.start(), tag.end())


def _phrases(text: str, start: int = 0) -> Iterator[Claim]:
    """Yield the rest of each sentence that announces an answer, from the position `start` on."""
    markers = list(_ANSWER_MARKER.finditer(text, start))
    for index, marker in enumerate(markers):
        is_last = index + 1 == len(markers)
        limit = len(text) if is_last else markers[index + 1].start()

        # Display maths may span lines, which do not end the sentence.
        display = DISPLAY_MATH.match(text, marker.end(), limit)
        search_from = display.end() if display else marker.end()
        sentence_end = SENTENCE_END.search(text, search_from, limit)
        end = sentence_end.start() if sentence_end else limit

        phrase = " ".join(text[marker.end() : end].split())
        if not _START_OF_MARKER.fullmatch(phrase):
            yield Claim(phrase, marker.start(), end)


def _takes_back(claim: Claim, corrections: list[re.Match[str]], rest: str) -> bool:
    """Tell whether corrections after a numeric answer are about it: `rest`, after them, has other numbers."""
    if not any(correction[0].lower() in SECOND_THOUGHTS for correction in corrections):
        return False
    return bool(_DIGIT.search(claim.text) and _DIGIT.search(rest)) and claim.text not in rest


def _is_negated(text: str, claim: Claim) -> bool:
    """Tell whether the words just before an answer rule it out."""
    before = text[max(0, claim.start - NEGATION_CHARACTERS) : claim.start]
    return bool(NEGATED.search(before))


def _given_with_the_last(text: str, claims: list[Claim]) -> list[Claim]:
    """Return the last answer, after those straight before it whose place it does not take."""
    standing = claims[-1:]
    for later, earlier in pairwise(reversed(claims)):
        # "#### 45" concludes whatever came before it, except another of its kind.
        concludes = text.startswith("####", later.start) and not text.startswith("####", earlier.start)
        if concludes or _replaces(text[earlier.end : later.start]):
            break
        standing.append(earlier)
    standing.reverse()
    return standing


def _replaces(gap: str) -> bool:
    """Tell from the words between two answers whether the second takes the place of the first."""
    before_second = gap.rstrip(" \n$\\[(")[-CONTEXT_CHARACTERS:]
    lead_in = SENTENCE_END.split(before_second)[-1]
    if HEDGE.search(lead_in):
        return False
    return len(gap) > SHORT_GAP or bool(CORRECTION.search(gap) or CONCLUSION.search(gap))
