"""The data that flows through a run.

An agent works on a `Task` by making `Call`s to the policy. They form an `Episode`, which a reward gives a
`Score`. The episodes of one task are a `Group`, and each call that is trained on becomes a `Sample`.
"""

import hashlib
import json
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from rlvr.content import given_prompt, images_in
from rlvr.experts import NO_EXPERTS, LentExperts, RoutedExperts
from rlvr.images import Image, PlacedImage
from rlvr.tokens import ListsInArrays, TokenArray, kept_array, kept_in_arrays

Message = dict[str, Any]
"""A chat message, with a `role` and its `content`."""
Tool = dict[str, Any]
"""A function's schema, as OpenAI's chat completions take it."""
Metrics = dict[str, float]
"""Numbers to log, by their names."""
Progress = Callable[[int, int], None]
"""A callback that is told how many parts of some work are done, and how many there are."""

Limit = Literal["truncated", "turn_limit", "token_limit", "time_limit", "prompt_too_long"]
"""The outcomes of an episode that a limit cut short."""
Role = Literal["policy", "critic", "cost_critic", "process"]
"""The models that a trainer can train. The last is PRIME's process reward model."""
ModelName = Role | Literal["reference", "teacher"]
"""Those, and the two frozen models that can only be asked."""
Outcome = Literal["finished", "malformed", "no_calls", "failed"] | Limit
"""How an episode ended. `Episode.outcome` describes each."""
LIMITS = get_args(Limit)

SEED_HEX_DIGITS = 15
"""60 bits, which fit a signed 64-bit integer."""
TASK_ID_HEX_DIGITS = 16


def digest(*parts: object) -> str:
    """Hash JSON-like values into a hex string. Unlike `hash`, it is the same in every process."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def derive_seed(*parts: object) -> int:
    """Make an independent seed for the thing that `parts` name, as in `derive_seed(seed, "eval")`."""
    return int(digest(*parts)[:SEED_HEX_DIGITS], base=16)


def tool_call(id_: str, name: str, arguments: Any) -> dict[str, Any]:
    """Make an item of a message's `tool_calls`. Chat templates want the arguments parsed."""
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def _normalized(value: Any) -> Any:
    """Remove the invisible differences between texts. Any other value is returned as it is."""
    if isinstance(value, list) and images_in([{"content": value}]):
        return [part | {"text": _normalized(part["text"])} if "text" in part else part for part in value]
    if not isinstance(value, str):
        return value
    text = unicodedata.normalize("NFC", value)
    return text.replace("\N{NO-BREAK SPACE}", " ").strip()


@dataclass(frozen=True)
class Task:
    """A prompt, and what a reward needs to grade the reply. It is one row of a data set.

    Example:
        `rlvr.Task("What is 6 times 7?", reference="42", metadata={"level": 1})`
    """

    prompt: str | list[Any]
    """The text of one user message, or a list of chat messages.

    With images, it is `[image, "text"]`, or messages with such lists as their content. The task then turns
    those into OpenAI's content parts. See [Images](vision.md).
    """
    reference: Any = None
    """What the reward checks against, such as the right answer or a program's tests."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """Anything else that the agent or the reward may use. A data file's other columns end up here."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "prompt", given_prompt(self.prompt))

    @property
    def messages(self) -> list[Message]:
        """The prompt as chat messages."""
        if isinstance(self.prompt, str):
            return [{"role": "user", "content": self.prompt}]
        return self.prompt

    @property
    def images(self) -> list[Image]:
        """The images in the prompt, in order."""
        return images_in(self.messages)

    @property
    def id(self) -> str:
        """A hash of the prompt, so that the same question has the same id in every file.

        If all the tasks of a source have one prompt, a hash of the reference and the metadata follows it.
        """
        messages = []
        for message in self.messages:
            messages.append({key: _normalized(value) for key, value in message.items()})
        return digest(messages)[:TASK_ID_HEX_DIGITS]


