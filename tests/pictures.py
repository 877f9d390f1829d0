"""Tasks and an environment of noise, for launches of a tiny vision model. Launchers import this: no torch."""

import numpy as np

from rlvr import Task, Turn

SIZES = [(16, 24), (16, 24), (40, 16), (32, 32)]


def noise(*seed):
    rng = np.random.default_rng(seed)
    return rng.integers(256, size=(*SIZES[seed[0] % len(SIZES)], 3), dtype=np.uint8)


def tasks():
    """Two have equal tokens and different images. Every step has all of them, so any stale cache shows."""
    for number in range(3):
        yield Task([noise(number), "What is this?"], number)
    yield Task("No picture yet.", 3)


class Frames:
    """Answers the first reply with a frame that depends on it, and ends at the second."""

    def __init__(self, task):
        self._task = task
        self._has_answered = False

    def reset(self):
        return self._task.messages

    def step(self, reply):
        done, self._has_answered = self._has_answered, True
        return Turn([noise(self._task.reference, len(reply)), "And this?"], done=done)


async def in_pieces(client, task):
    """With a stop string, a reply's first piece becomes prompt, with any image's token that was sampled."""
    await client.chat.completions.create(model="m", messages=task.messages, stop=["never sampled"])


def options(steps):
    """Overrides of the grpo template."""
    return [
        "data.train={_target_:tests.pictures.tasks}",
        "data.holdout=0",
        "agent=tests.pictures.Frames",
        "rollout.prompts_per_step=4",
        "rollout.max_new_tokens=12",
        "rollout.max_prompt_tokens=400",
        "rollout.engine=vllm",
        f"train.steps={steps}",
    ]
