"""An episode as the trainer would see it."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from rlvr.types import Episode, Task

if TYPE_CHECKING:
    from rlvr.models.chat import ChatFormat


def transcript(
    task: Task, episode: Episode, chat: "ChatFormat | None", agents: Collection[str] | None
) -> str:
    """Show each call's tokens, without those that it shares with an earlier one, and then the score."""
    lines, paths, trained = [], list[list[int]](), 0
    for number, call in enumerate(episode.calls, 1):
        known = [(len(p), n) for n, p in enumerate(paths, 1) if p and call.prompt_ids[: len(p)] == p]
        shared, earlier = max(known, default=(0, 0))
        paths.append(call.prompt_ids + call.sampled_ids)
        counts = chat and (agents is None or call.agent in agents)
        trained += len(call.sampled_ids) if counts else 0
        prompt = chat.tokenizer.decode(call.prompt_ids[shared:]) if chat else call.messages[-1]["content"]
        reply = chat.tokenizer.decode(call.sampled_ids) if chat else call.text
        lines += [f"Call {number}, by {call.agent}" + f", goes on from call {earlier}" * bool(earlier)]
        lines += [_labelled("context", prompt), _labelled("TRAINED" if counts else "sampled", reply)]
        for turn in episode.turns[number - 1 : number]:
            lines.append(
                _labelled("turn", f"reward {turn.reward:g}" + ", not a valid action" * (not turn.valid))
            )
    facts = {"outcome": episode.outcome + f": {episode.error}" * bool(episode.error)}
    facts |= {"trained": f"{trained} tokens in {len(episode.calls)} call(s)", "response": episode.response}
    facts |= {"reference": str(task.reference)[:1000], "reward": "none"}
    if score := episode.score:
        facts["reward"] = f"{score.reward:g}, {'right' if score.correct else 'not right'}"
        facts["reward"] += "".join(f", {name} {value:g}" for name, value in score.parts.items())
        facts |= {"because": score.explanation} if score.explanation else {}
    return "\n".join([*lines, "", *(_labelled(name, text) for name, text in facts.items())])


def _labelled(label: str, text: str) -> str:
    """Put a label before every line of a text, so that no text can pass for another."""
    return "\n".join(f"{label:>9} | {line}" for line in text.strip("\n").split("\n"))
