"""Find what a reply gives as its final answer. The time taken is linear in the reply's length."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

SHORT_GAP = 60
"""Two answers with fewer characters between them are given together, unless the words say otherwise."""


def _words(pattern: str) -> re.Pattern[str]:
    """Compile alternatives that match as whole words, in any case."""
    return re.compile(rf"\b(?:{pattern})(?!\w)", re.IGNORECASE)


HEDGE = _words(
    r"or|either|maybe|perhaps|possibly|alternatively|another possib\w+|(?:could|might|may|can)(?: also)? be"
)
CORRECTION = _words(
    r"wait|actually|really|mistake|error|wrong|incorrect|correct(?:ing|ion|ed)|correct (?:answer|value)"
    r"|instead|misread|miscounted|forgot|oops|sorry|re-?(?:check|comput|calculat|do)\w*"
    r"|should be|i mean|no[,:]"
)
CONCLUSION = _words(r"so|thus|therefore|hence|then|final|finally|total|gives|but")
NEGATED = re.compile(r"(?:\bnot|n't|\bnever|\\neq?|!=)(?: be| equal(?: to)?)?[ $*(\\]*\Z", re.IGNORECASE)
SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Jr|vs|sq|Mt|No))"
    r"(?<!\b(?:Mrs|Gen|Rev|Jan|Feb|Aug|Sep|Oct|Nov|Dec))(?<!\bProf)(?<!\b[ap]\.m)\.\s"
    r"|\?\s|(?<=[a-z]{2})!\s(?![a-z])|\n"
)
_ALTERNATIVE = re.compile(
    r"[\s$.,(\\)\]*]*(?:(?:or |but )?(?:maybe|perhaps|possibly|it (?:could|might|may)(?: also)? be)|or) (.*)",
    re.IGNORECASE,
)
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{| +(-?[\w./\\]+))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL | re.IGNORECASE)
_MARKER = re.compile(
    r"(?:(?<!#)####(?=[ \t*]*[-\u2212+$\\(.\d])(?! *\d+[.)] +[A-Z*])|^A:(?=.*\s*\Z)"
    r"|\banswer(?: to (?:the|this|your) \w+)?\**(?: (?:is|would be|will be|should be|must be)\b| ?[:=]))"
    r"(?:[\s:]|\*+(?=[\s:]))*",
    re.IGNORECASE | re.MULTILINE,
)


@dataclass(frozen=True)
class Claim:
    """An answer that a reply states. A boxed one is all answer; any other may have words around it."""

    text: str
    start: int
    end: int
    boxed: bool = False


def without_reasoning(reply: str) -> str:
    """Return what follows the reply's thinking. Thinking that never ends leaves nothing."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def final_claims(text: str) -> list[Claim] | None:
    """Return the answers that stand at the end of a text, or None if it marks none as its answer.

    Boxes beat `<answer>` tags, which beat phrases such as "the answer is". There are several answers
    if the text hedges or lists parts, and none if it breaks off or takes them back.
    """
    if not (claims := list(boxes(text)) or list(_tags(text)) or list(_phrases(text))):
        return None
    last = claims[-1]
    if last.boxed and not last.text:
        return []
    if corrections := list(CORRECTION.finditer(text, last.end)):
        start = corrections[-1].end()
        if later := list(_phrases(text, start)):
            claims = later
        elif any(c[0].lower() in ("wait", "actually", "oops", "sorry", "i mean") for c in corrections):
            rest = text[start:].strip()  # It has second thoughts: about the answer, if a number follows.
            if re.search(r"\d", rest) and re.search(r"\d", last.text) and last.text not in rest:
                return [Claim(SENTENCE_END.split(rest)[-1], start, len(text))]
    claims = [c for c in claims if c.text and not NEGATED.search(text[max(0, c.start - 30) : c.start])]
    standing = claims[-1:]
    for later, earlier in pairwise(reversed(claims)):
        concludes = text.startswith("####", later.start) and not text.startswith("####", earlier.start)
        if concludes or _replaces(text[earlier.end : later.start]):
            break
        standing.append(earlier)
    return standing[::-1]


def stated(reply: str) -> list[str]:
    """Return the answers in words that a reply marks, without what they rule out; or else its last line."""
    text = without_reasoning(reply).strip()
    if (claims := final_claims(text)) is None:
        return text.splitlines()[-1:]
    answers = [claim.text if claim.boxed else claim.text.partition(", not ")[0] for claim in claims]
    return [*answers, *filter(None, [afterthought(text, claims)])]


def unwrapped(text: str) -> str:
    """Remove LaTeX's commands for text."""
    return re.sub(r"\\(?:text\w*|math\w+|mbox|boxed)\b|[{}\\]", "", text)


def afterthought(text: str, claims: list[Claim]) -> str:
    """Return what is offered straight after the last answer, as in "or maybe 6"."""
    other = _ALTERNATIVE.match(text[claims[-1].end :][:200]) if claims else None
    return other[1] if other else ""


def boxes(text: str) -> Iterator[Claim]:
    """Yield the contents of the outermost boxes. One that is never closed is empty."""
    position = 0
    while box := _BOX.search(text, position):
        content, position = box[1], box.end()
        if content is None:
            depth, content, position = 1, "", len(text)
            for brace in _BRACE.finditer(text, box.end()):
                depth += {"{": 1, "}": -1}.get(brace[0], 0)
                if not depth:
                    content, position = text[box.end() : brace.start()], brace.end()
                    break
        yield Claim(content.strip(), box.start(), position, boxed=True)


def _tags(text: str) -> Iterator[Claim]:
    """Yield the contents of `<answer>` tags, or of the phrase that marks the answer in one."""
    for tag in _TAG.finditer(text):
        for content in [claim.text for claim in _phrases(tag[1])] or [tag[1].strip()]:
            yield Claim(content, tag.start(), tag.end())


def _phrases(text: str, start: int = 0) -> Iterator[Claim]:
    """Yield the rest of each sentence that announces an answer."""
    for marker, following in pairwise([*_MARKER.finditer(text, start), None]):
        assert marker
        limit = following.start() if following else len(text)
        display = re.match(r"\$\$.+?\$\$|\\\[.+?\\\]", text[marker.end() : limit], re.DOTALL)
        stop = SENTENCE_END.search(text, marker.end() + (display.end() if display else 0), limit)
        end = stop.start() if stop else limit
        phrase = " ".join(text[marker.end() : end].split())
        if not re.fullmatch(r"(?i)(?:so )?(?:the|my)(?: final| correct)?", phrase):  # "Answer: the answer is"
            yield Claim(phrase, marker.start(), end)


def _replaces(gap: str) -> bool:
    """Tell from the words between two answers whether the second takes the place of the first."""
    lead = SENTENCE_END.split(gap.rstrip(" \n$\\[(")[-200:])[-1]
    if HEDGE.search(lead):
        return False
    return len(gap) > SHORT_GAP or bool(CORRECTION.search(gap) or CONCLUSION.search(gap))
