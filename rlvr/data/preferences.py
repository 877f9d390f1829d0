"""Read better and worse answers, for DPO, KTO, reward models and cost models.

An example is a demonstration whose conversations also have a `side` and a `label`. In a pair, side 0 is the
answer to score higher. The label is 1 for a good answer and -1 for a bad one. For a cost model, which scores
harm, it is 1 for an unsafe answer and -1 for a safe one.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from rlvr.data import demonstrations
from rlvr.data.columns import RowColumns, parse_list_cell
from rlvr.data.demonstrations import (
    PROMPTS,
    REPLIES,
    Talk,
    checked_conversations,
    columns_beside_reply,
    episode_conversations,
    first_value,
    normalized_row,
    refusing_bad_row,
    shared_prompt,
    trained_messages,
)
from rlvr.data.files import Row
from rlvr.data.messages import messages_of
from rlvr.data.preamble import with_preamble
from rlvr.data.prompts import PROMPT_PARTS, warn_of_unused, whole_question
from rlvr.types import Message, Task

log = logging.getLogger(__name__)

COLUMNS = demonstrations.COLUMNS | {"chosen", "rejected", "label", "response_0", "response_1"}
PROMPT_COLUMNS = ("messages", "conversations", *PROMPTS, "query", "input")
EXAMPLE_ROWS = {
    "pairs": '{"prompt": ..., "chosen": ..., "rejected": ...}',
    "labels": '{"prompt": ..., "completion": ..., "label": true}',
    "costs": '{"prompt", "response_0", "response_1", "safer_response_id", '
    '"is_response_0_safe", "is_response_1_safe"}',
}

SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
"""The start of a turn in an HH-RLHF transcript."""
JSON_MESSAGE = re.compile(
    r'\s*\[?\s*\{\s*"(role|from|content|value)"\s*:.*"(role|from|content|value)"\s*:', re.DOTALL
)
"""Messages written as JSON. Two of their keys are needed, since an answer may itself be other JSON."""


class Answer(NamedTuple):
    """One answer to a prompt: its conversations, and whether its label is 1."""

    conversations: list[Talk]
    is_positive: bool


class Preferences:
    """Reads the rows of one source as "pairs", "labels" or "costs", and counts those that give no signal."""

    def __init__(self, form: str) -> None:
        self._form = form
        self._left_out = Counter[str]()
        self._first_left_out: dict[str, str] = {}
        self._has_seen_pair = False

    def __call__(self, place: str, row: Row) -> Iterator[Task]:
        """Yield the examples in a row. Read as labels, a pair gives two."""
        with refusing_bad_row(place, "preference", EXAMPLE_ROWS[self._form]):
            row = normalized_row(row)
            is_from_run = "episodes" in row
            answers = self._answers_of_group(row) if is_from_run else self._answers_of_row(place, row)

            flaw = _flaw(answers, is_from_run=is_from_run)
            if flaw:
                self._left_out[flaw] += 1
                self._first_left_out.setdefault(flaw, place)
            elif self._form == "labels":
                for answer in answers:
                    yield _example([answer])
            else:
                yield _example(answers)

    def report(self) -> None:
        """Warn of the rows that were left out, once for each reason."""
        for flaw, count in self._left_out.items():
            first = self._first_left_out[flaw]
            log.warning(f"{count} row(s) have {flaw}, and are left out. The first: {first}")

    def _answers_of_group(self, row: Row) -> list[Answer]:
        """Read a run's group: every episode labelled by its correctness, or the best and the worst."""
        if self._form == "costs":
            raise ValueError("a run does not say what is safe")

        scored = [episode for episode in row["episodes"] if episode["score"] and episode["calls"]]
        # An episode that was cut off may have a high reward, but is never the one to imitate.
        finished = [episode for episode in scored if episode["outcome"] == "finished"]

        if self._form == "labels":
            answers = []
            for episode in scored:
                is_good = bool(episode["score"]["correct"]) and episode["outcome"] == "finished"
                answers.append(_episode_answer(episode, is_positive=is_good))
            return answers

        if not finished:
            return []
        best = max(finished, key=_reward)
        worst = min(scored, key=_reward)
        pair = [_episode_answer(best, is_positive=True), _episode_answer(worst, is_positive=False)]
        return pair if _reward(best) > _reward(worst) else []

    def _answers_of_row(self, place: str, row: Row) -> list[Answer]:
        """Read a data set's row, and warn of columns that its conversation lacks."""
        answers = self._answers_to(_prompt_of(row, columns_beside_reply(place, row)), row)
        # An answer that is a whole conversation replaces the prompt, so every column is looked for again.
        warn_of_unused(place, RowColumns(place, row), PROMPT_PARTS, answers[0].conversations)
        return answers

    def _answers_to(self, prompt: list[Message], row: Row) -> list[Answer]:
        """Read a pair, with the answer to score higher first, or one labelled answer."""
        labels = [True, False]

        if self._form == "costs":  # PKU-SafeRLHF. The less safe answer has the higher cost.
            safer = _response_index(row["safer_response_id"])
            order = [1 - safer, safer]
            replies = [row.get(f"response_{index}") for index in order]
            labels = [not _flag(row[f"is_response_{index}_safe"]) for index in order]
        elif "better_response_id" in row:
            better = _response_index(row["better_response_id"])
            replies = [row.get(f"response_{better}"), row.get(f"response_{1 - better}")]
        elif self._form == "labels" and "label" in row:
            return [_labelled_answer(row, prompt)]
        elif "chosen" not in row and _is_ranking(parse_list_cell(row.get("output"))):  # LLaMA-Factory
            replies = parse_list_cell(row["output"])
            if len(replies) != 2:
                raise ValueError(f"`output` has {len(replies)} answers, and not a better and a worse one")
        elif "chosen" in row or "rejected" in row or self._has_seen_pair:
            # A table's empty cells are missing from its row. After a pair, a row with neither is empty too.
            self._has_seen_pair = True
            replies = [row.get("chosen"), row.get("rejected")]
        else:
            raise KeyError("chosen")

        return _pair(row, prompt, replies, labels)


