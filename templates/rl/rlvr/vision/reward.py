"""The reward: a function of a task and an episode that returns a number, or a `Score` with more in it."""

import re

from rlvr import Episode, Score, Task

from .tasks import COLORS

COLOR_WORDS = {*COLORS, "black", "white", "gray", "grey", "brown", "pink"}


def right_color(task: Task, episode: Episode) -> Score:
    """Give 1 if the reply ends by itself and names the reference as its only color, in any sentence."""
    if task.reference not in COLORS:
        # The fault is in the data and not in the reply, so it must not become a reward of 0.
        raise ValueError(f"the reference {task.reference!r} is no color of tasks.py; edit reward.py")

    named = COLOR_WORDS.intersection(re.findall(r"[a-z]+", episode.response.lower()))
    is_answer = episode.outcome == "finished" and len(named) == 1
    is_right = is_answer and task.reference in named
    # The part is logged beside the reward, to tell a model that sees wrongly from one that answers badly.
    return Score(float(is_right), parts={"names_one_color": float(is_answer)})