@kept_in_arrays("prompt_ids", "sampled_ids", "logprobs", "versions")
@dataclass(frozen=True)
class Call(ListsInArrays):
    """One request to the policy and its reply, exactly as the engine saw and sampled them.

    The ids, log-probabilities and versions are kept in arrays, and made into lists when you read them.
    Changing such a list does not change what is trained. All four are empty if the policy is the endpoint
    `eval.url`, which gives only text.
    """

    messages: list[Message]
    """The conversation that the policy was asked to continue, without this call's reply."""
    text: str
    """The whole reply, with its reasoning in `<think>` tags and the markup of its tool calls."""
    prompt_ids: list[int]
    """The token ids that the engine was given, after the chat template. They are context, and get no loss."""
    sampled_ids: list[int]
    """The token ids that the engine sampled, with any stop token. These are what is trained."""
    logprobs: list[float]
    """For each of `sampled_ids`, the log-probability with which the engine sampled it."""
    versions: list[int]
    """For each of `sampled_ids`, the number of steps that the weights which sampled it had been trained for.

    They differ within a call if new weights arrived while it was generated.
    """
    truncated: bool
    """Whether the reply ran out of tokens before it reached a stop token or a stop string."""
    reply: Message = field(default_factory=dict)
    """The reply as a message: `content`, and any `reasoning_content` and `tool_calls`."""
    tools: list[Tool] = field(default_factory=list)
    """The schemas of the functions that the request offered to the policy."""
    agent: str = ""
    """The name of the Agents SDK agent that asked, or else the model that the request named.

    `train.agents` chooses the calls to train on by this.
    """
    start: float = 0.0
    """When the request came, in seconds since 1970."""
    end: float = 0.0
    """When the reply was complete, in seconds since 1970."""
    images: tuple[PlacedImage, ...] = ()
    """The prompt's images in order. Each has its `image`, and its `start` and `length` in `prompt_ids`.

    A run stores only `messages`, which have them too.
    """


class CallArrays(NamedTuple):
    """The fields of a `Call` that have a value for each token, as the arrays that they are kept in."""

    prompt_ids: TokenArray
    sampled_ids: TokenArray
    logprobs: TokenArray
    versions: TokenArray


def arrays_of(call: Call) -> CallArrays:
    """Return a call's arrays. The library reads these, since even `len(call.prompt_ids)` builds a list."""
    return CallArrays(
        kept_array(call, "prompt_ids"),
        kept_array(call, "sampled_ids"),
        kept_array(call, "logprobs"),
        kept_array(call, "versions"),
    )


def keep_experts(call: Call, experts: RoutedExperts) -> None:
    """Give a new call the experts of all its tokens but the last, for router replay.

    They are no field, so they are not stored, and a call that is made anew with other tokens has none.
    """
    object.__setattr__(call, "_experts", experts)


def experts_of(call: Call) -> RoutedExperts:
    """Return what `keep_experts` gave a call, or else an empty record."""
    return getattr(call, "_experts", NO_EXPERTS)


@dataclass(frozen=True)
class Turn:
    """An environment's answer to one reply of the policy. Its `step` returns one, and its `reset` may.

    Example:
        `rlvr.Turn("No. Again.", reward=float(won), done=won)`
    """

    observation: Any = ""
    """What the policy sees next.

    This is the text of a user message. After tool calls it may be a list with the result of each, and from
    `reset` it may be a list of chat messages. An image, or `[image, "text"]`, may stand for any text.
    """
    reward: float = 0.0
    """The reward for this turn alone. `reward=turns` adds these up to the episode's score."""
    done: bool = False
    """Whether the episode ends here. The policy then does not see `observation`."""
    state: str | None = None
    """A text that is equal whenever the environment is in the same state. Left out, the observation is used.

    GiGPO compares the calls that start from the same state. `Episode.turns` keeps only a hash of it.
    """
    valid: bool = True
    """Whether the reply was an action at all. If not, GiGPO and DiDPO subtract their `invalid_penalty`."""


@dataclass(frozen=True)
class JudgeCall:
    """A question that a reward put to the LLM judge, and the answer."""

    model: str
    """The judge's model."""
    messages: list[Message]
    """What the judge was asked."""
    verdict: bool | int
    """Whether the answer is right, or with a rubric, its points."""
    explanation: str
    """The judge's reason for its verdict."""
    start: float
    """When the judge was asked, in seconds since 1970."""
    end: float
    """When it had answered, in seconds since 1970."""


@dataclass(frozen=True)
class Score:
    """The grade of one episode. A reward function returns one, or just a number for its `reward`.

    Example:
        `rlvr.Score(0.5, correct=False, explanation="2 of 4 tests passed", parts={"format": 1.0})`
    """

    reward: float
    """The number that training maximises. It must be finite, and may be on any scale."""
    correct: bool | None = None
    """Whether the task was solved, for `pass_rate` and `eval_accuracy`. Left out, `reward >= 1` decides."""
    explanation: str = ""
    """The reason for this reward, for people to read. It is stored with the episode, and not trained on."""
    parts: dict[str, float] = field(default_factory=dict)
    """More numbers to follow, by name. The mean of each is logged as `reward/NAME`."""