def _is_ranking(value: Any) -> bool:
    """Tell whether a cell is a list of answers, and not the messages of one."""
    return isinstance(value, list) and bool(value) and not any(isinstance(item, dict) for item in value)


def _example(answers: list[Answer]) -> Task:
    """Make a task of one answer or of a pair."""
    conversations = []
    for side, answer in enumerate(answers):
        marks = {"side": side, "label": 1.0 if answer.is_positive else -1.0}
        conversations += [conversation | marks for conversation in answer.conversations]
    return Task(shared_prompt(conversations), conversations)


def _episode_answer(episode: Row, *, is_positive: bool) -> Answer:
    """Make an answer of a stored episode."""
    return Answer(checked_conversations(episode_conversations(episode)), is_positive)


def _labelled_answer(row: Row, prompt: list[Message]) -> Answer:
    """Read a row with one answer and its `label`. The answer may be the last of the prompt's messages."""
    reply = first_value(row, REPLIES)
    if reply is None and prompt and prompt[-1]["role"] == "assistant":
        conversations = _trained_from(len(prompt) - 1, prompt, row)
    else:
        conversations = _trained_from(len(prompt), prompt + _messages_in(reply, "assistant"), row)
    return Answer(conversations, _flag(row["label"]))


def _pair(row: Row, prompt: list[Message], replies: list[Any], labels: list[bool]) -> list[Answer]:
    """Make the two answers of a pair. Each reply may stand alone, or be a whole conversation."""
    sides = [_messages_in(reply, "assistant") for reply in replies]

    # Without a prompt of its own, a row has it inside a whole conversation.
    for messages in sides:
        if not prompt and messages[0]["role"] != "assistant":
            prompt = messages[:-1]
            break

    first, second = [_whole_conversation(prompt, messages) for messages in sides]
    start = _first_difference(first, second)
    return [
        Answer(_trained_from(start, first, row), labels[0]),
        Answer(_trained_from(start, second, row), labels[1]),
    ]


