"""A group as an estimator sees it: the episodes that count, with a reward on every token.

A `BatchGroup` has a `Trajectory` for each episode, and that a `Row` for each trained call. All of a row's
arrays have the shape `[sampled tokens]`. Each is made only when it is first read: GRPO needs one number for
an episode, and at real size the arrays would take gigabytes, and seconds to fill.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rlvr.tokens import TokenArray
from rlvr.types import Call, Episode, Group, KlTarget, Role, Turn, arrays_of, digest

Spans = Callable[[Call], list[tuple[int, int]]]
"""Returns where each sampled token starts and ends in a call's text."""


class Row:
    """A call that is trained.

    Args:
        call: The call.
        turn: The environment's answer to it, if there is an environment.
        state: The environment's state when the call was made.
    """

    def __init__(self, call: Call, turn: Turn | None = None, state: str | None = None) -> None:
        self.call = call
        self.state = state
        self.valid = turn.valid if turn else True
        """Whether the environment took the reply for an action."""
        self.turn_reward = float(turn.reward) if turn else 0.0
        self.length = len(arrays_of(call).sampled_ids)
        """The number of sampled tokens."""
        self.logprobs: TokenArray | np.ndarray = arrays_of(call).logprobs
        """The sampler's, unless the loop has changed them."""
        self.values: dict[Role, np.ndarray] = {}
        """A critic's values, or PRIME's process rewards."""
        self.targets: dict[Role, np.ndarray] = {}
        """What each of those models is to learn."""
        self.kl_target: KlTarget | None = None
        self.was_sampled = True
        """False for a demonstration."""

        self.last_cost = 0.0
        """What `costs` starts with on the last token."""
        self._rewards: np.ndarray | float = self.turn_reward
        """A number stands for a reward on the last token alone."""
        self._advantages: np.ndarray | float = 0.0
        """A number stands for the same advantage on every token."""

    @property
    def rewards(self) -> np.ndarray:
        """A turn's reward is on its last token, and the rest of the episode's on the episode's last token."""
        if not isinstance(self._rewards, np.ndarray):
            self._rewards = self._on_last_token(self._rewards)
        return self._rewards

    def add_rewards(self, rewards: np.ndarray | float) -> None:
        """Add a reward to each token, or a single one to the last."""
        if isinstance(rewards, np.ndarray) or isinstance(self._rewards, np.ndarray):
            self.rewards[-np.size(rewards) :] += rewards
        else:
            self._rewards += rewards

    @cached_property
    def costs(self) -> np.ndarray:
        """The episode's cost is on its last token."""
        return self._on_last_token(self.last_cost)

    @property
    def advantages(self) -> np.ndarray:
        """Estimators write into it. It may be a view of a whole batch's array."""
        if not isinstance(self._advantages, np.ndarray):
            self._advantages = np.full(self.length, self._advantages)
        return self._advantages

    @advantages.setter
    def advantages(self, array: np.ndarray) -> None:
        self._advantages = array

    @property
    def compact_advantages(self) -> np.ndarray:
        """The advantages to read, as `[sampled tokens]`, or as `[1]` if one number stands for them all."""
        return np.atleast_1d(self._advantages)

    @property
    def has_signal(self) -> bool:
        """Whether the policy has anything to learn from it."""
        return bool(self.kl_target or self.compact_advantages.any())

    def fill_advantages(self, advantage: float) -> None:
        """Give every token the same advantage."""
        if isinstance(self._advantages, np.ndarray):
            self._advantages[:] = advantage
        else:
            self._advantages = float(advantage)

    def _on_last_token(self, value: float) -> np.ndarray:
        """Return zeros with a value at the end."""
        array = np.zeros(self.length)
        array[-1] = value
        return array

    @property
    def anchor(self) -> str:
        """GiGPO's key for the state in which the call was made: the environment's, or the last message."""
        return self.state or digest([message["content"] for message in self.call.messages[-1:]])


@dataclass(eq=False)
class Trajectory:
    """An episode that is trained."""

    episode: Episode
    place: int
    """The episode's place in its group."""
    reward: float
    """The score, less every penalty."""
    rows: list[Row]

    def add(self, row: Row, rewards: np.ndarray | float) -> None:
        """Add rewards to a row's tokens, or a single one to its last."""
        row.add_rewards(rewards)
        self.reward += float(np.sum(rewards))


@dataclass(eq=False)
class BatchGroup:
    """A group in a batch. An episode without a score or a trained call is left out of it."""

    group: Group
    trajectories: list[Trajectory]

    @classmethod
    def of(cls, group: Group, agents: Collection[str] | None = None) -> "BatchGroup":
        """Take the calls that `agents` made, or all the calls."""
        trajectories = []
        for place, episode in enumerate(group.episodes):
            if not episode.score:
                continue
            rows = _rows(episode, agents)
            if not rows:
                continue
            from_turns = sum(row.turn_reward for row in rows)
            rows[-1].add_rewards(episode.score.reward - from_turns)
            rows[-1].last_cost = episode.score.parts.get("cost", 0)
            trajectories.append(Trajectory(episode, place, episode.score.reward, rows))
        return cls(group, trajectories)

    @property
    def rewards(self) -> list[float]:
        """The reward of each episode."""
        return [trajectory.reward for trajectory in self.trajectories]

    @property
    def rows(self) -> list[Row]:
        """The rows of all the episodes."""
        return [row for trajectory in self.trajectories for row in trajectory.rows]


def _rows(episode: Episode, agents: Collection[str] | None) -> list[Row]:
    """Return a row for each of an episode's calls that is trained."""
    states = [episode.first_state, *(turn.state for turn in episode.turns)]
    rows = []
    for number, call in enumerate(episode.calls):
        if agents is not None and call.agent not in agents:
            continue
        # Without an environment there are no turns, and a call that met a limit gets no answer.
        turn = episode.turns[number] if number < len(episode.turns) else None
        state = states[number] if number < len(states) else None
        rows.append(Row(call, turn, state))
    return rows
