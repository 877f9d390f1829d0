"""The nouns, in the order that data flows: Task, Call, Episode, Group, Sample."""

import hashlib
import json
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
Metrics = dict[str, float]
Progress = Callable[[int, int], None]
"""Told how many parts are done, and how many there are."""

Outcome = Literal["finished", "truncated", "prompt_too_long", "failed"]


def digest(*parts: object) -> str:
    """Hash JSON-like values, with the same result in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def derive_seed(*parts: object) -> int:
    """Make an independent 60-bit seed for the thing that `parts` name."""
    return int(digest(*parts)[:15], 16)


def _tidy(value: Any) -> Any:
    """Remove the differences between texts that nobody sees."""
    return (
        unicodedata.normalize("NFC", value).replace("\xa0", " ").strip() if isinstance(value, str) else value
    )


@dataclass(frozen=True)
class Task:
    """A prompt (a user message, or a list of chat messages) and what a reward needs to grade the reply."""

    prompt: str | list[Message]
    reference: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def messages(self) -> list[Message]:
        """The prompt as chat messages."""
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def id(self) -> str:
        """A hash of the prompt, so that the same question has the same id in every file."""
        return digest([{key: _tidy(value) for key, value in m.items()} for m in self.messages])[:16]


@dataclass(frozen=True)
class Call:
    """One request to the policy, exactly as the engine saw and answered it."""

    messages: list[Message]
    text: str
    prompt_ids: list[int]
    sampled_ids: list[int]
    logprobs: list[float]
    versions: list[int]
    """For each sampled token, the number of steps that its weights had been trained for."""
    truncated: bool


@dataclass(frozen=True)
class Score:
    """A reward. `correct` feeds `eval_accuracy`; left out, it means a reward of at least 1.

    The mean of each of `parts` is logged as `reward/NAME`.
    """

    reward: float
    correct: bool | None = None
    explanation: str = ""
    parts: dict[str, float] = field(default_factory=dict)


@dataclass
class Episode:
    """One attempt at a task. Without a score it is neither trained on nor part of a baseline."""

    calls: list[Call] = field(default_factory=list)
    response: str = ""
    """The agent's final answer."""
    outcome: Outcome = "finished"
    error: str = ""
    score: Score | None = None
    advantage: float = 0.0


@dataclass
class Group:
    """The episodes of one task."""

    task: Task
    episodes: list[Episode]


@dataclass(frozen=True, eq=False)
class Sample:
    """A call as the trainer sees it, with an advantage for each sampled token. Compared by identity."""

    prompt_ids: list[int]
    sampled_ids: list[int]
    logprobs: list[float]
    advantages: list[float]
    group: int
    episode: int
    """The episode's place in its group."""
