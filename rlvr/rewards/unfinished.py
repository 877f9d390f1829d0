"""The rule that an episode which did not finish has given no answer.

Whatever a verifier finds in a reply that is cut off only happens to stand last. If that were paid, nothing
would pay for stopping, and the policy would learn to let the limit end its guesses.
"""

import re
from dataclasses import dataclass

from rlvr.rewards.base import Attempt, Reward
from rlvr.rewards.verifiers.answers import final_claims, without_reasoning
from rlvr.types import Score, Task

FINISHED = ("finished", "no_calls")
"""The outcomes of an agent that came to its end. Without a call, the answer is the agent's own."""
ONE_WORD = re.compile(r"\s*-?\w+", re.ASCII)
"""A reply that is only its answer, as with `max_new_tokens=1` for a letter. It has had no room to ramble."""


@dataclass(frozen=True)
class FinishedOnly(Reward):
    """A reward for a final answer, which gives 0 to an episode that did not finish."""

    reward: Reward
    pays_marked_answers: bool
    """Whether an answer that is marked and whole still counts.

    DAPO's penalty and masking deal with limits by themselves, and their authors grade such answers as usual.
    """

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Grade every episode, so that a bad reference or a judge that is down never turns into a 0."""
        score = await self.reward(attempt)
        episode = attempt.episode
        if not score or not score.reward or episode.outcome in FINISHED:
            return score
        if episode.outcome == "truncated" and ONE_WORD.fullmatch(episode.response):
            return score
        if self.pays_marked_answers and _has_whole_marked_answer(episode.response):
            return score
        return Score(0.0, False, f"not paid, since the outcome is {episode.outcome}; {score.explanation}")

    def read_reference(self, task: Task) -> list[str]:
        """Have the reward read the reference."""
        return self.reward.read_reference(task)


def _has_whole_marked_answer(reply: str) -> bool:
    """Tell whether a reply marks an answer, and does not break off in it, as "Answer: 7" may for 72."""
    text = without_reasoning(reply)
    claims = final_claims(text)
    if not claims:
        return False
    return claims[-1].boxed or claims[-1].end < len(text)
