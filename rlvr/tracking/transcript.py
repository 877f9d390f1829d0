"""Show an episode as the trainer would see it, for `rlvr try`."""

import tempfile
from collections.abc import Collection, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from rlvr.content import images_in, text_of
from rlvr.images import Image
from rlvr.types import Call, Episode, Task, Turn, arrays_of

if TYPE_CHECKING:
    from rlvr.models.chat import ChatFormat

REFERENCE_CHARACTERS = 1000
NAME_CHARACTERS = 8


def transcript(
    task: Task,
    episode: Episode,
    chat: "ChatFormat | None",
    agents: Collection[str] | None,
) -> str:
    """Return the text of each call's tokens, without those of an earlier call, and then the score.

    Its images are written to a temporary folder, which is left for the user.

    Args:
        task: The episode's task.
        episode: A graded episode.
        chat: Decodes the tokens. It is None for an episode from `eval.url`, which has none.
        agents: The agents whose calls are trained on, or None for all.
    """
    lines = []
    shown: set[Image] = set()
    folder = cache(partial(tempfile.mkdtemp, prefix="rlvr-images-"))
    trained_tokens = 0
    for index, call in enumerate(episode.calls):
        shared_tokens, earlier_number = _extended_call(call, episode.calls[:index])
        heading = f"Call {index + 1}, by {call.agent}"
        if earlier_number:
            heading += f", goes on from call {earlier_number}"
        lines.append(heading)

        if chat:
            context = _context(chat, call, shared_tokens)
            reply = chat.tokenizer.decode(call.sampled_ids)
        else:
            context = text_of(call.messages[-1]["content"])
            reply = call.text
        lines.append(_labelled("context", context))
        for image in images_in(call.messages):
            if image not in shown:
                shown.add(image)
                lines.append(_labelled("image", f"{_name(image)} is in {_saved(image, folder())}"))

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


def _extended_call(call: Call, earlier_calls: Sequence[Call]) -> tuple[int, int]:
    """Return the length and number of the longest earlier call that starts this one's prompt, or zeros."""
    longest = (0, 0)
    for number, earlier in enumerate(earlier_calls, start=1):
        arrays = arrays_of(earlier)
        ids = arrays.prompt_ids + arrays.sampled_ids
        has_same_images = call.images[: len(earlier.images)] == earlier.images
        if ids and has_same_images and arrays_of(call).prompt_ids.starts_with(ids):
            longest = max(longest, (len(ids), number))
    return longest


def _context(chat: "ChatFormat", call: Call, start: int) -> str:
    """Decode a prompt from a token on, with a note in the place of each image's tokens."""
    text = ""
    for placed in call.images:
        if placed.start >= start:
            text += chat.tokenizer.decode(call.prompt_ids[start : placed.start])
            text += f"[image {_name(placed.image)}, {placed.length} tokens]"
            start = placed.stop
    return text + chat.tokenizer.decode(call.prompt_ids[start:])


def _name(image: Image) -> str:
    """Name an image by the start of its hash, and its size."""
    return f"{image.hash[:NAME_CHARACTERS]} of {image.width}x{image.height}"


def _saved(image: Image, folder: str) -> Path:
    """Write an image where the user can open it, since a terminal cannot show it."""
    path = Path(folder, f"{image.hash[:NAME_CHARACTERS]}.png")
    image.pil().save(path)
    return path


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
