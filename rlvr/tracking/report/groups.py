"""A random sample of a run's groups that fits a page. Only the sampled lines are parsed."""

import heapq
import json
import random
from pathlib import Path
from typing import Any

from rlvr.content import text_of, url_of
from rlvr.data.stored_calls import whole
from rlvr.tracking.reading import whole_lines
from rlvr.tracking.report.thumbnails import thumbnail
from rlvr.tracking.stored_tasks import whole_task

Record = dict[str, Any]
ShownMessage = tuple[str, ...]
"""Who spoke, the text, and then the stored URL of each image."""

MAX_MESSAGE_CHARACTERS = 8000
"""The middle of a longer message is left out."""
TITLE_CHARACTERS = 160
MAX_SNIPPETS = 8
MAX_IMAGES = 48
"""Only so many of a group's are shown. Its episodes may have a screenshot in each of their turns."""
SMALLEST_GROUP_BYTES = 1000
"""What a group takes on the page at least. It bounds the number of lines that are worth holding."""
MAX_HELD_BYTES = 2**28


def sample_groups(run: Path, kind: str, budget: int) -> tuple[list[Record], int]:
    """Sample the groups of one of a run's files of episodes.

    Args:
        run: The run directory.
        kind: `train` or `eval`.
        budget: The most bytes that the JSON of the sampled groups may take.

    Returns:
        The sampled groups as `report.js` takes them, in the order of their steps; and how many the file has.
    """
    max_lines = 1 + budget // SMALLEST_GROUP_BYTES
    lines, total = _sample_lines(run / "episodes" / f"{kind}.jsonl.gz", max_lines)

    groups = []
    on_page: set[str] = set()
    for line in lines:
        record = json.loads(line)
        record["task"] = whole_task(run, record["task"])
        group = _shown_group(record)
        _add_thumbnails(run, group, on_page)
        budget -= len(as_json(group))
        if budget < 0:
            break
        groups.append(group)
    return sorted(groups, key=lambda group: group["step"]), total


def as_json(value: Any) -> str:
    """Write JSON that cannot end the script element around it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _sample_lines(path: Path, max_lines: int) -> tuple[list[bytes], int]:
    """Return random lines of a file in random order, and how many it has, from one pass in bounded memory."""
    rng = random.Random(0)
    kept: list[tuple[float, bytes]] = []  # A heap of the lines that have drawn the highest numbers.
    held_bytes = 0
    total = 0
    for line in whole_lines(path):
        total += 1
        heapq.heappush(kept, (rng.random(), line))
        held_bytes += len(line)
        while len(kept) > max_lines or (held_bytes > MAX_HELD_BYTES and len(kept) > 1):
            _, dropped = heapq.heappop(kept)
            held_bytes -= len(dropped)
    return [line for _, line in sorted(kept, reverse=True)], total


def _shown_group(group: Record) -> Record:
    """Keep what a reader wants of a group. The messages that all its episodes start with are kept once."""
    task = group["task"]
    prompt = task["prompt"] if isinstance(task["prompt"], str) else task["prompt"][-1]["content"]
    if isinstance(prompt, list):
        prompt = text_of(prompt)
    reference = "" if task["reference"] is None else task["reference"]
    snippets = sorted(group.get("snippets", []), key=lambda snippet: -snippet["rows"])

    conversations = [_conversation(episode) for episode in group["episodes"]]
    shared = _shared_start(conversations)
    return {
        "step": group["step"],
        "set": group.get("set", ""),
        "task": group["task_id"],
        "title": str(prompt)[-TITLE_CHARACTERS:],
        "reference": _shorten(reference),
        "messages": shared,
        "snippets": snippets[:MAX_SNIPPETS],
        "episodes": [
            _shown_episode(episode, conversation[len(shared) :])
            for episode, conversation in zip(group["episodes"], conversations, strict=True)
        ],
    }


def _add_thumbnails(run: Path, group: Record, on_page: set[str]) -> None:
    """Give a group those of its images that no other on the page has, by their URLs."""
    messages = group["messages"] + [shown for episode in group["episodes"] for shown in episode["messages"]]
    urls = list(dict.fromkeys(url for _, _, *urls in messages for url in urls))[:MAX_IMAGES]
    new = {url: thumbnail(run, url) for url in urls if url not in on_page}
    if new:
        group["thumbnails"] = new
        on_page.update(new)


def _shared_start(conversations: list[list[ShownMessage]]) -> list[ShownMessage]:
    """Return the messages that all conversations start with. Each keeps at least its last for itself."""
    candidates = [conversation[:-1] for conversation in conversations if conversation]
    shared = []
    for messages in zip(*candidates, strict=False):
        if len(set(messages)) > 1:
            break
        shared.append(messages[0])
    return shared


def _shown_episode(episode: Record, messages: list[ShownMessage]) -> Record:
    """Keep what a reader wants of an episode."""
    score = episode["score"]
    if score:
        score = score | {"explanation": _shorten(score["explanation"])}
    return {
        "messages": messages,
        "tokens": sum(len(call["sampled_ids"]) for call in episode["calls"]),
        "turns": [turn["reward"] for turn in episode.get("turns", [])],
        "outcome": episode["outcome"],
        "error": episode["error"],
        "advantage": round(episode["advantage"], 3),
        "score": score,
    }


def _conversation(episode: Record) -> list[ShownMessage]:
    """Return an episode's messages and replies. A call that extends the last one adds only what is new."""
    has_several_agents = len({call.get("agent") for call in episode["calls"]}) > 1
    # Later calls hold the very messages of earlier ones, so each is converted once, and found by identity.
    converted: dict[int, ShownMessage] = {}
    shown: list[ShownMessage] = []
    previous: list[ShownMessage] = []

    for call in whole(episode["calls"]):
        for message in call["messages"]:
            if id(message) not in converted:
                converted[id(message)] = _shown_message(message)
        messages = [converted[id(message)] for message in call["messages"]]

        if messages[: len(previous)] == previous:
            shown += messages[len(previous) :]
        else:
            shown += messages
        speaker = call["agent"] if has_several_agents else "assistant"
        shown.append((speaker, call["text"]))

        reply = call.get("reply") or {"role": "assistant", "content": call["text"]}
        previous = [*messages, _shown_message(reply)]
    return [(speaker, _shorten(text), *urls) for speaker, text, *urls in shown]


def _shown_message(message: Record) -> ShownMessage:
    """Return a message's role, its text with any tool calls, and its images."""
    content = message["content"]
    urls = list(filter(None, map(url_of, content))) if isinstance(content, list) else []
    parts = [text_of(content)] if content else []
    for call in message.get("tool_calls", []):
        parts.append(json.dumps(call["function"], ensure_ascii=False))
    return message["role"], "\n".join(parts), *urls


def _shorten(value: Any) -> str:
    """Return a value as text, without the middle if it is long."""
    text = value if isinstance(value, str) else json.dumps(value)
    excess = len(text) - MAX_MESSAGE_CHARACTERS
    if excess <= 0:
        return text
    half = MAX_MESSAGE_CHARACTERS // 2
    return f"{text[:half]}\n[{excess:,} characters left out]\n{text[-half:]}"
