"""Read multi-hop questions with their passages kept apart, from rows of HotpotQA, 2Wiki or MuSiQue."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rlvr.data.config import Columns, Source, parts_of
from rlvr.data.files import Row
from rlvr.data.formats import to_task
from rlvr.data.prompts import listed_passages
from rlvr.data.rows import source_rows
from rlvr.errors import RunError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    """A multi-hop question with its answer and its passages. A passage is a title, a newline and a text."""

    text: str
    reference: Any
    supporting: list[str]
    """The passages that the answer follows from."""
    distracting: list[str]
    """The passages that only seem to be relevant."""


def read_questions(key: str, source: Source) -> list[Question]:
    """Read the answerable questions of the files or hub data sets that config `key` names."""
    questions: list[Question | None] = []
    for part in parts_of(source):
        if "_target_" in part or "weight" in part or "columns" in part:
            raise RunError(f"{key}: give files or hub data sets, without `weight` or `columns`.")
        rows = islice(source_rows(key, part), part.get("skip", 0), None)
        rows = islice(rows, part.get("limit"))
        questions += [_question(place, row) for place, row in rows]

    answerable = [question for question in questions if question is not None]
    if not answerable:
        raise RunError(f"{key} has no question with an answer. Check the source, and its `skip`.")

    left_out = len(questions) - len(answerable)
    if left_out:
        log.warning(
            f"{key}: {left_out} of {len(questions)} questions lack an answer or its passages, "
            "and are left out."
        )
    return answerable


def passages_of(questions: list[Question]) -> Iterator[str]:
    """Yield all the passages of these questions."""
    for question in questions:
        yield from question.supporting
        yield from question.distracting


def _question(place: str, row: Row) -> Question | None:
    """Read one row, or return None if its question cannot be answered."""
    try:
        text = row["question"].strip()
        passages = _musique_passages(row) if "paragraphs" in row else _hotpot_passages(row)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise RunError(
            f"{place}: the row is not in the shape of HotpotQA, 2Wiki or MuSiQue ({error!r}). "
            "It needs `question`, and `context` with `supporting_facts`, or `paragraphs`."
        ) from error

    task, _ = to_task(place, row, Columns())
    if task.reference is None or not passages or row.get("answerable") is False:
        return None

    supporting = list(dict.fromkeys(passage for passage, supports in passages if supports))
    if not supporting:
        raise RunError(f"{place}: none of the row's passages is marked as supporting. Mend or remove it.")
    distracting = list(dict.fromkeys(passage for passage, _ in passages if passage not in supporting))
    return Question(text, task.reference, supporting, distracting)


def _musique_passages(row: Row) -> list[tuple[str, bool]]:
    """Return each passage of a MuSiQue row, and whether it supports the answer."""
    passages = []
    for paragraph in row["paragraphs"]:
        passage = f"{paragraph['title']}\n{paragraph['paragraph_text'].strip()}"
        passages.append((passage, paragraph["is_supporting"]))
    return passages


def _hotpot_passages(row: Row) -> list[tuple[str, bool]]:
    """Return each passage of a HotpotQA or 2Wiki row, and whether it supports the answer.

    If a supporting passage is missing from the row, the question cannot be answered, and none is returned.
    """
    context = listed_passages(row["context"])
    facts = row["supporting_facts"]
    fact_titles = facts["title"] if isinstance(facts, dict) else [title for title, _ in facts]
    supporting_titles = {_single_spaced(title) for title in fact_titles}

    titles = set()
    passages = []
    for raw_title, sentences in context:
        title = _single_spaced(raw_title)
        text = _single_spaced(" ".join(sentences))
        titles.add(title)
        passages.append((f"{title}\n{text}", title in supporting_titles))

    if supporting_titles - titles:
        return []
    return passages


def _single_spaced(text: str) -> str:
    """Leave one space between words."""
    return " ".join(text.split())
