"""Rewards for the shape of a reply, whatever it says."""

import re
from typing import Literal

from rlvr.rewards.base import with_thinking
from rlvr.rewards.verifiers.answers import boxes, without_reasoning
from rlvr.types import Episode, Score, Task, arrays_of

_CONTENT = r"\s*+(?>(?:(?!</?(?:think|answer)>).)+)"
_STYLES = {
    "hashes": r"(?>(?:(?!####).)*)####[ \t]*+[^\s#][^\n#]*+",
    "think": rf"(?:<think>)?{_CONTENT}</think>{_CONTENT}",  # A chat template may open the thinking itself.
    "think_answer": rf"(?:<think>)?{_CONTENT}</think>\s*<answer>{_CONTENT}</answer>",
}


def format(
    task: Task,
    episode: Episode,
    style: Literal["boxed", "hashes", "think", "think_answer"] = "boxed",
    pattern: re.Pattern[str] | None = None,
) -> Score:
    """Give 1 if the reply has one answer in the style, or if given a `pattern`, matches it as a whole."""
    reply = with_thinking(episode).strip()
    if pattern or style != "boxed":
        fits = re.fullmatch(pattern.pattern if pattern else _STYLES[style], reply, re.DOTALL)
    else:
        contents = {box.text for box in boxes(without_reasoning(reply))}
        fits = len(contents) == 1 and all(contents)
    return Score(float(bool(reply and fits)), None, "in the format" if fits else "not in the format")


def length(task: Task, episode: Episode, target: int = 512, limit: int = 1024) -> Score:
    """Give 1 up to `target` sampled tokens, falling evenly to 0 at `limit`. Without tokens, count words."""
    size = sum(len(arrays_of(call).sampled_ids) for call in episode.calls) or len(episode.response.split())
    reward = 1.0 if size <= min(target, limit) else max(0.0, (limit - size) / max(1, limit - target))
    return Score(reward if episode.response.strip() else 0.0, None, f"length {size}")