@dataclass
class Episode:
    """One attempt of the agent at a task, which other libraries call a rollout or a trajectory."""

    calls: list[Call] = field(default_factory=list)
    """Every call that the agent made to the policy. A task with a single turn has one."""
    response: str = ""
    """The agent's final answer, without the policy's thinking. This is what most rewards grade."""
    outcome: Outcome = "finished"
    """How the episode ended.

    - `finished`: the agent came to its end.
    - `truncated`: the last reply ran out of tokens.
    - `malformed`: the policy wrote a tool call or structured output that could not be used.
    - `turn_limit`, `token_limit`: it met `rollout.max_turns` or `rollout.max_episode_tokens`.
    - `prompt_too_long`: a prompt passed `rollout.max_prompt_tokens`.
    - `no_calls`: the agent never called the policy.
    - `time_limit`: the agent and its tools took over `rollout.max_episode_seconds`.
    - `failed`: the agent, a tool or the reward raised.
    """
    error: str = ""
    """Why the episode ended, in words. Empty if it finished."""
    score: Score | None = None
    """The reward's grade. An episode without one is neither trained on nor part of a baseline.

    It is None before grading, if the reward returned None, and for an end that is not the policy's doing:
    `failed`, `time_limit`, or a first prompt that is too long.
    """
    advantage: float = 0.0
    """The mean advantage of its tokens, once those are estimated. It is for the records: no loss reads it."""
    turns: list[Turn] = field(default_factory=list)
    """The environment's answer to each call. Empty if the agent is not an environment."""
    first_state: str | None = None
    """A hash of the environment's state after `reset`, as `Turn.state` is of the state after a step."""
    judge_calls: list[JudgeCall] = field(default_factory=list)
    """What the reward asked the LLM judge about this episode, with the verdicts."""
    start: float = 0.0
    """When the agent started, in seconds since 1970."""
    end: float = 0.0
    """When the episode had ended and been graded, in seconds since 1970."""


@dataclass
class Group:
    """The episodes that were rolled out for one task. Estimators such as GRPO's compare their rewards."""

    task: Task
    """The task that all the episodes attempted."""
    episodes: list[Episode]
    """The attempts, those without a score included. In training there are `rollout.group_size` of them."""
    draw: int = 0
    """The task's number in the order in which the run takes tasks, or its index in an evaluation set.

    The episodes' seeds are derived from it.
    """
    greedy: Episode | None = None
    """For ReMax, one more episode, decoded greedily. Its reward is the baseline, and it is not trained on."""
    snippets: list[dict[str, Any]] = field(default_factory=list)
    """For DiDPO, the sets of similar code that it found among the episodes. They are for the records."""


class KlTarget(NamedTuple):
    """The distribution that the policy is drawn toward at each of a call's sampled tokens."""

    ids: np.ndarray
    """[sampled tokens, k]: the tokens at which it is known."""
    logprobs: np.ndarray
    """[sampled tokens, k]: their log-probabilities. An entry of minus infinity is left out."""
    coef: float
    """The weight of the KL in the loss."""
    reverse: bool
    """Whether that is KL(policy || target), and not KL(target || policy)."""


@dataclass(frozen=True, eq=False)
class Sample:
    """A call as the trainer sees it. Samples are compared by identity."""

    prompt_ids: list[int] | TokenArray
    """The context, which gets no loss."""
    sampled_ids: list[int] | TokenArray
    """The tokens to train on."""
    logprobs: list[float] | TokenArray
    """For each of `sampled_ids`, the engine's log-probability. For a critic, its own earlier value."""
    advantages: list[float] | TokenArray
    """For each of `sampled_ids`, its advantage.

    For a critic, these are the targets of its values. For a model that learns from labels, they repeat the
    answer's label: 1 or -1.
    """
    group: int
    """The index of the call's group in the batch."""
    episode: int
    """The index of the call's episode in its group."""
    kl_target: KlTarget | None = None
    """What `batch.set_kl_target` has given it."""
    was_sampled: bool = True
    """False for a demonstration in an RL step, whose `logprobs` mean nothing."""
    experts: RoutedExperts | LentExperts = NO_EXPERTS
    """For router replay, the experts of its tokens from the prompt's first on. Any others route freely."""
    images: tuple[PlacedImage, ...] = ()
    """The images of `prompt_ids`, in order. An image token anywhere else is an ordinary token."""