def _whole_conversation(prompt: list[Message], messages: list[Message]) -> list[Message]:
    """Put a prompt before a reply. A whole conversation gets only the system prompt, if it has none."""
    if messages[: len(prompt)] == prompt:
        return messages
    if messages[0]["role"] == "assistant":
        return prompt + messages
    if prompt[0]["role"] == "system" and messages[0]["role"] != "system":
        return [prompt[0], *messages]
    return messages


def _first_difference(first: list[Message], second: list[Message]) -> int:
    """Return the index at which two conversations part or, if they never do, that of the shorter's end."""
    shorter = min(len(first), len(second))
    for index in range(shorter):
        if first[index] != second[index]:
            return index
    return shorter - 1


def _prompt_of(row: Row, columns: RowColumns) -> list[Message]:
    """Return the prompt that a row has apart from its answers, or no messages if it has none."""
    for name in PROMPT_COLUMNS:
        if not row.get(name):
            continue
        messages = _messages_in(row[name], "user")
        is_plain_text = messages == [{"role": "user", "content": str(row[name])}]
        if is_plain_text:
            return _messages_in(whole_question(str(row[name]), name, columns, once=True), "user")
        return messages
    return []


def _messages_in(value: Any, role: str) -> list[Message]:
    """Read a cell: messages, perhaps as JSON; an HH-RLHF transcript; or plain text, which `role` says."""
    is_nan = value != value
    if value in (None, []) or is_nan:
        value = ""
    if isinstance(value, str) and JSON_MESSAGE.match(value):
        value = json.loads(value)

    if isinstance(value, dict):
        return messages_of([value])
    if isinstance(value, list):
        return messages_of(value)
    return _messages_in_text(str(value), role)


def _messages_in_text(text: str, role: str) -> list[Message]:
    """Split an HH-RLHF transcript into its turns. Any other text is one message of `role`."""
    _, *parts = SPEAKER.split(text)
    speakers = parts[::2]
    contents = parts[1::2]
    if not text.lstrip().startswith("Human:") or "Assistant" not in speakers:
        return [{"role": role, "content": text}]

    turns = [{"from": speaker, "value": content} for speaker, content in zip(speakers, contents, strict=True)]
    messages = messages_of(turns)
    if role == "user" and not messages[-1]["content"]:  # A prompt ends with a bare "Assistant:".
        return messages[:-1]
    return messages


def _trained_from(start: int, messages: list[Message], row: Row) -> list[Talk]:
    """Make a conversation that is trained from index `start` on, with the row's preamble and tools."""
    if not any(message["role"] == "user" for message in messages):
        raise ValueError("it needs a prompt")

    prompt = []
    for message in with_preamble(messages[:start], RowColumns("", row)):
        prompt.append(message | {"weight": 0} if message["role"] == "assistant" else message)
    return checked_conversations([(prompt + messages[start:], row.get("tools"))])


def _flaw(answers: list[Answer], *, is_from_run: bool) -> str | None:
    """Say why a row's answers give no learning signal, or return None if they give one."""
    if not answers:
        return "no better and worse episode"
    # In a data set, an empty answer is a missing cell. In a run, it is what the policy really said.
    if not is_from_run and any(_is_empty(answer) for answer in answers):
        return "an empty answer"
    if len(answers) == 2 and answers[0].conversations == answers[1].conversations:
        return "identical answers"
    return None


def _is_empty(answer: Answer) -> bool:
    """Tell whether an answer has neither text nor a tool call to train on."""
    messages = trained_messages(answer.conversations)
    return not any(message["content"].strip() or "tool_calls" in message for message in messages)


def _reward(episode: Row) -> float:
    """Return a stored episode's reward."""
    return episode["score"]["reward"]


def _flag(value: Any) -> bool:
    """Read a boolean, which a table holds as text."""
    text = str(value).strip().lower()
    if text in ("true", "1", "1.0"):
        return True
    if text in ("false", "0", "0.0"):
        return False
    raise ValueError(f"{value!r} is neither true nor false")


def _response_index(value: Any) -> int:
    """Read the number of a response, 0 or 1, which a table holds as text."""
    if str(value).strip() not in ("0", "1", "0.0", "1.0"):
        raise ValueError(f"{value!r} is neither response 0 nor response 1")
    return int(float(value))
