"""Rewards for answers in words. They match whole words, and ignore case, punctuation and articles."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable

from rlvr.rewards.base import UnusableError, accepted_answers
from rlvr.rewards.verifiers.answers import final_claims, without_reasoning
from rlvr.types import Episode, Score, Task

Words = list[str]

ARTICLES = {"a", "an", "the"}
FILLERS = {"of", "in", "on", "at", "to", "for", "by", "and", "or", "is", "was", "it", "with", "from", "de"}
DOUBTS = {"or", "either", "maybe", "perhaps", "possibly", "alternatively", "not", "neither", "nor", "isnt"}
_IDEOGRAPH = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"(?:(?<!\w)-)?\d+(?:\.\d+)*(?!\w)|[{_IDEOGRAPH}]|[^\W_{_IDEOGRAPH}]+[+#]*")
_SEPARATOR = re.compile(r",(?!\d{3})|[;|/\n]|\band\b")
_OPTION = re.compile(r"\(([A-Za-z])\)|(?<![\w'.-])(?!(?:I|A) (?!or\b|and\b|is\b)[a-z])([A-Z])(?![\w'-])")


def exact(task: Task, episode: Episode) -> Score:
    """Give 1 if the answer is the reference."""
    return _compare(task, episode, lambda ours, theirs: ours == theirs)


def f1(task: Task, episode: Episode) -> Score:
    """Give the F1 score of the answer's words against the reference's. Yes and no must be exact."""

    def overlap(ours: Words, theirs: Words) -> float:
        shared = Counter(ours) & Counter(theirs)
        if ours != theirs and (
            shared.keys() <= FILLERS or {" ".join(ours), " ".join(theirs)} & {"yes", "no"}
        ):
            return 0
        return 2 * shared.total() / (len(ours) + len(theirs))

    return _compare(task, episode, overlap)


def substring(task: Task, episode: Episode, max_extra_words: int = 10) -> Score:
    """Give 1 if the reference is in the answer."""
    return _compare(task, episode, lambda ours, theirs: _within(theirs, ours, max_extra_words))


def two_way_substring(task: Task, episode: Episode, max_extra_words: int = 10) -> Score:
    """Give 1 if the reference is in the answer, or the answer has substance and is in the reference."""

    def either(ours: Words, theirs: Words) -> bool:
        substance = any(word not in FILLERS and (len(word) > 1 or word.isdigit()) for word in ours)
        return _within(theirs, ours, max_extra_words) or (substance and _within(ours, theirs, len(theirs)))

    return _compare(task, episode, either)


def needles(task: Task, episode: Episode, max_extra_words: int = 30) -> Score:
    """Give 1 if the answer has every item of the reference, and no other word with as many digits."""
    wanted = [_words(needle) or _words(needle, set()) for needle in accepted_answers(task.reference)]
    text = without_reasoning(episode.response)
    claims = final_claims(text)
    ours = _words(text[claims[0].start : claims[-1].end] if claims and claims[0].boxed else text)
    found = sum(_within(needle, ours, len(ours)) for needle in wanted)
    known = {word for needle in wanted for word in needle}
    extra = [word for word in ours if word not in known]
    shortest = min((len(word) for word in known if re.search(r"\d", word)), default=None)
    guesses = shortest and any(len(word) >= shortest and re.search(r"\d", word) for word in extra)
    if guesses or len(extra) > max_extra_words or DOUBTS.intersection(extra):
        return Score(0.0, False, "the answer offers more than the needles")
    return Score(float(found == len(wanted)), None, f"{found} of {len(wanted)} needles")


def choice(task: Task, episode: Episode) -> Score:
    """Give 1 if the answer names one option, and its letter is the reference."""
    letters = {_unwrapped(text).strip("(). ").upper() for text in accepted_answers(task.reference)}
    if not all(re.fullmatch("[A-Z]", letter) for letter in letters):
        raise UnusableError(f"the reference {str(task.reference)[:80]!r} is not an option's letter")
    named = set()
    for answer in _stated(episode.response):
        answer = re.split(r"\b(?:because|since)\b|, not\b", _unwrapped(answer))[0].strip("*$. ")
        if re.search(r"(?:\bnot|n't) (?:option )?\(?[A-Z]\b", answer):
            continue
        if labelled := re.match(
            r"\(?([A-Z])[).:] (?!.*(?:\b(?:or|and) \(?[A-Z]\b|\b[A-Z][).:]( |$)))", answer
        ):
            answer = labelled[1]  # The option's own text may have capitals, as "Vitamin C" does.
        named |= {
            (a or b).upper() for a, b in _OPTION.findall(answer.upper() if len(answer) == 1 else answer)
        }
    return Score(
        float(len(named) == 1 and named <= letters), None, f"chose {', '.join(sorted(named)) or 'none'}"
    )


def _compare(task: Task, episode: Episode, measure: Callable[[Words, Words], float]) -> Score:
    """Return the best measure over the accepted answers. A reply with several answers gets its worst."""
    references, answers = accepted_answers(task.reference), _stated(episode.response)

    def one(answer: str, reference: str) -> float:
        ignored = ARTICLES if _words(reference) else set()  # The reference may be "A".
        ours, theirs = _words(answer, ignored), _words(reference, ignored)
        if not theirs:  # It is all punctuation.
            return float(answer.strip() == reference)
        if ours == theirs:
            return 1.0
        return float(measure(ours, theirs)) if ours and not _hedges(answer, reference) else 0.0

    reward = min((max(one(answer, reference) for reference in references) for answer in answers), default=0.0)
    return Score(reward, None, f"answer: {' | '.join(answers)[:200]}" if answers else "no final answer")


def _stated(reply: str) -> list[str]:
    """Return the answers that a reply marks, or else its last line."""
    text = without_reasoning(reply).strip()
    claims = final_claims(text)
    return text.splitlines()[-1:] if claims is None else [claim.text for claim in claims]


def _hedges(answer: str, reference: str) -> bool:
    """Tell whether an answer has doubts or a list that the reference lacks. One comma is no list."""
    if DOUBTS.intersection(_words(answer)).difference(_words(reference)):
        return True
    ours, theirs = _SEPARATOR.findall(answer), _SEPARATOR.findall(reference)
    is_an_item = _words(reference) in map(_words, _SEPARATOR.split(answer))
    return len(ours) > len(theirs) + 1 or (is_an_item and bool(set(ours) - {","}))


def _within(part: Words, whole: Words, spare: int) -> bool:
    """Tell whether words occur in a row, among at most `spare` others."""
    return len(whole) - len(part) <= spare and f" {' '.join(part)} " in f" {' '.join(whole)} "


def _unwrapped(text: str) -> str:
    """Remove LaTeX's commands for text."""
    return re.sub(r"\\(?:text\w*|math\w+|mbox|boxed)\b|[{}\\]", "", text)


def _words(text: str, ignored: set[str] = ARTICLES) -> Words:
    """Split a text into words. A number keeps its sign and its point."""
    text = unicodedata.normalize("NFKC", _unwrapped(text)).casefold().replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"['\u2019]|(?<=\b[a-z])\.(?=[a-z]\b)|(?<=\d),(?=\d{3}(?!\d))", "", text)
    return [word for word in _WORD.findall(text) if word not in ignored]
