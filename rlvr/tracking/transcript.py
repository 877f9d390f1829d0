"""Show an episode as the trainer would see it, for `rlvr try`."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from rlvr.types import Call, Episode, Task, Turn

if TYPE_CHECKING:
    from rlvr.models.chat import ChatFormat

REFERENCE_CHARACTERS = 1000


def transcript(
    task: Task, episode: Episode, chat: "ChatFormat | None", agents: Collection[str] | None
) -> str:
    """Return the text of each call's tokens, without those of an earlier call, and then the score.

    Args:
        task: The episode's task.
        episode: A graded episode.
        chat: Decodes the tokens. It is None for an episode from `eval.url`, which has none.
        agents: The agents whose calls are trained on, or None for all.
    """
    lines = []
    sequences: list[list[int]] = []
    trained_tokens = 0
    for index, call in enumerate(episode.calls):
        shared_tokens, earlier_number = _extended_call(call, sequences)
        sequences.append(call.prompt_ids + call.sampled_ids)
        heading = f"Call {index + 1}, by {call.agent}"
        if earlier_number:
            heading += f", goes on from call {earlier_number}"
        lines.append(heading)

        if chat:
            context = chat.tokenizer.decode(call.prompt_ids[shared_tokens:])
            reply = chat.tokenizer.decode(call.sampled_ids)
        else:
            context = call.messages[-1]["content"]
            reply = call.text
        lines.append(_labelled("context", context))

        if chat and (agents is None or call.agent in agents):
            trained_tokens += len(call.sampled_ids)
            lines.append(_labelled("TRAINED", reply))
        else:
            lines.append(_labelled("sampled", reply))

        if index < len(episode.turns):
            lines.append(_labelled("turn", _describe_turn(episode.turns[index])))

    lines.append("")
    for label, text in _summary(task, episode, trained_tokens).items():
        lines.append(_labelled(label, text))
    return "\n".join(lines)


def _extended_call(call: Call, earlier_sequences: Sequence[list[int]]) -> tuple[int, int]:
    """Return the length and number of the longest earlier call that starts this one's prompt, or zeros."""
    longest = (0, 0)
    for number, ids in enumerate(earlier_sequences, start=1):
        if ids and call.prompt_ids[: len(ids)] == ids:
            longest = max(longest, (len(ids), number))
    return longest


def _describe_turn(turn: Turn) -> str:
    """Say what an environment made of a reply."""
    if turn.valid:
        return f"reward {turn.reward:g}"
    return f"reward {turn.reward:g}, not a valid action"


def _summary(task: Task, episode: Episode, trained_tokens: int) -> dict[str, str]:
    """Return the closing lines, by their labels."""
    summary = {
        "outcome": f"{episode.outcome}: {episode.error}" if episode.error else episode.outcome,
        "trained": f"{trained_tokens} tokens in {len(episode.calls)} call(s)",
        "response": episode.response,
        "reference": str(task.reference)[:REFERENCE_CHARACTERS],
        "reward": "none",
    }
    score = episode.score
    if score:
        verdict = "right" if score.correct else "not right"
        parts = [f"{name} {value:g}" for name, value in score.parts.items()]
        summary["reward"] = ", ".join([f"{score.reward:g}", verdict, *parts])
        if score.explanation:
            summary["because"] = score.explanation
    return summary


def _labelled(label: str, text: str) -> str:
    """Put a label before every line of a text, so that no text can pass for another."""
    return "\n".join(f"{label:>9} | {line}" for line in text.strip("\n").split("\n"))
