"""The reward. It looks only at the final answer: nothing is paid for calling a tool."""

import re

from rlvr import Episode, Task


def right_answer(task: Task, episode: Episode) -> float:
    """Give 1 if the final answer has one number, and that is the reference."""
    # A reply that is cut off, or a broken tool call, may have the number in it, but is no answer.
    if episode.outcome != "finished":
        return 0.0

    numbers = re.findall(r"\d+", episode.response)
    return float(numbers == [task.reference])
