"""The data's own replies as something to train on: SFT's demonstrations, and preferences."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from rlvr.algorithms.batch_group import BatchGroup, Row, Trajectory
from rlvr.models.chat import ChatFormat
from rlvr.rollout.imitation import fits, imitate, whole_answers
from rlvr.runtime.plan import Plan
from rlvr.types import Call, Episode, Group, Sample, Task


class Demonstrations:
    """Tokenizes the tasks of a supervised run. Each task is a group, whose replies share their start."""

    def __init__(self, plan: Plan, chat: ChatFormat) -> None:
        self._chat = chat
        self._is_reward_model = plan.config.algorithm.is_scalar()
        self._pad_id = plan.model.text_config.get("pad_token_id")
        self.max_tokens = min(plan.config.train.max_tokens or chat.context, chat.context)

    def fits(self, task: Task) -> bool:
        """Tell whether all of a task's conversations are within `max_tokens`."""
        return fits(self._chat, self.max_tokens, task)

    def samples(self, task: Task, group: int) -> list[Sample]:
        """Return a sample for each trained reply of a task, or for a reward model each whole answer."""
        if self._is_reward_model:
            return list(whole_answers(self._chat, self._pad_id, task, group))
        return list(imitate(self._chat, task, group))

    def groups(self, tasks: Sequence[Task]) -> tuple[list[BatchGroup], np.ndarray]:
        """Return the tasks as if the policy had sampled their replies, and each token's label."""
        groups = []
        labels = [np.zeros(0)]
        for number, task in enumerate(tasks):
            samples = self.samples(task, number)
            labels += [np.asarray(sample.advantages) for sample in samples]
            # `episode` tells the two sides of a preference apart.
            sides = groupby(samples, key=lambda sample: sample.episode)
            trajectories = [_trajectory(list(replies), side) for side, replies in sides]
            episodes = [trajectory.episode for trajectory in trajectories]
            groups.append(BatchGroup(Group(task, episodes), trajectories))
        return groups, np.concatenate(labels)


def with_reply(task: Task, reply: str) -> Task:
    """Return a task in the form that demonstrations are read in, with a given reply to its prompt."""
    context = [message | {"weight": 0} for message in task.messages]  # Earlier replies are not trained.
    messages = [*context, {"role": "assistant", "content": reply}]
    return Task(task.prompt, [{"messages": messages, "tools": []}], task.metadata)


def _trajectory(replies: list[Sample], side: int) -> Trajectory:
    """Dress the replies of one side as an episode. Its calls have their tokens, and no text."""
    calls = [
        Call(
            messages=[],
            text="",
            prompt_ids=reply.prompt_ids,  # pyright: ignore[reportArgumentType] - a Call takes arrays too
            sampled_ids=list(reply.sampled_ids),
            logprobs=list(reply.logprobs),
            versions=[0] * len(reply.sampled_ids),
            truncated=False,
            images=reply.images,
        )
        for reply in replies
    ]
    rows = [Row(call) for call in calls]
    for row in rows:
        row.was_sampled = False
    return Trajectory(Episode(calls), place=side, reward=0.0, rows=rows)
