"""A group as an estimator sees it: the episodes that count, with a reward on every token."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from rlvr.types import Call, Episode, Group, Role, arrays_of, digest

Spans = Callable[[Call], list[tuple[int, int]]]
"""Returns where each sampled token starts and ends in a call's text."""


@dataclass(eq=False)
class Row:
    """A call that is trained. A turn's reward is on its last token, and the rest on the episode's last."""

    call: Call
    rewards: np.ndarray
    advantages: np.ndarray
    state: str | None
    """The environment's state when the call was made, if there is an environment."""
    valid: bool
    costs: np.ndarray
    """The cost is on the episode's last token."""
    values: dict[Role, np.ndarray] = field(default_factory=dict)
    """What each of the other models says of the tokens."""
    targets: dict[Role, np.ndarray] = field(default_factory=dict)
    """What each is to learn."""

    @property
    def anchor(self) -> str:
        """Stands for the state in which the call was made. Without an environment, its last message does."""
        return self.state or digest([message["content"] for message in self.call.messages[-1:]])


@dataclass(eq=False)
class Trajectory:
    """An episode, and its reward with every penalty."""

    episode: Episode
    place: int
    reward: float
    rows: list[Row]

    def add(self, row: Row, rewards: np.ndarray | float) -> None:
        """Add rewards to a row's tokens, or a single one to its last."""
        row.rewards[-np.size(rewards) :] += rewards
        self.reward += float(np.sum(rewards))


@dataclass(eq=False)
class BatchGroup:
    """An episode without a score or a trained call says nothing about the policy, and is left out."""

    group: Group
    trajectories: list[Trajectory]

    @classmethod
    def of(cls, group: Group, agents: Collection[str] | None = None) -> "BatchGroup":
        """Take the calls of `agents`, or of all."""
        trajectories = []
        for place, episode in enumerate(group.episodes):
            if episode.score and (rows := _rows(episode, agents)):
                rows[-1].rewards[-1] += episode.score.reward - sum(row.rewards[-1] for row in rows)
                rows[-1].costs[-1] = episode.score.parts.get("cost", 0)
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
    """Return an episode's rows."""
    rows, states = [], [episode.first_state, *(turn.state for turn in episode.turns)]
    for number, call in enumerate(episode.calls):
        if agents is None or call.agent in agents:
            turn = episode.turns[number] if number < len(episode.turns) else None
            state = states[number] if number < len(states) else None
            length = len(arrays_of(call).sampled_ids)
            rewards = np.zeros(length)  # Unlike `zeros_like`, this takes no memory until it is written.
            rewards[-1] = turn.reward if turn else 0
            valid = turn.valid if turn else True
            rows.append(Row(call, rewards, np.zeros(length), state, valid, np.zeros(length)))
    return rows
