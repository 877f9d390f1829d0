"""A group as an estimator sees it: the episodes that count, with a reward on every token.

A `BatchGroup` has a `Trajectory` for each episode, and that a `Row` for each trained call. All of a row's
arrays have the shape `[sampled tokens]`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from rlvr.tokens import TokenArray
from rlvr.types import Call, Episode, Group, Role, Turn, arrays_of, digest

Spans = Callable[[Call], list[tuple[int, int]]]
"""Returns where each sampled token starts and ends in a call's text."""


@dataclass(eq=False)
class Row:
    """A call that is trained."""

    call: Call
    logprobs: TokenArray | np.ndarray
    """The sampler's, unless the loop has changed them."""
    rewards: np.ndarray
    """A turn's reward is on its last token, and the rest of the episode's on the episode's last token."""
    costs: np.ndarray
    """The episode's cost is on its last token."""
    advantages: np.ndarray
    """Estimators write into it. It may be a view of a whole batch's array, so it must not be replaced."""
    state: str | None
    """The environment's state when the call was made, if there is an environment."""
    valid: bool
    """Whether the environment took the reply for an action."""
    values: dict[Role, np.ndarray] = field(default_factory=dict)
    """A critic's values, or PRIME's process rewards."""
    targets: dict[Role, np.ndarray] = field(default_factory=dict)
    """What each of those models is to learn."""

    @classmethod
    def of(cls, call: Call, turn: Turn | None = None, state: str | None = None) -> "Row":
        """Make the row of a call, given the environment's answer to it and its state before it."""
        arrays = arrays_of(call)
        length = len(arrays.sampled_ids)
        # Unlike `zeros_like`, `zeros` takes no memory until it is written.
        row = cls(call, arrays.logprobs, np.zeros(length), np.zeros(length), np.zeros(length), state, True)
        if turn:
            row.rewards[-1] = turn.reward
            row.valid = turn.valid
        return row

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return len(self.rewards)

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
        row.rewards[-np.size(rewards) :] += rewards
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
            from_turns = sum(row.rewards[-1] for row in rows)
            rows[-1].rewards[-1] += episode.score.reward - from_turns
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
    """Return a row for each of an episode's calls that is trained."""
    states = [episode.first_state, *(turn.state for turn in episode.turns)]
    rows = []
    for number, call in enumerate(episode.calls):
        if agents is not None and call.agent not in agents:
            continue
        # Without an environment there are no turns, and a call that met a limit gets no answer.
        turn = episode.turns[number] if number < len(episode.turns) else None
        state = states[number] if number < len(states) else None
        rows.append(Row.of(call, turn, state))
    return rows
