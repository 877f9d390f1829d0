"""Rewards for answers in words. They match whole words, and ignore case, punctuation and articles."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable

from rlvr.rewards.base import accepted_answers
from rlvr.rewards.verifiers.answers import (
    SENTENCE_END,
    describe_answers,
    final_claims,
    stated,
    without_reasoning,
    without_text_commands,
)
from rlvr.rewards.verifiers.short_forms import FILLERS, is_short_form
from rlvr.types import Episode, Score, Task

Words = list[str]
Measure = Callable[[Words, Words], float]
"""Scores the words of an answer against those of a reference."""

ARTICLES = {"a", "an", "the"}
HEDGES = {"or", "either", "maybe", "perhaps", "possibly", "alternatively"}
NEGATIONS = {"not", "neither", "nor", "isnt", "wasnt", "arent", "werent", "never"}
DOUBTS = HEDGES | NEGATIONS
YES_NO = {"yes", "no"}
MAX_EXTRA_NAMES = 2
"""In a row beside the reference. "Franklin Delano Roosevelt" is one answer, and four cities are not."""

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_IDEOGRAPH = "\u3040-\u30ff\u3400-\u9fff"
# Combining marks, such as Hindi's vowels, belong to their word, although `\w` does not match them.
_MARKS = "".join(chr(code) for code in range(0x300, 0x2000) if unicodedata.category(chr(code))[0] == "M")
_NUMBER = r"(?:(?<!\w)-)?(?:(?<![\w.])\.)?\d+(?:\.\d+)*(?!\w)"
_WORD = re.compile(
    rf"{_NUMBER}"
    rf"|[{_IDEOGRAPH}]"
    rf"|(?:[^\W_{_IDEOGRAPH}]|[{_MARKS}])+[+#]*"  # "C++" and "C#" are not "C".
)
_PUNCTUATION_IN_A_WORD = re.compile(
    r"['\u2019]"  # "wasn't"
    r"|(?<=\b[a-z])\.(?=[a-z]\b)"  # "u.s."
    r"|(?<=\d),(?=\d{3}(?!\d))"  # "1,080"
)
_LIST_SEPARATOR = re.compile(r",(?!\d{3})|[;|/\n]|\band\b")
# These may also set a remark apart, as in "Ulm - a city", so it takes two of them to make a list.
_BREAK = re.compile(
    rf"{_LIST_SEPARATOR.pattern}|{SENTENCE_END.pattern}"
    r"| [-+&\u2013\u2014] |[\u2022\u3001\uff0c\uff1b]"  # A dash, a bullet, or Chinese punctuation.
)
_NAMES_IN_A_ROW = re.compile(r"\b[A-Z][a-z]+(?: [A-Z][a-z]+)+")
# A name, and what only says where or which: "Ulm, Germany" or "Mercury (planet)", but no date and no list.
_NAME_AND_GLOSS = re.compile(r"^([^,(]+)(?:, (?!.*(?:[\d,]|\band\b))| \().*")
_DIGIT = re.compile(r"\d")


def exact(task: Task, episode: Episode) -> Score:
    """Give 1 if the answer is the reference."""
    return _grade(task, episode, lambda answer, reference: answer == reference)


def f1(task: Task, episode: Episode) -> Score:
    """Give the F1 score of the answer's words against the reference's. Yes and no must be exact."""
    return _grade(task, episode, _word_f1)


def substring(task: Task, episode: Episode, max_extra_words: int = 10) -> Score:
    """Give 1 if the reference is in the answer, beside at most `max_extra_words` other words."""
    return _grade(task, episode, lambda answer, reference: _contains(answer, reference, max_extra_words))


def two_way_substring(task: Task, episode: Episode, max_extra_words: int = 10) -> Score:
    """Give 1 if the reference is in the answer, or the answer is enough of the reference to stand for it."""
    as_written = {tuple(_words(reference)): reference for reference in accepted_answers(task.reference)}

    def either_contains_the_other(answer: Words, reference: Words) -> bool:
        if _contains(answer, reference, max_extra_words):
            return True
        if not _contains(reference, answer):
            return False
        name = _NAME_AND_GLOSS.sub(r"\1", as_written.get(tuple(reference), ""))
        name_words = _words(name)
        if not name_words:
            return False
        return _contains(answer, name_words) or is_short_form(answer, name_words, name)

    return _grade(task, episode, either_contains_the_other)


def needles(task: Task, episode: Episode, max_extra_words: int = 30) -> Score:
    """Give 1 if the answer has every item of the reference, and no other word with as many digits.

    This is for needle-in-a-haystack tasks, in which a reply could otherwise copy out every candidate.
    """
    references = accepted_answers(task.reference)
    wanted = [_words(needle) or _words(needle, keep_articles=True) for needle in references]
    needle_words = {word for needle in wanted for word in needle}

    text = without_reasoning(episode.response)
    claims = final_claims(text)
    answer_text = text
    if claims and claims[0].boxed:
        answer_text = text[claims[0].start : claims[-1].end]
    answer = _words(answer_text)
    extra = [word for word in answer if word not in needle_words]

    is_bare_line = not claims and "\n" not in text.strip()
    if (
        len(extra) > max_extra_words
        or DOUBTS.intersection(extra)
        or _has_guess(extra, needle_words)
        or (is_bare_line and _lists_too_many(text, references))
    ):
        return Score(0.0, False, "the answer offers more than the needles")

    found = sum(_contains(answer, needle) for needle in wanted)
    return Score(float(found == len(wanted)), None, f"{found} of {len(wanted)} needles")


def _has_guess(extra: Words, needle_words: set[str]) -> bool:
    """Tell whether an extra word looks like a needle: it has a digit, and is as long as one that has."""
    lengths = [len(word) for word in needle_words if _DIGIT.search(word)]
    if not lengths:
        return False
    shortest = min(lengths)
    return any(len(word) >= shortest and _DIGIT.search(word) for word in extra)


def _lists_too_many(line: str, references: list[str]) -> bool:
    """Tell whether a line has more separators than a list of the references and one lead-in would."""
    separators = len(_LIST_SEPARATOR.findall(line.replace(", and", ",")))
    within_references = sum(len(_LIST_SEPARATOR.findall(reference)) for reference in references)
    return separators > len(references) + within_references


def _grade(task: Task, episode: Episode, measure: Measure) -> Score:
    """Score an answer by the reference that suits it best. A reply with several answers gets its worst."""
    references = accepted_answers(task.reference)
    answers = stated(episode.response)

    rewards = []
    for answer in answers:
        rewards.append(max(_compare(answer, reference, measure) for reference in references))
    return Score(min(rewards, default=0.0), None, describe_answers(answers))


def _compare(answer: str, reference: str, measure: Measure) -> float:
    """Score one answer against one reference."""
    only_articles = not _words(reference)  # The reference may be "A".
    answer_words = _words(answer, keep_articles=only_articles)
    reference_words = _words(reference, keep_articles=only_articles)

    if not reference_words:  # It is all punctuation.
        return float(answer.strip() == reference)
    if answer_words == reference_words:
        return 1.0
    if not answer_words or _hedges(answer, reference):
        return 0.0
    return float(measure(answer_words, reference_words))


def _word_f1(answer: Words, reference: Words) -> float:
    """Return the harmonic mean of precision and recall over words, as for SQuAD and HotpotQA."""
    shared = Counter(answer) & Counter(reference)
    if answer != reference:
        is_yes_or_no = " ".join(answer) in YES_NO or " ".join(reference) in YES_NO
        if is_yes_or_no or shared.keys() <= FILLERS:
            return 0.0
    return 2 * shared.total() / (len(answer) + len(reference))


def _hedges(answer: str, reference: str) -> bool:
    """Tell whether an answer has doubts, other candidates or a list that the reference lacks."""
    answer_words = _words(answer)
    reference_words = _words(reference)
    extra = set(answer_words).difference(reference_words)
    if extra & DOUBTS:
        return True

    # A yes or a no must come first and stand alone: "I have no idea" is not "no".
    is_yes_or_no = " ".join(reference_words) in YES_NO
    if is_yes_or_no and (answer_words[0] != reference_words[0] or extra & YES_NO):
        return True

    # Another number of the same length is another guess, as in "1992 1993 1994".
    extra_lengths = {len(word) for word in extra if word.isdigit()}
    reference_lengths = {len(word) for word in reference_words if word.isdigit()}
    if extra_lengths & reference_lengths:
        return True

    # A list needs no punctuation: "Rome Oslo Bern Paris".
    for names in map(_words, _NAMES_IN_A_ROW.findall(answer)):
        if _contains(names, reference_words) and len(names) > len(reference_words) + MAX_EXTRA_NAMES:
            return True

    # One comma makes no list: "Ulm, Germany" is one answer, but "Ulm / Rome" is two.
    if len(_BREAK.findall(answer)) > len(_BREAK.findall(reference)) + 1:
        return True
    separators = _LIST_SEPARATOR.findall(answer)
    items = [_words(item) for item in _LIST_SEPARATOR.split(answer)]
    return reference_words in items and any(separator != "," for separator in separators)


def _contains(whole: Words, part: Words, max_extra_words: int | None = None) -> bool:
    """Tell whether `part` occurs in `whole` in a row, beside at most `max_extra_words` others."""
    if max_extra_words is not None and len(whole) - len(part) > max_extra_words:
        return False
    # The spaces around each make only whole words match.
    return f" {' '.join(part)} " in f" {' '.join(whole)} "


def _words(text: str, *, keep_articles: bool = False) -> Words:
    """Split a text into words in lower case. A number keeps its sign and its point."""
    text = unicodedata.normalize("NFKC", without_text_commands(text))
    text = text.casefold().replace("\N{MINUS SIGN}", "-")
    words = _WORD.findall(_PUNCTUATION_IN_A_WORD.sub("", text))
    if keep_articles:
        return words

    kept = [word for word in words if word not in ARTICLES]
    if len(words) > 1 and words[-1] == "a":
        kept.append("a")  # At the end it is a letter, as in "vitamin A".
    return kept
