"""Rewards for answers in words. They match whole words, and ignore case, punctuation and articles."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable

from rlvr.rewards.base import accepted_answers
from rlvr.rewards.verifiers.answers import final_claims, stated, unwrapped, without_reasoning
from rlvr.types import Episode, Score, Task

Words = list[str]

ARTICLES = {"a", "an", "the"}
FILLERS = {"of", "in", "on", "at", "to", "for", "by", "and", "or", "is", "was", "it", "with", "from", "de"}
DOUBTS = {"or", "either", "maybe", "perhaps", "possibly", "alternatively", "not", "neither", "nor"}
DOUBTS |= {"isnt", "wasnt", "arent", "werent", "never"}
YES_NO = {"yes", "no"}
_IDEOGRAPH = "\u3040-\u30ff\u3400-\u9fff"
_MARKS = "".join(chr(c) for c in range(0x300, 0x2000) if unicodedata.category(chr(c)).startswith("M"))
_NUMBER = r"(?:(?<!\w)-)?(?:(?<![\w.])\.)?\d+(?:\.\d+)*(?!\w)"
_WORD = re.compile(rf"{_NUMBER}|[{_IDEOGRAPH}]|(?:[^\W_{_IDEOGRAPH}]|[{_MARKS}])+[+#]*")
_SEPARATOR = re.compile(r",(?!\d{3})|[;|/\n]|\band\b")


def exact(task: Task, episode: Episode) -> Score:
    """Give 1 if the answer is the reference."""
    return _compare(task, episode, lambda ours, theirs: ours == theirs)


def f1(task: Task, episode: Episode) -> Score:
    """Give the F1 score of the answer's words against the reference's. Yes and no must be exact."""

    def overlap(ours: Words, theirs: Words) -> float:
        shared = Counter(ours) & Counter(theirs)
        if ours != theirs and (shared.keys() <= FILLERS or {" ".join(ours), " ".join(theirs)} & YES_NO):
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
    references = accepted_answers(task.reference)
    wanted = [_words(needle) or _words(needle, set()) for needle in references]
    text = without_reasoning(episode.response)
    claims = final_claims(text)
    ours = _words(text[claims[0].start : claims[-1].end] if claims and claims[0].boxed else text)
    found = sum(_within(needle, ours, len(ours)) for needle in wanted)
    known = {word for needle in wanted for word in needle}
    extra = [word for word in ours if word not in known]
    shortest = min((len(word) for word in known if re.search(r"\d", word)), default=None)
    guesses = shortest and any(len(word) >= shortest and re.search(r"\d", word) for word in extra)
    listed = (
        len(_SEPARATOR.findall(text.replace(", and", ","))) if not claims and "\n" not in text.strip() else 0
    )
    if (
        guesses
        or listed > len(wanted) + sum(len(_SEPARATOR.findall(n)) for n in references)
        or len(extra) > max_extra_words
        or DOUBTS.intersection(extra)
    ):
        return Score(0.0, False, "the answer offers more than the needles")
    return Score(float(found == len(wanted)), None, f"{found} of {len(wanted)} needles")


def _compare(task: Task, episode: Episode, measure: Callable[[Words, Words], float]) -> Score:
    """Return the best measure over the accepted answers. A reply with several answers gets its worst."""
    references, answers = accepted_answers(task.reference), stated(episode.response)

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


def _hedges(answer: str, reference: str) -> bool:
    """Tell whether an answer has doubts, rivals or a list that the reference lacks. One comma is no list."""
    words, wanted = _words(answer), _words(reference)
    extra = set(words).difference(wanted)
    if " ".join(wanted) in YES_NO and (words[0] != wanted[0] or extra & YES_NO):
        return True
    if extra & DOUBTS or {len(w) for w in extra if w.isdigit()} & {len(w) for w in wanted if w.isdigit()}:
        return True
    ours, theirs = _SEPARATOR.findall(answer), _SEPARATOR.findall(reference)
    is_an_item = _words(reference) in map(_words, _SEPARATOR.split(answer))
    return len(ours) > len(theirs) + 1 or (is_an_item and bool(set(ours) - {","}))


def _within(part: Words, whole: Words, spare: int) -> bool:
    """Tell whether words occur in a row, among at most `spare` others."""
    return len(whole) - len(part) <= spare and f" {' '.join(part)} " in f" {' '.join(whole)} "


def _words(text: str, ignored: set[str] = ARTICLES) -> Words:
    """Split a text into words. A number keeps its sign and its point."""
    text = unicodedata.normalize("NFKC", unwrapped(text)).casefold().replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"['\u2019]|(?<=\b[a-z])\.(?=[a-z]\b)|(?<=\d),(?=\d{3}(?!\d))", "", text)
    words = _WORD.findall(text)
    is_letter = len(words) > 1 and words[-1] == "a"  # as in "vitamin A"
    return [word for word in words if word not in ignored] + ["a"] * (is_letter and "a" in ignored)
