"""The rewards `format` and `length`, for the shape of a reply, whatever it says."""

import re
from typing import Literal

from rlvr.rewards.base import with_thinking
from rlvr.rewards.verifiers.answers import boxes, without_reasoning
from rlvr.types import Episode, Score, Task, arrays_of

# Text that is not blank and has no tag. These patterns never backtrack, so a long reply takes linear time.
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
    r"""Give 1 if the reply is in a format.

    Args:
        task: Not used.
        episode: Its response is checked together with its thinking.
        style: `boxed` wants one answer in `\boxed{}`, and `hashes` one after a last `####`. `think` wants
            thinking and then a reply, and `think_answer` wants that reply in `<answer>` tags.
        pattern: A regular expression that the whole reply must match, in place of a style.
    """
    reply = with_thinking(episode).strip()
    if pattern:
        fits = bool(re.fullmatch(pattern.pattern, reply, re.DOTALL))
    elif style == "boxed":
        contents = {box.text for box in boxes(without_reasoning(reply))}
        fits = len(contents) == 1 and "" not in contents
    else:
        fits = bool(re.fullmatch(_STYLES[style], reply, re.DOTALL))

    # An empty reply earns nothing, even if the user's pattern allows it.
    reward = 1.0 if fits and reply else 0.0
    return Score(reward, None, "in the format" if fits else "not in the format")


def length(task: Task, episode: Episode, target: int = 512, limit: int = 1024) -> Score:
    """Give 1 up to `target` sampled tokens, falling evenly to 0 at `limit`. Without tokens, count words."""
    size = sum(len(arrays_of(call).sampled_ids) for call in episode.calls)
    if not size:
        size = len(episode.response.split())

    if not episode.response.strip():
        reward = 0.0  # Otherwise saying nothing would be the surest way to a full reward.
    elif size <= min(target, limit):
        reward = 1.0
    else:
        reward = max(0.0, (limit - size) / max(1, limit - target))
    return Score(reward, None, f"length {size}")
