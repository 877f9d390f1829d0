"""The nouns, in the order that data flows: Task, Call, Episode, Group, Sample."""

import hashlib
import json
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from rlvr.tokens import ListsInArrays, TokenArray, kept_array, kept_in_arrays

Message = dict[str, Any]
Tool = dict[str, Any]
"""A function's schema, as OpenAI's chat completions take it."""
Metrics = dict[str, float]
Progress = Callable[[int, int], None]
"""Told how many parts are done, and how many there are."""

Limit = Literal["truncated", "turn_limit", "token_limit", "time_limit", "prompt_too_long"]
Role = Literal["policy", "critic", "cost_critic", "process"]
"""The models that a trainer can train. The last is PRIME's process reward model."""
Outcome = Literal["finished", "malformed", "no_calls", "failed"] | Limit
LIMITS = get_args(Limit)


def digest(*parts: object) -> str:
    """Hash JSON-like values, with the same result in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def derive_seed(*parts: object) -> int:
    """Make an independent 60-bit seed for the thing that `parts` name."""
    return int(digest(*parts)[:15], 16)


def tool_call(id_: str, name: str, arguments: Any) -> dict[str, Any]:
    """Make an item of a message's `tool_calls`. Chat templates want the arguments parsed."""
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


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


@kept_in_arrays("prompt_ids", "sampled_ids", "logprobs", "versions")
@dataclass(frozen=True)
class Call(ListsInArrays):
    """One request to the policy, exactly as the engine saw and answered it.

    The ids, log-probabilities and versions are kept in arrays, and made into lists when you read them.
    Changing such a list does not change what is trained.
    """

    messages: list[Message]
    text: str
    """The whole reply, with its reasoning and the markup of its tool calls."""
    prompt_ids: list[int]
    sampled_ids: list[int]
    logprobs: list[float]
    versions: list[int]
    """For each sampled token, the number of steps that its weights had been trained for."""
    truncated: bool
    reply: Message = field(default_factory=dict)
    """The reply as a message: `content`, and any `reasoning_content` and `tool_calls`."""
    tools: list[Tool] = field(default_factory=list)
    agent: str = ""
    """The name of the Agents SDK agent that asked, or else the model that the request named."""
    start: float = 0.0
    end: float = 0.0
    """Like every `start` and `end`, in seconds since 1970."""


class CallArrays(NamedTuple):
    """The fields of a `Call` that have a value for each token, as they are kept."""

    prompt_ids: TokenArray
    sampled_ids: TokenArray
    logprobs: TokenArray
    versions: TokenArray


def arrays_of(call: Call) -> CallArrays:
    """Return a call's arrays. The library reads these, since even `len(call.prompt_ids)` builds a list."""
    return CallArrays(*[kept_array(call, name) for name in CallArrays._fields])


@dataclass(frozen=True)
class Turn:
    """What an environment's `step` returns, and its `reset` may."""

    observation: str | list[Any] = ""
    """The next user message; after tool calls, the result of each; or from `reset`, messages."""
    reward: float = 0.0
    done: bool = False
    state: str | None = None
    """Equal whenever the environment is in the same state. Left out, the observation stands for it."""
    valid: bool = True
    """Whether the reply was an action at all."""


@dataclass(frozen=True)
class JudgeCall:
    """A case that was put to the judge, and its verdict."""

    model: str
    messages: list[Message]
    verdict: bool | int
    explanation: str
    start: float
    end: float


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
    """Why it ended, unless it finished."""
    score: Score | None = None
    advantage: float = 0.0
    """The mean over its tokens."""
    turns: list[Turn] = field(default_factory=list)
    """An environment's answer to each call."""
    first_state: str | None = None
    judge_calls: list[JudgeCall] = field(default_factory=list)
    start: float = 0.0
    end: float = 0.0


@dataclass
class Group:
    """The episodes of one task."""

    task: Task
    episodes: list[Episode]
    draw: int = 0
    """The task's number in the run's order, or its place in an evaluation set."""
    greedy: Episode | None = None
    """ReMax's baseline, which is not trained on."""
    snippets: list[dict[str, Any]] = field(default_factory=list)
    """DiDPO's groups of similar code."""


@dataclass(frozen=True, eq=False)
class Sample:
    """A call as the trainer sees it, with an advantage for each sampled token. Compared by identity.

    For a critic, `logprobs` holds its earlier values and `advantages` their targets. For a model that
    learns from labels, `advantages` repeats the answer's: 1 or -1.
    """

    prompt_ids: list[int] | TokenArray
    sampled_ids: list[int] | TokenArray
    logprobs: list[float] | TokenArray
    advantages: list[float] | TokenArray
    group: int
    episode: int
    """The episode's place in its group."""
