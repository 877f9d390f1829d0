"""The reward `choice`, for multiple-choice questions."""

import re

from rlvr.rewards.base import UnusableError, accepted_answers
from rlvr.rewards.verifiers.answers import (
    HEDGE,
    final_claims,
    stated,
    without_reasoning,
    without_text_commands,
)
from rlvr.types import Episode, Score, Task

MAX_ANSWER_CHARACTERS = 1000
"""Only so much of an answer is searched for options."""
SHORT_LINE_CHARACTERS = 20

_OPTION = re.compile(
    r"\(([A-Za-z])\)"  # "(c)",
    r"|(?<![\w'.-])(?!(?:I|A) (?!or\b|and\b|is\b)[a-z])([A-Z])(?![\w'-])"  # or "C", but not "I think".
)
# A letter and then the option's text: "C) Vitamin D", "(c) Ulm" or "C (Ulm)".
_LETTER_AND_TEXT = re.compile(r"\(?(?P<letter>[A-Z](?=[).:]| \()|[a-z](?=\)))[).:]? (?P<text>.*)")
# Signs that what follows a letter is not its option's text, but more options.
_OTHER_OPTIONS = re.compile(
    r"^\W*(?:and|or)\b|\bor \(?[A-Z]\b"  # "or B"
    r"|(?<![a-z] )\b[A-Z][):]|\b[A-Z][):] \S"  # "B) Rome"
    r"|\b[A-Z]\. .*\b[A-Z]\. "  # "A. Oslo B. Rome"
    r"|^(?:\W*[A-Z]\b)+\W*$"  # "A B D"
)
_LONE_LETTER = re.compile(r"\W*[A-Z]\W*")
_CORRECT_OPTION_IS = re.compile(r"\b(?:correct|right|best) (?:option|choice) is")
_START_OF_REASON = re.compile(r" (?:because|since|as)\b|, not\b")
_NEGATED_OPTION = re.compile(r"(?:\bnot|n't) (?:option )?\(?[A-Z]\b")


def choice(task: Task, episode: Episode) -> Score:
    """Give 1 if the answer names one option, and its letter is the reference."""
    accepted = accepted_letters(task)

    chosen: set[str] = set()
    for answer in _answers(episode.response):
        chosen |= _options_named(answer)

    is_right = len(chosen) == 1 and chosen <= accepted
    letters = ", ".join(sorted(chosen)) or "none"
    return Score(float(is_right), None, f"chose {letters}")


def accepted_letters(task: Task) -> set[str]:
    """Return the reference's letters as capitals, without brackets."""
    letters = set()
    for reference in accepted_answers(task.reference):
        letter = without_text_commands(reference).strip("(). ").upper()
        if not re.fullmatch("[A-Z]", letter):
            raise UnusableError(f"the reference {str(task.reference)[:80]!r} is not an option's letter")
        letters.add(letter)
    return letters


def _answers(reply: str) -> list[str]:
    """Return the answers that a reply marks, or else its lines that are one letter, or else its last line."""
    text = _CORRECT_OPTION_IS.sub("answer is", without_reasoning(reply))
    if final_claims(text) is None:
        short_lines = [line for line in text.splitlines() if len(line) < SHORT_LINE_CHARACTERS]
        lone_letters = [line for line in short_lines if _LONE_LETTER.fullmatch(line)]
        if lone_letters:
            return lone_letters
    return stated(text)


def _options_named(answer: str) -> set[str]:
    """Return the letters of the options that an answer names."""
    answer = without_text_commands(answer[:MAX_ANSWER_CHARACTERS])
    answer = _START_OF_REASON.split(answer)[0].strip("*$. ")
    if _NEGATED_OPTION.search(answer):
        return set()

    # An option's own text may have capitals that name no option, as in "C) Vitamin D".
    option = _LETTER_AND_TEXT.match(answer)
    if option and not _OTHER_OPTIONS.search(option["text"]) and not HEDGE.match(option["text"]):
        return {option["letter"].upper()}

    if len(answer) == 1:
        answer = answer.upper()
    return {(in_brackets or alone).upper() for in_brackets, alone in _OPTION.findall(answer)}
