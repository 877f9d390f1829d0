"""The reward `choice`."""

import re

from rlvr.rewards.base import UnusableError, accepted_answers
from rlvr.rewards.verifiers.answers import HEDGE, final_claims, stated, unwrapped, without_reasoning
from rlvr.types import Episode, Score, Task

_OPTION = re.compile(r"\(([A-Za-z])\)|(?<![\w'.-])(?!(?:I|A) (?!or\b|and\b|is\b)[a-z])([A-Z])(?![\w'-])")
_LABELLED = re.compile(r"\(?([A-Z](?=[).:]| \()|[a-z](?=\)))[).:]? (.*)")
_RIVALS = re.compile(
    r"^\W*(?:and|or)\b|\bor \(?[A-Z]\b|"
    r"(?<![a-z] )\b[A-Z][):]|\b[A-Z][):] \S|\b[A-Z]\. .*\b[A-Z]\. |^(?:\W*[A-Z]\b)+\W*$"
)
_BARE = re.compile(r"\W*[A-Z]\W*")


def choice(task: Task, episode: Episode) -> Score:
    """Give 1 if the answer names one option, and its letter is the reference."""
    letters = {unwrapped(text).strip("(). ").upper() for text in accepted_answers(task.reference)}
    if not all(re.fullmatch("[A-Z]", letter) for letter in letters):
        raise UnusableError(f"the reference {str(task.reference)[:80]!r} is not an option's letter")
    text = re.sub(
        r"\b(?:correct|right|best) (?:option|choice) is", "answer is", without_reasoning(episode.response)
    )
    bare = (
        [line for line in text.splitlines() if len(line) < 20 and _BARE.fullmatch(line)]
        if final_claims(text) is None
        else []
    )
    named = set[str]().union(*map(_named, bare or stated(text)))
    explanation = f"chose {', '.join(sorted(named)) or 'none'}"
    return Score(float(len(named) == 1 and named <= letters), None, explanation)


def _named(answer: str) -> set[str]:
    """Return the options that an answer names. An option's own text may have capitals: "Vitamin C"."""
    answer = re.split(r" (?:because|since|as)\b|, not\b", unwrapped(answer[:1000]))[0].strip("*$. ")
    if re.search(r"(?:\bnot|n't) (?:option )?\(?[A-Z]\b", answer):
        return set()
    if (
        (labelled := _LABELLED.match(answer))
        and not _RIVALS.search(labelled[2])
        and not HEDGE.match(labelled[2])
    ):
        return {labelled[1].upper()}
    return {(a or b).upper() for a, b in _OPTION.findall(answer.upper() if len(answer) == 1 else answer)}
